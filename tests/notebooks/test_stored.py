"""The notebooks as files, and their install cell with pip faked."""

import importlib.util
import json
import subprocess
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

from nbkit.kaggle.notebook import INSTALL

ROOT = Path(__file__).parents[2]
NOTEBOOKS = [*sorted(ROOT.glob("notebooks/*.ipynb")), ROOT / "kaggle" / "train.ipynb"]
WHEEL = "nbkit_tune-0.1.0-py3-none-any.whl"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_opens_with_parameters_and_the_install_cell(path):
    notebook = json.loads(path.read_bytes())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert set(notebook["metadata"]) == {"kernelspec", "language_info"}
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in cells)
    assert cells[0]["metadata"]["tags"] == ["parameters"]
    assert "".join(cells[1]["source"]) == INSTALL
    if path.name.startswith(("1-", "train")):
        assert len(cells) == 3


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the cell where nbkit is absent, and returns the arguments of each `pip install`."""
    monkeypatch.chdir(tmp_path)

    def run(source="", exit_codes=(0,), spec=None):
        calls, codes = [], iter(exit_codes)

        def pip(command, **_):
            calls.append(command[5:])
            return subprocess.CompletedProcess(command, next(codes), "", "no route to the index")

        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", {"nbkit": spec}.get)
            patch.setattr(subprocess, "run", pip)
            exec(INSTALL.replace("/kaggle/input", str(tmp_path / "input")), {"SOURCE": source})
        return calls

    return run


@pytest.mark.parametrize("place", [".", "dist", "input/my-files", "input/datasets/me/my-files"])
def test_a_wheel_is_found_and_tried_without_the_index_first(install, tmp_path, place):
    wheel = tmp_path / place / WHEEL
    wheel.parent.mkdir(parents=True, exist_ok=True)
    wheel.touch()
    offline = [str(wheel), "--no-index", "--find-links", str(wheel.parent)]
    assert install() == [offline]
    assert install(exit_codes=[1, 0]) == [offline, [str(wheel)]]
    with pytest.raises(RuntimeError, match=r"(?s)Internet is on.*no route"):
        install(exit_codes=[1, 1])


def test_nothing_is_installed_where_nbkit_is_importable(install):
    assert install("git+https://example.org/x.git", spec=ModuleSpec("nbkit", None, origin="__init__.py")) == []


def test_a_checkout_called_nbkit_is_installed_by_its_path(install, tmp_path):
    (tmp_path / "nbkit").mkdir()
    assert install("nbkit", spec=ModuleSpec("nbkit", None)) == [[str(tmp_path / "nbkit")]]


def test_a_git_url_goes_to_pip_as_it_is(install):
    assert install("git+https://example.org/x.git@v1") == [["git+https://example.org/x.git@v1"]]


@pytest.mark.parametrize("source", ["", "nbkit", "missing.whl"])
def test_no_name_is_ever_looked_up_on_pypi(install, source):
    with pytest.raises(RuntimeError, match="set SOURCE to a wheel"):
        install(source, exit_codes=[])
