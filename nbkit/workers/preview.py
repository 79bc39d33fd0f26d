"""The helper process behind `runs.preview.Preview`."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

from nbkit import models
from nbkit.errors import NbkitError
from nbkit.workers.preparation import read_model_config, tokenize


def main() -> None:
    config, _hardware = pickle.load(sys.stdin.buffer)
    report = plan = error = None
    try:
        files = models.locate(config)
        model_config = read_model_config(config, files)
        with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
            report = tokenize(config, files, model_config, Path(scratch))
    except NbkitError as raised:
        error = raised
    with os.fdopen(int(sys.argv[1]), "wb") as answer:
        pickle.dump((report, plan, error), answer)


if __name__ == "__main__":
    main()
