"""A run is never overwritten, and continues from wherever its folder has got to."""

import json
import shutil
import stat

import pytest

import nbkit
from nbkit import Config, ConfigError, RunError
from nbkit.jobs import starting
from tests import faults, tiny
from tests.ranks import assert_same_weights, notes


@pytest.fixture(scope="module")
def config(tiny_model):
    shared = {"method": "dpo", "batch_size": 4, "learning_rate": 1e-3, "save_steps": 1, "eval_fraction": 0.05}
    return Config(model=tiny_model, data=tiny.pairs(), **shared)


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    return nbkit.train(config, output_dir=tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="module")
def stopped(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        stop = (
            f"during_training(lambda number, _: open({str(folder / 'stop')!r}, 'w').close() if number == 3 else None)"
        )
        faults.inject(patch, tmp_path_factory.mktemp("site"), stop)
        return nbkit.train(config, output_dir=folder)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_what_a_finished_run_offers(finished, config):
    run = nbkit.Run(finished.folder)
    assert run.status == "finished"
    assert list(run.metrics.columns[:3]) == ["step", "elapsed", "loss"]
    assert run.metrics["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.evaluations["step"].tolist() == [0, 1, 2, 3, 4, 5, 6]  # one held-out pair costs little
    assert run.config.replace(data=config.data, output_dir=None) == config
    assert len(nbkit.load_pairs(run.config.data)) == 24
    assert len(list((run.folder / "checkpoints").glob("step-*"))) == 2
    assert json.loads((run.adapter_dir / "adapter_config.json").read_text())["base_model_name_or_path"] == config.model


def test_the_same_call_returns_the_finished_run(finished, config, capsys):
    before = files(finished.folder)
    assert nbkit.train(config, output_dir=finished.folder).status == "finished"
    assert finished.resume().status == "finished"
    assert "already finished" in capsys.readouterr().out
    assert files(finished.folder) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [({"beta": 0.5}, "`beta` was 'auto' and is now 0.5"), ({"data": tiny.pairs(25)}, "`data` has other content")],
    ids=["setting", "data"],
)
def test_a_change_that_matters_is_named(change, message, stopped, config):
    before = files(stopped.folder)
    with pytest.raises(ConfigError, match=message):
        nbkit.train(config, output_dir=stopped.folder, **change)
    assert files(stopped.folder) == before


def test_resume_refuses_such_a_change_too(stopped):
    with pytest.raises(ConfigError, match="`beta` was"):
        stopped.resume(beta=3, epochs=3)


def test_a_moved_read_only_folder_with_a_damaged_checkpoint_resumes_elsewhere(stopped, finished, tmp_path):
    moved = shutil.copytree(stopped.folder, tmp_path / "input")
    weights = moved / "checkpoints" / "step-00000003" / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    for path in (moved, *moved.rglob("*")):
        path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    before = files(moved)
    try:
        run = nbkit.Run(moved).resume(output_dir=tmp_path / "working")
    finally:
        for path in (moved, *moved.rglob("*")):
            path.chmod(stat.S_IRWXU)
    assert (stopped.status, run.status, run.folder) == ("stopped", "finished", tmp_path / "working")
    assert "step-00000003 is damaged" in notes(run)
    assert "Resuming after step 2" in notes(run)
    assert run.metrics["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert_same_weights(run, finished)
    assert files(moved) == before


def test_changed_base_weights_are_noticed(stopped, tmp_path):
    run = nbkit.Run(shutil.copytree(stopped.folder, tmp_path / "run"))
    run.config.replace(model=tiny.save_model(tmp_path / "other", initializer_range=0.1)).save(
        run.folder / "config.yaml"
    )
    with pytest.raises(ConfigError, match="weights of `model` or `adapter` have changed"):
        run.resume()


def test_the_default_folder_follows_what_matters(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = starting.open_folder(config).path
    assert first.parent == tmp_path / "nbkit-runs"
    assert starting.open_folder(config.replace(num_processes=2, time_budget="1h")).path == first
    assert starting.open_folder(config.replace(seed=1)).path != first
    assert starting.open_folder(config.replace(data=tiny.pairs(25))).path != first


def test_a_folder_that_saved_nothing_can_be_used_again(config, tmp_path):
    starting.open_folder(config.replace(model="owner/mispelt", output_dir=tmp_path))
    assert starting.open_folder(config.replace(output_dir=tmp_path)).config().model == config.model


def test_other_peoples_files_are_left_alone(config, tmp_path):
    (tmp_path / "thesis.tex").write_text("x")
    with pytest.raises(ConfigError, match="has files in it"):
        nbkit.train(config, output_dir=tmp_path)
    with pytest.raises(RunError, match="not a folder"):
        nbkit.train(config, output_dir=tmp_path / "thesis.tex" / "run")
    with pytest.raises(RunError, match="not a run folder"):
        nbkit.Run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
