"""Runs the official client's command lines with its network layer faked, and prints what it would have sent.

In a process of its own, since importing the client reads credentials and makes its config folder.
"""

import contextlib
import io
import json
import sys
from unittest import mock

import sealed  # noqa: F401


def main(commands):
    from kaggle.api.kaggle_api_extended import KaggleApi
    from kagglesdk.datasets.types.dataset_api_service import ApiCreateDatasetResponse
    from kagglesdk.kernels.types.kernels_api_service import ApiSaveKernelResponse
    from requests import HTTPError

    from kaggle import api, cli

    sent = {}

    def record(name, response):
        def call(request):
            sent[name] = request.to_dict()
            return response

        return call

    created = ApiCreateDatasetResponse()
    created.status = "ok"
    client = mock.MagicMock()
    service = client.__enter__.return_value
    service.datasets.dataset_api_client.get_dataset_status.side_effect = HTTPError()
    service.datasets.dataset_api_client.create_dataset = record("create", created)
    service.datasets.dataset_api_client.create_dataset_version = record("version", created)
    service.kernels.kernels_api_client.save_kernel = record("push", ApiSaveKernelResponse())
    KaggleApi.build_kaggle_client = lambda self: client
    KaggleApi._upload_blob = lambda self, path, *_, **__: path  # a file's token is its path
    assert api.config_values["username"] == "me"

    with contextlib.redirect_stdout(io.StringIO()) as output:
        for sys.argv in commands:
            cli.main()
    print(json.dumps(sent | {"output": output.getvalue()}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
