"""The notebook that runs a config on Kaggle."""

import json
from collections.abc import Sequence
from typing import Any

from nbkit.config import Config
from nbkit.kaggle.mounts import INPUTS

Cell = dict[str, Any]

# The notebooks in notebooks/ have the same cell. It runs before nbkit is there, so it can use nothing of it.
INSTALL = """\
import importlib.util
import subprocess
import sys
from pathlib import Path

found = importlib.util.find_spec("nbkit")
if not (found and found.origin):  # a folder that is merely called nbkit has no origin
    places = [(".", ""), (".", "dist/"), ("/kaggle/input", "*/"), ("/kaggle/input", "datasets/*/*/")]
    wheels = [wheel for root, inner in places for wheel in Path(root).glob(f"{inner}nbkit_tune-*.whl")]
    source = str(SOURCE or max(wheels, key=lambda wheel: wheel.stat().st_mtime, default=""))
    if source and Path(source).exists():
        source = str(Path(source).absolute())  # pip would look a bare name up on PyPI
    elif "://" not in source:
        raise RuntimeError(
            f"There is no nbkit to install at {source or 'the usual places'}. Upload its wheel to the working folder "
            "(on Kaggle, attach it as a dataset), or set SOURCE to a wheel, a checkout or a git+https URL. "
            "`pip wheel --no-deps .` in a checkout makes the wheel. The nbkit on PyPI is another project."
        )
    if "pyarrow" in sys.modules and importlib.util.find_spec("datasets"):
        importlib.import_module("datasets")  # pip may upgrade both, and a loaded pyarrow only suits the old datasets
    install = [sys.executable, "-m", "pip", "install", "--quiet", source]
    offline = [*install, "--no-index", "--find-links", str(Path(source).parent)]  # with the wheels that lie beside it
    if not (Path(source).is_file() and subprocess.run(offline, capture_output=True).returncode == 0):
        pip = subprocess.run(install, capture_output=True, text=True)
        if pip.returncode:
            raise RuntimeError(f"pip failed. On Kaggle, check that Internet is on.\\n{pip.stderr[-2000:]}")
    importlib.invalidate_caches()"""

_INTRODUCTION = """\
# Fine-tuning with nbkit

`nbkit kaggle` wrote this notebook. The attached dataset holds nbkit's wheel and any local files that the config named.

The run saves and stops before Kaggle's time limit. To go on, attach this version's output and run it again."""


def for_config(config: Config) -> dict[str, Any]:
    """Only `_literal` puts the user's values into it."""
    fields = Config.model_fields
    settings = [f'    "{name}": {_literal(value)},' for name, value in config if value != fields[name].default]
    parameters = ['SOURCE = ""  # empty finds the attached wheel', "SETTINGS = {", *settings, "}"]
    training = f'import nbkit.kaggle\n\nrun = nbkit.kaggle.train(**SETTINGS, inputs="{INPUTS}")\nrun'
    return document(
        [markdown(_INTRODUCTION), code("\n".join(parameters), "parameters"), code(INSTALL, "install"), code(training)]
    )


def _literal(value: Any) -> str:
    """One line of Python that can only be a value."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)


def markdown(text: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": text.splitlines(keepends=True)}


def code(text: str, tag: str | None = None) -> Cell:
    cell = {**markdown(text), "cell_type": "code", "metadata": {"tags": [tag]} if tag else {}}
    return {**cell, "execution_count": None, "outputs": []}


def document(cells: Sequence[Cell]) -> dict[str, Any]:
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return {
        "cells": [{**cell, "id": f"cell-{number}"} for number, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
