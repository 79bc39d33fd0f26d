"""Finding the Hub token, and keeping secrets out of everything that is written or shown."""

import importlib
import os
import re

from nbkit.formatting import printable
from nbkit.system.platforms import current_platform

_TOKEN_NAMES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_TOKEN")
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY)(_ACCESS_KEY)?$")
HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
_SHORTEST_SECRET = 8  # replacing a value such as "1" would garble ordinary text


def hub_token() -> str | None:
    """The token from the environment or the platform's secrets. Colab answers only in the kernel."""
    for lookup in (os.environ.get, _platform_secret):
        for name in _TOKEN_NAMES:
            if token := lookup(name):
                return token.strip()
    return None


def _platform_secret(name: str) -> str | None:
    platform = current_platform()
    try:
        if platform == "kaggle":
            return importlib.import_module("kaggle_secrets").UserSecretsClient().get_secret(name)
        if platform == "colab":
            return importlib.import_module("google.colab.userdata").get(name)
    except Exception:  # each platform has its own errors for a missing secret, and public models need none
        pass
    return None


def redact(text: str) -> str:
    """`text` without Hub tokens or the values of secret environment variables."""
    for name in os.environ:
        if _SECRET_NAME.search(name) and len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, "[hidden]")
    return HUB_TOKEN.sub("[hidden]", text)


def plain(text: str) -> str:
    """`text` as it may be shown: printable, and without secrets."""
    return redact(printable(text))
