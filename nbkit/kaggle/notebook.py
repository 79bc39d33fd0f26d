"""The notebook that runs a config on Kaggle."""

import json
from typing import Any

from nbkit.config import Config
from nbkit.kaggle.mounts import INPUTS

# It runs before nbkit is there, so it can use nothing of it.
INSTALL = """\
import importlib.util
import subprocess
import sys
from pathlib import Path

layouts = ["*", "datasets/*/*"]
wheels = [wheel for layout in layouts for wheel in Path("/kaggle/input").glob(f"{layout}/nbkit_tune-*.whl")]
if not wheels:
    raise RuntimeError("No input holds nbkit's wheel. Attach the dataset that `nbkit kaggle` wrote, once it is ready.")
wheel = max(wheels, key=lambda wheel: wheel.stat().st_mtime)
if "pyarrow" in sys.modules and importlib.util.find_spec("datasets"):
    importlib.import_module("datasets")  # pip may upgrade both, and a loaded pyarrow only suits the old datasets
install = [sys.executable, "-m", "pip", "install", "--quiet", str(wheel)]
offline = [*install, "--no-index", "--find-links", str(wheel.parent)]  # with the wheels that lie beside it
if subprocess.run(offline, capture_output=True).returncode:
    pip = subprocess.run(install, capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError(f"pip failed. Check that Internet is on.\\n{pip.stderr[-2000:]}")
importlib.invalidate_caches()"""

_INTRODUCTION = """\
# Fine-tuning with nbkit

`nbkit kaggle` wrote this notebook. The attached dataset holds nbkit's wheel and any local files that the config named.

The run saves and stops before Kaggle's time limit. To go on, attach this version's output and run it again."""


def for_config(config: Config) -> dict[str, Any]:
    """Only `_literal` puts the user's values into it."""
    fields = Config.model_fields
    settings = [f'    "{name}": {_literal(value)},' for name, value in config if value != fields[name].default]
    parameters = ["SETTINGS = {", *settings, "}"]
    training = f'import nbkit.kaggle\n\nrun = nbkit.kaggle.train(**SETTINGS, inputs="{INPUTS}")\nrun'
    cells = [("markdown", _INTRODUCTION, ""), ("code", "\n".join(parameters), "parameters")]
    cells += [("code", INSTALL, "install"), ("code", training, "")]
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return {
        "cells": [_cell(number, *cell) for number, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }


def _literal(value: Any) -> str:
    """One line of Python that can only be a value."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)


def _cell(number: int, kind: str, text: str, tag: str) -> dict[str, Any]:
    cell = {"cell_type": kind, "metadata": {"tags": [tag]} if tag else {}, "source": text.splitlines(keepends=True)}
    return cell | ({"execution_count": None, "outputs": []} if kind == "code" else {}) | {"id": f"cell-{number}"}
