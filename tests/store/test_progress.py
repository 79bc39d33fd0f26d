"""Reading events back, and the warnings and explanations that follow from them."""

import itertools
import math
import random
import shutil
import subprocess
import sys

import pytest

from nbkit.jobs import diagnosis, health
from nbkit.jobs.job import Job
from nbkit.store.event_log import EventWriter
from nbkit.store.events import Begin, End, Exit, Raised, Start, Step
from nbkit.store.folder import RunFolder
from nbkit.store.progress import Progress
from nbkit.system.processes import ProcessId


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.create("train")
    return folder


def started_by(folder, process):
    EventWriter(folder, "supervisor", 1).write(Start(process=process, home=str(folder.path), deadline=None))
    return Job(folder)


def progress_of(folder, rows):
    events = EventWriter(folder, "rank-0", 1, 0)
    for step, row in enumerate(rows, 1):
        events.write(Step(metrics={"step": step, "elapsed": step, "loss": 0.5, "grad_norm": 1.0} | row))
    progress = Progress(folder)
    progress.update()
    return progress


def test_a_half_written_line_costs_only_itself(folder):
    progress = progress_of(folder, [{}] * 3)
    with (folder.events / "rank-0.jsonl").open("a") as file:
        file.write('{"kind": "step", "metr')
    progress.update()
    events = EventWriter(folder, "rank-0", 2, 0)
    events.write(Begin(step=2, total_steps=9))
    events.write(Step(metrics={"step": 3, "loss": 0.1}))
    progress.update()
    assert [(row["step"], row["loss"]) for row in progress.steps] == [(1, 0.5), (2, 0.5), (3, 0.1)]


def test_an_interrupt_on_any_line_of_an_update_loses_no_step(folder):
    events = EventWriter(folder, "rank-0", 1, 0)
    progress, rows = Progress(folder), []
    for line in itertools.count():
        for _ in range(2):
            rows.append({"step": len(rows) + 1})
            events.write(Step(metrics=rows[-1]))
        interrupted = interrupted_at(line, progress.update)
        progress.update()
        assert progress.steps == rows
        if not interrupted:
            break
    assert line > 20


def interrupted_at(line, action):
    """Whether `action` ran so many of nbkit's lines, and was interrupted there."""
    lines, earlier = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and frame.f_globals["__name__"].startswith("nbkit.") and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


def test_a_run_that_is_resumed_during_a_look_at_it_has_not_failed(folder, monkeypatch):
    me = ProcessId.of()
    job = started_by(folder, ProcessId(me.pid, me.born - 100, me.host))
    EventWriter(folder, "supervisor", 1).write(End("stopped"))
    find = ProcessId.find

    def resumed_meanwhile(process):
        if process != me:
            EventWriter(folder, "supervisor", 2).write(Start(process=me, home=str(folder.path), deadline=None))
        return find(process)

    monkeypatch.setattr(ProcessId, "find", resumed_meanwhile)
    assert job.poll() == "running"


def test_a_run_whose_processes_are_gone_is_not_running(folder):
    process = subprocess.Popen(["sleep", "600"])
    job = started_by(folder, ProcessId.of(process.pid))
    assert job.poll() == "running"
    process.kill()
    assert job.wait() == "failed"
    assert "resume()" in str(job.error())
    process.wait()


def test_a_reused_pid_or_a_copied_folder_is_not_running(folder, tmp_path):
    me = ProcessId.of()
    assert started_by(folder, me).poll() == "running"
    assert Job(RunFolder(shutil.copytree(folder.path, tmp_path / "copy"))).poll() == "failed"
    assert started_by(folder, ProcessId(me.pid, me.born - 100, me.host)).poll() == "failed"


@pytest.mark.parametrize(
    ("rows", "name", "words"),
    [
        ([{"grad_norm": 0.0}] * 10, "frozen", "No weight has moved"),
        ([{"learning_rate": 0.0}] * 10, "frozen", "No weight has moved"),
        ([{"loss": math.log(2)}] * 30, "stuck", "still 0.693"),
        ([{"logps/chosen": -50 - 10 * i, "rewards/chosen": -i} for i in range(30)], "collapse", "from -95 to -295"),
    ],
    ids=["no gradient", "no rate", "stuck", "collapse"],
)
def test_warnings(folder, rows, name, words):
    found = health.warnings(progress_of(folder, rows))
    assert list(found) == [name]
    assert words in found[name]


def test_a_healthy_run_with_uneven_answers_gets_none(folder):
    generator = random.Random(0)
    rows = [{"logps/chosen": -generator.uniform(5, 40) * (1 + i), "rewards/chosen": i / 50} for i in range(50)]
    assert health.warnings(progress_of(folder, rows)) == {}


def error_event(rank, error, message):
    return Raised(error, message, "", rank=rank)


@pytest.mark.parametrize(
    ("error", "message", "advice"),
    [
        ("ValueError", "You can't train a model that has been loaded with `device_map='auto'`", "model_init_kwargs"),
        ("RuntimeError", "Expected all tensors to be on the same device, but found cuda:1", "PartialState().device"),
        ("ImportError", "Found an incompatible version of torchao", "A package is missing, broken"),
        ("OSError", "libbitsandbytes.so: undefined symbol: cquantize", "A package is missing, broken"),
        ("OutOfMemoryError", "CUDA out of memory.", "The GPU ran out of memory"),
    ],
)
def test_known_errors_get_their_fix(folder, error, message, advice):
    failure = diagnosis.explain(error_event(1, error, message), 1, Progress(folder), folder)
    assert failure.message.startswith(f"Rank 1 failed with {error}: {message}")
    assert advice in failure.message


def test_the_rank_that_lost_its_peer_is_not_blamed():
    lost, death = error_event(0, "RuntimeError", "Connection closed by peer"), Exit(-9, rank=1)
    assert diagnosis.first_fault([lost, death]) is death
