"""Input beyond the stated limits is refused, and large input within them is read, under caps on memory and CPU time."""

import json
import subprocess
import sys

import pytest

from nbkit.store.folder import RunFolder

_CAPPED = """
import resource, sys, nbkit, nbkit.api, psutil
room = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for line in sys.argv[1:]:
    try:
        print(eval(line))
    except nbkit.NbkitError as error:
        print(" ".join(str(error).split()))
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def capped(*lines):
    return subprocess.check_output([sys.executable, "-c", _CAPPED, *lines], text=True).splitlines()


def test_what_is_too_large_is_refused(tmp_path):
    levels = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10)]
    merges = [f"  a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 10)]
    texts = ["\n".join(["", "  a0: &a0 {x: 1}", *lines]) for lines in (levels, merges)]
    texts += [" &a {a: *a}", " " + "x" * 2**22, " " + "[" * 5000 + "]" * 5000]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.yaml").write_text(f"model: m\ndata: d\ntrainer_args:{text}\n")
    *large, deep, ranks, runs = capped(
        *(f"nbkit.Config.load({str(file)!r})" for file in sorted(tmp_path.iterdir())),
        "nbkit.launch(print, num_processes=5000)",
        "nbkit.sweep(model='m', data='d', seed=range(10**9), lora_r=range(10**9))",
    )
    assert ["more than 4,194,304 characters" in line for line in large] == [True] * 4
    assert "nested more than 40 deep" in deep
    assert "`num_processes` is 5000, and this machine takes at most" in ranks
    assert "more than 1,000 runs" in runs


def test_many_evaluations_are_read(tmp_path):
    (folder := RunFolder(tmp_path)).create("train")
    rows = ({"kind": "evaluation", "time": n, "metrics": {"step": n, "eval_loss": 1.0}} for n in range(60_000))
    (folder.events / "rank-0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert capped(f"(job := nbkit.Run({str(tmp_path)!r})._job).poll() and len(job.progress.evaluations)") == ["60000"]
