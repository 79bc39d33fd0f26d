"""The short version of benchmarks/kills.py."""

import random

import pytest

import nbkit
from tests.kills import Ordeal, config_for


@pytest.mark.parametrize(
    ("setup", "kills"),
    [
        ("packed", [("kernel", "starting"), ("supervisor", "saving")]),
        ("trl", [("rank", "saving")]),
        ("fsdp", [("rank", "training")]),
    ],
    ids=["packed", "trl", "fsdp"],
)
def test_a_killed_run_resumes_to_the_same_weights(setup, kills, tiny_model, pairs_file, tmp_path):
    config = config_for(setup, tiny_model, pairs_file, steps=25)
    uninterrupted = nbkit.train(config, output_dir=tmp_path / "uninterrupted")
    ordeal = Ordeal(config, tmp_path / "killed", random.Random(0))
    struck = [ordeal.kill(victim, moment) for victim, moment in kills]
    assert struck[0]
    ordeal.finish_like(uninterrupted)
