"""A run as format 1 stored it, which every later release must open and resume. Never regenerate the fixture."""

import shutil
from pathlib import Path

import pytest

import nbkit
from tests.ranks import notes

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-format-1"
LOSSES = [0.693147, 0.625804, 0.532111, 0.429051]  # of the same run, never stopped


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))  # its config names the model beside it
    return nbkit.Run("run")


def test_it_opens(run, capsys):
    assert run.status == "stopped"
    assert (run.config.method, run.config.lora_r, run.config.max_steps) == ("dpo", 2, 4)
    assert run.metrics["loss"].tolist() == pytest.approx(LOSSES[:2], abs=1e-5)
    assert run.evaluations["step"].tolist() == [0]
    assert len(nbkit.load_pairs(run.config.data)) == 8
    assert (run.adapter_dir / "adapter_model.safetensors").is_file()
    run.watch()
    assert "Stopped" in capsys.readouterr().out


def test_it_resumes_as_it_would_have_gone_on(run):
    assert run.resume().status == "finished"
    assert "Resuming after step 2 " in notes(run)
    assert run.metrics["loss"].tolist() == pytest.approx(LOSSES, abs=1e-4)
