"""What release 0.1 offered, which every later one must. Never regenerate the fixture or the folders' names."""

import argparse
import inspect
import json
import operator
from pathlib import Path

import pytest

import nbkit
import nbkit.kaggle
from nbkit import cli
from nbkit.jobs.starting import open_folder

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "interface-0.1.json").read_text())


def spelled(parameter):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return stars + parameter.name + default + " (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)


def test_every_name_is_there():
    assert all(operator.attrgetter(name)(nbkit) is not None for name in RELEASED["names"])


@pytest.mark.parametrize(("name", "released"), RELEASED["calls"].items())
def test_every_call_takes_its_arguments_as_before(name, released):
    now = [spelled(parameter) for parameter in inspect.signature(operator.attrgetter(name)(nbkit)).parameters.values()]
    positional = [one for one in released if "*" not in one and "(keyword)" not in one]
    assert now[: len(positional)] == positional
    assert set(released) <= set(now)
    assert all("=" in added or "*" in added for added in set(now) - set(released))


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items())
def test_every_command_has_its_flags(command, flags):
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    now = {flag for action in commands.choices[command]._actions for flag in action.option_strings or [action.dest]}
    assert set(flags) <= now


def test_every_setting_has_its_default():
    assert dict(nbkit.Config(model="m", data="d")).items() >= RELEASED["settings"].items()


@pytest.mark.parametrize(
    ("fields", "folder"),
    [
        ({}, "orpo-model-2d207f85"),
        ({"method": "dpo", "beta": 0.2, "lora_r": 8, "save_steps": 3, "num_processes": 1}, "dpo-model-531b4c07"),
        (
            {"method": "sft", "trainer_args": {"weight_decay": 0.1, "report_to": "none"}, "target_modules": ["q_proj"]},
            "sft-model-e98674fe",
        ),
        ({"data": [{"prompt": "é?", "chosen": "a", "rejected": "b"}], "seed": 1}, "orpo-model-e438e4f0"),
    ],
)
def test_the_same_cell_finds_the_same_folder(fields, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = nbkit.Config(**{"model": "owner/model", "data": "owner/pairs"} | fields)
    assert open_folder(config).path == tmp_path / "nbkit-runs" / folder
