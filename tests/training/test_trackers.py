import os
import sys
from types import SimpleNamespace

import pytest

import nbkit
from nbkit.training.trackers import tracking


@pytest.mark.parametrize("name", ["dpo", "sft-trl"], ids=["packed", "trl"])
def test_tensorboard_gets_every_step_and_evaluation(runs, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(runs[name].folder / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(runs[name].metrics["loss"].tolist())
    assert [point.step for point in board.Scalars("eval/loss")] == [0, 4]


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.setattr("nbkit.training.trackers.get_available_reporting_integrations", lambda: ["wandb"])
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("WANDB_", "NETRC"))]:
        monkeypatch.delenv(name)
    notes = []
    return SimpleNamespace(
        config=SimpleNamespace(trainer_args={"report_to": "wandb"}),
        folder=SimpleNamespace(path=tmp_path),
        reporter=SimpleNamespace(note=lambda text, level: notes.append(text), notes=notes),
    )


@pytest.mark.parametrize("mode", [None, "online"])
def test_wandb_without_a_key_goes_offline_and_is_flushed(session, monkeypatch, mode):
    codes = []
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(run=True, finish=lambda exit_code: codes.append(exit_code))
    )
    if mode:
        monkeypatch.setenv("WANDB_MODE", mode)
    with tracking(session):
        assert os.environ["WANDB_MODE"] == "offline"
    assert "WANDB_API_KEY" in session.reporter.notes[0]
    assert codes == [0]


@pytest.mark.parametrize("where", ["environment", "netrc"])
def test_wandb_with_a_key_is_left_alone(session, monkeypatch, tmp_path, where):
    if where == "netrc":
        (tmp_path / ".netrc").write_text("machine api.wandb.ai login user password made-up")
        (tmp_path / ".netrc").chmod(0o600)
    else:
        monkeypatch.setenv("WANDB_API_KEY", "made-up")
    with tracking(session):
        assert "WANDB_MODE" not in os.environ
    assert not session.reporter.notes


@pytest.mark.parametrize(("name", "advice"), [("mlflow", "pip install mlflow"), ("tensorbord", "Choose from")])
def test_a_missing_or_unknown_tracker_is_refused(session, name, advice):
    session.config.trainer_args["report_to"] = [name]
    with pytest.raises(nbkit.ConfigError, match=advice), tracking(session):
        pass
