"""The install cell of the notebook that `nbkit kaggle` writes, with pip faked."""

import subprocess

import pytest

from nbkit.kaggle.notebook import INSTALL


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the cell with `tmp_path` for Kaggle's inputs, and returns the arguments of each `pip install`."""

    def run(*exit_codes):
        calls, codes = [], iter(exit_codes)

        def pip(command, **_):
            calls.append(command[5:])
            return subprocess.CompletedProcess(command, next(codes), "", "no route to the index")

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            exec(INSTALL.replace("/kaggle/input", str(tmp_path)), {})
        return calls

    return run


@pytest.mark.parametrize("place", ["my-files", "datasets/me/my-files"])
def test_the_wheel_is_found_and_tried_without_the_index_first(install, tmp_path, place):
    wheel = tmp_path / place / "nbkit_tune-0.1.0-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    wheel.touch()
    offline = [str(wheel), "--no-index", "--find-links", str(wheel.parent)]
    assert install(0) == [offline]
    assert install(1, 0) == [offline, [str(wheel)]]
    with pytest.raises(RuntimeError, match=r"(?s)Internet is on.*no route"):
        install(1, 1)


def test_without_a_wheel_pip_is_not_asked(install):
    with pytest.raises(RuntimeError, match="Attach the dataset"):
        install()
