import subprocess
import sys

import pytest

import nbkit
from nbkit.cli import main
from nbkit.jobs import starting
from nbkit.jobs.job import Job
from scripts import config_reference
from tests.ui.scripted import ScriptedRun


def test_train_takes_a_file_and_flags_and_the_other_commands_take_its_folder(tiny_model, pairs_file, tmp_path, capsys):
    folder = str(tmp_path / "run")
    nbkit.Config(model=tiny_model, data=pairs_file, max_steps=9, output_dir=folder).save(tmp_path / "run.yaml")
    flags = ["--max-steps", "2", "--target-modules", "q_proj,v_proj", "--trainer-args", '{"adam_epsilon": 1e-6}']
    assert main(["train", str(tmp_path / "run.yaml"), *flags]) == 0
    assert "Held-out loss" in capsys.readouterr().out
    run = nbkit.Run(folder)
    assert (len(run.metrics), run.config.target_modules) == (2, ["q_proj", "v_proj"])
    assert run.config.trainer_args == {"adam_epsilon": 1e-6}
    for command in ("watch", "resume", "stop"):
        assert main([command, folder]) == 0
        said = capsys.readouterr().out.replace(folder, "")
        assert ("Finished 2 steps" if command != "stop" else ": finished") in said
    assert len(nbkit.Run(folder).metrics) == 2


def test_stop_and_resume_act_on_an_unfinished_run(tmp_path, monkeypatch, capsys):
    run, resumed = ScriptedRun(tmp_path / "run"), []
    monkeypatch.setattr(Job, "wait", lambda job: run.end("stopped" if job.stopping else "finished"))
    monkeypatch.setattr(starting, "relaunch", lambda folder: resumed.append(folder.config()) or Job(folder))
    assert main(["stop", str(run.folder.path)]) == 0
    assert capsys.readouterr().out == f"{run.folder.path}: stopped\n"
    assert main(["resume", str(run.folder.path), "--save-steps", "7"]) == 0
    assert [config.save_steps for config in resumed] == [7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--data", "d"], "`model` is required"),
        (["train", "--model", "m", "--data", "d", "--epochs", "two"], "`epochs` should be a valid number"),
        (["train", "--model", "m", "--data", "./missing.jsonl"], "There is no file or folder ./missing.jsonl"),
        (["watch", "nowhere"], "is not a run folder"),
        (["data", "pairs.jsonl", "--max-length", "64"], "--max-length needs a tokenizer"),
    ],
)
def test_errors_are_a_message_and_an_exit_code(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_data_report_prints_on_an_ascii_terminal(pairs_file, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = subprocess.run([sys.executable, "-m", "nbkit", "data", pairs_file], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "24 pairs" in done.stdout


def test_the_settings_page_is_current():
    assert config_reference.PAGE.read_text() == config_reference.page()
