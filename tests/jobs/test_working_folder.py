"""A file in the working folder may have a library's name."""

import subprocess
import sys
from pathlib import Path

import pytest

import nbkit
from nbkit.jobs.spawning import worker_environment
from nbkit.system.interpreters import module_command


@pytest.fixture
def crowded(tmp_path, monkeypatch):
    for name in ("random", "datasets", "yaml"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the working folder was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])  # as in a notebook


@pytest.mark.parametrize("flag", [True, False], ids=["as here", "as on Python 3.10"])
def test_a_worker_starts(flag, crowded):
    command = [part for part in module_command("nbkit", "--version") if flag or part != "-P"]
    assert subprocess.check_output(command, env=worker_environment(), text=True).strip() == nbkit.__version__


def test_launch_still_finds_the_users_modules(crowded):
    Path("my_helpers.py").write_text("def answer():\n    import my_later\n    return my_later.VALUE")
    Path("my_later.py").write_text("VALUE = 42")
    assert nbkit.launch(__import__("my_helpers").answer, num_processes=1) == [42]


@pytest.mark.full
@pytest.mark.cold
def test_a_whole_run(short, crowded):
    assert nbkit.train(short, max_steps=1, output_dir="run").status == "finished"
