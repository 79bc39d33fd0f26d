"""The printed commands, through the official client's own parsing and validation. Nothing reaches Kaggle."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nbkit import cli

pytestmark = pytest.mark.full


def client(commands, home):
    environment = {"PATH": os.environ["PATH"], "KAGGLE_USERNAME": "me", "KAGGLE_KEY": "not-a-key"}
    environment |= {name: str(home) for name in ("HOME", "KAGGLE_CONFIG_DIR", "TMPDIR")}
    command = [sys.executable, Path(__file__).with_name("client.py"), json.dumps(commands)]
    done = subprocess.run(command, env=environment | {"SEALED_LOG": str(home / "log")}, capture_output=True, text=True)
    assert not (home / "log").exists()
    return done


def test_the_client_accepts_the_bundle_and_asks_for_two_t4s(tmp_path, pairs_file, capsys):
    folder, name, model = tmp_path / "a bundle", "x" * 44, "org/big/transformers/8b/2"
    options = ["--owner", "me", "--name", name, "--folder", str(folder), "--resume-from", "me/earlier"]
    assert cli.main(["kaggle", "--model", f"/kaggle/input/models/{model}", "--data", str(pairs_file), *options]) == 0
    printed = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("kaggle ")]
    commands = [command for command in printed if "-p" in command and "output" not in command]

    done = client(commands, tmp_path)
    assert done.returncode == 0, done.stderr
    sent = json.loads(done.stdout)
    assert "Skipping" not in sent["output"] and "does not resolve" not in sent["output"]
    for files in (sent["create"]["files"], sent["version"]["body"]["files"]):
        assert sorted(Path(file["token"]).suffix for file in files) == [".whl", ".zip"]
    assert sent["create"]["isPrivate"] and sent["create"]["slug"] == f"{name}-files"
    expected = {
        "slug": f"me/{name}", "isPrivate": True, "enableGpu": True, "machineShape": "NvidiaTeslaT4",
        "enableInternet": True, "datasetDataSources": [f"me/{name}-files"], "kernelDataSources": ["me/earlier"],
        "modelDataSources": [model],
    }  # fmt: skip
    assert {key: sent["push"][key] for key in expected} == expected
    assert "nbkit.kaggle.train" in sent["push"]["text"]

    # The validation is really on: it refuses a fault.
    metadata = folder / "kernel-metadata.json"
    metadata.write_text(metadata.read_text().replace('"notebook"', '"book"'))
    refused = client(commands[-1:], tmp_path)
    assert refused.returncode and "valid kernel type" in refused.stdout + refused.stderr
