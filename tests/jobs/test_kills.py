"""The short version of benchmarks/kills.py."""

import random
import subprocess
import sys

import pytest

import nbkit
from tests.kills import Ordeal, config_for


@pytest.mark.parametrize(
    ("setup", "kills"),
    [
        ("packed", [("killed kernel", "starting"), ("killed supervisor", "saving"), ("damaged file", "training")]),
        pytest.param("trl", [("killed rank", "saving")], marks=pytest.mark.full),
        pytest.param("fsdp", [("killed rank", "training"), ("second caller", "starting")], marks=pytest.mark.full),
    ],
    ids=["packed", "trl", "fsdp"],
)
def test_a_killed_run_resumes_to_the_same_weights(setup, kills, tiny_model, pairs_file, tmp_path):
    config = config_for(setup, tiny_model, pairs_file, steps=25)
    uninterrupted = nbkit.train(config, output_dir=tmp_path / "uninterrupted")
    ordeal = Ordeal(config, tmp_path / "killed", random.Random(0))
    struck = [ordeal.suffer(fault, moment) for fault, moment in kills]
    assert all(at for at, (fault, _) in zip(struck, kills, strict=True) if fault.startswith("killed"))
    assert ordeal.saved_steps
    ordeal.finish_like(uninterrupted)


@pytest.mark.full
def test_a_disk_that_really_fills_is_named_and_costs_nothing():
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("a file system of the test's own needs user namespaces")
    command = [sys.executable, "-m", "benchmarks.kills", "--faults", "3", "--only", "full disk", "--setups", "packed"]
    assert "3 faults (3 full disk)" in subprocess.check_output(command, text=True)
