"""Everything ends, and says why."""

import linecache
import os
import time

import pytest

import nbkit
from nbkit import RunError
from nbkit.jobs import calls
from tests.kernel import wait_for


@pytest.mark.parametrize("leaving", [(0, 1), pytest.param((1,), marks=pytest.mark.full)], ids=["both", "one"])
def test_a_rank_that_exits_with_zero(leaving):
    def work():
        if int(os.environ["RANK"]) in leaving:
            os._exit(0)

    with pytest.raises(RunError, match=r"Rank \d exited with code 0 while running") as raised:
        nbkit.launch(work, num_processes=2)
    assert raised.value.rank in leaving


@pytest.mark.parametrize("interrupt", ["request_stop", "kill"])
def test_an_interrupted_launch_is_stopped_and_not_failed(interrupt):
    def work():
        import torch.distributed as dist

        while True:
            dist.barrier()
            time.sleep(0.01)

    job = calls.start_call(work, (), 2)
    wait_for(lambda: job.poll() and [rank.phase for rank in job.progress.ranks.values()] == ["running"] * 2)
    getattr(job, interrupt)()
    assert (job.wait(), job.error()) == ("stopped", None)


def test_a_stall_names_the_rank_and_the_line_of_the_cell(monkeypatch):
    monkeypatch.setenv("NBKIT_STALL_SECONDS", "3")
    cell = "def work():\n import time, torch.distributed as d\n if d.get_rank():\n  time.sleep(600)\n d.barrier()\n"
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), "<cell 1>"))
    exec(compile(cell, "<cell 1>", "exec"), names := {})
    job = calls.start_call(names["work"], (), 2)
    try:
        text = wait_for(lambda: job.poll() and [note.text for note in job.progress.notes if "stalled" in note.text])[0]
    finally:
        job.kill()
    assert text.startswith("Rank 1 stalled")
    assert 'Rank 1 waits at File "<cell 1>", line 4, in work\n    time.sleep(600)' in text
    assert 'Rank 0 waits at File "<cell 1>", line 5, in work\n    d.barrier()' in text
