"""nbkit deletes only what it wrote, and one folder has one owner."""

import json
import shutil
from pathlib import Path

import pytest

import nbkit
from nbkit import ConfigError, RunError
from nbkit.jobs.spawning import spawn
from nbkit.jobs.starting import open_folder
from nbkit.kaggle.bundle import Bundle
from nbkit.store import checkpoints
from nbkit.store.folder import RunFolder
from tests import faults
from tests.kernel import alive, wait_for
from tests.kills import in_a_kernel, starts
from tests.ranks import assert_same_weights


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def test_the_users_folders_may_have_nbkits_names(short, paused, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RunError, match="There is no folder"):
        nbkit.train(short, model=tmp_path / "mispelt", output_dir=out)
    (out / "data").mkdir()
    shutil.copy(short.data, out / "data")
    shutil.copytree(short.model, out / "model")
    shutil.copytree(paused.adapter_dir, out / "adapter")
    before = contents(out / "data", out / "model", out / "adapter")
    config = short.replace(model=out / "model", data=out / "data", output_dir=out)
    run = nbkit.train(config)
    assert (run.status, run.adapter_dir) == ("finished", out / "nbkit-adapter")
    assert contents(out / "data", out / "model", out / "adapter") == before
    assert nbkit.train(config).status == "finished"
    assert starts(out) == 2


def test_resuming_keeps_the_users_files_wherever_they_are(paused):
    names = ["adapter/README.md", "data/train/x", "checkpoints/step-00000001/x", "checkpoints/step-best/x", "logs/x"]
    for file in (mine := [paused.folder / name for name in names]):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    paused.adapter_dir.rename(paused.folder / ".adapter.old")  # as a kill between the two renames leaves it
    assert (paused.adapter_dir / "adapter_model.safetensors").exists()
    assert paused.resume().status == "finished"
    assert [file.read_text() for file in mine] == ["mine"] * 5
    assert not list(paused.folder.glob("*.kept-*"))


def test_three_callers_share_one_run_in_the_working_folder(short, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernels = [in_a_kernel(lambda: nbkit.train(short, output_dir=".")) for _ in range(3)]
    for kernel in kernels:
        kernel.join()
    assert [kernel.exitcode for kernel in kernels] == [0, 0, 0]
    assert (nbkit.Run(".").status, starts(Path.cwd())) == ("finished", 1)
    (tmp_path / "exported").mkdir()
    monkeypatch.chdir("exported")
    nbkit.Run(tmp_path).export(".", "adapter")
    assert Path("adapter_config.json").exists()


def test_a_second_supervisor_stands_down_and_deleting_the_folder_ends_the_first(short, tmp_path):
    run = nbkit.train(short, max_steps=10**6, save_steps=None, output_dir=tmp_path / "run", wait=False)
    job = spawn(RunFolder(run), [], 1)  # as if its caller had been killed with the lock in hand
    wait_for(lambda: job.poll() and job.progress.step)
    supervisor = job.progress.supervisor.find()
    processes = [supervisor, *supervisor.children(recursive=True)]
    assert starts(run) == 1
    shutil.rmtree(run.folder, ignore_errors=True)
    with pytest.raises(RunError, match="was deleted or moved"):
        run.wait()
    assert not alive(processes)


@pytest.mark.full
def test_whoever_started_from_a_stopped_runs_adapter_keeps_it(short, paused, tmp_path, capsys):
    config = short.replace(adapter=paused.folder, output_dir=tmp_path / "second")
    alone = nbkit.train(config, output_dir=tmp_path / "alone")
    with faults.stopping_after(1, tmp_path / "site"):
        nbkit.train(config)
    assert paused.resume().status == "finished"
    assert_same_weights(nbkit.train(config), alone)
    assert "goes on from its own copy" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"`adapter` \(.*adapter_model.safetensors\) has changed"):
        nbkit.train(config)


def test_a_file_with_the_name_of_a_record_is_set_aside(short, tmp_path):
    open_folder(short.replace(output_dir=tmp_path))
    (tmp_path / "plan.json").write_text('{"monday": "train"}')
    open_folder(short.replace(output_dir=tmp_path))
    assert json.loads((tmp_path / "plan.json.kept-1").read_text()) == {"monday": "train"}


def test_a_damaged_checkpoint_with_a_file_of_the_users_is_never_deleted(paused):
    folder = RunFolder(paused)
    for path in checkpoints.saved(folder):
        (path / "optimizer.pt").write_bytes(b"")
        (path / "mine").write_text(path.name)
    assert checkpoints.latest(folder, print) is None
    assert len(list(folder.checkpoints.glob("*/mine"))) == 2


def test_writing_a_bundle_again_keeps_what_was_added_and_edited(tmp_path):
    bundle, config = Bundle("someone", "my-run", tmp_path / "bundle"), nbkit.Config(model="a/b", data="c/d")
    bundle.write(config)
    (bundle.folder / "dataset" / "mine.csv").write_text("mine")
    (bundle.folder / "train.ipynb").write_text("edited")
    bundle.write(config)
    assert (bundle.folder / "dataset" / "mine.csv").read_text() == "mine"
    assert (tmp_path / "bundle.kept-1" / "train.ipynb").read_text() == "edited"
