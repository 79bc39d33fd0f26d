"""Seeded histories of what users do to runs. No file of theirs is lost, and no result belongs to other inputs."""

import functools
import json
import random
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbkit
from tests import faults, tiny
from tests.ranks import weights

_PLACES = ("", "data", "data/train", "adapter", "model", "source", "logs", "checkpoints", "checkpoints/step-00000001")
_NAMES = ("mine.txt", "README.md", "results.json")
_TEMPLATES = (tiny.CHATML, tiny.CHATML.replace("{{ message.role }}", "{{ message.role }}:"))
_ACTIONS = {"train": 4, "stop": 4, "resume": 3, "copy": 2, "edit": 4, "add": 4, "misspell": 1}


def write_inputs(home, model, version):
    """`version` says for the data, the template and the weights whether they are edited."""
    if not (home / "model").exists():
        shutil.copytree(model, home / "model")
    (home / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in tiny.pairs(8, version[0])))
    (home / "template.jinja").write_text(_TEMPLATES[version[1]])
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (1 + version[2])
    save_file(tensors, home / "model" / "model.safetensors", metadata={"format": "pt"})
    return {"model": home / "model", "data": home / "pairs.jsonl", "chat_template": home / "template.jinja"}


@pytest.fixture(scope="module")
def expected(short, tiny_model, tmp_path_factory):
    """The weights that a version of the inputs gives in one go, with a cache of its own."""

    @functools.cache
    def train(version):
        home = tmp_path_factory.mktemp("expected")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NBKIT_CACHE", str(home / "cache"))
            return weights(nbkit.train(short, **write_inputs(home, tiny_model, version), output_dir=home / "run"))

    return train


@dataclass
class Known:
    """What a folder must hold."""

    version: tuple | None = None  # of the inputs that its run began with
    finished: bool = False


class History:
    def __init__(self, seed, home, config, model, expected):
        self.random, self.home, self.model, self.expected = random.Random(seed), home, model, expected
        self.version = (0, 0, 0)
        self.config = config.replace(**write_inputs(home, model, self.version))
        self.folders, self.own_files, self.results = {home / "run-0": Known()}, {}, 0

    def go_on(self):
        (action,) = self.random.choices(list(_ACTIONS), list(_ACTIONS.values()))
        folder = self.random.choice(list(self.folders))
        print(action, folder.name, self.folders[folder], self.version)
        getattr(self, action)(folder, self.folders[folder])
        assert {file: file.read_text() for file in self.own_files} == self.own_files

    def train(self, folder, known):
        if known.version in (None, self.version):
            known.version = self.version
            self.check(nbkit.train(self.config, output_dir=folder, wait=False), known)
        else:
            with pytest.raises(nbkit.ConfigError, match=r"has other content|changed since"):
                nbkit.train(self.config, output_dir=folder)

    def stop(self, folder, known):
        if known.finished:
            self.folders[folder := self.home / f"run-{len(self.folders)}"] = known = Known()
        with faults.stopping_after(1, self.home / "site"):
            self.train(folder, known)

    def resume(self, folder, known):
        """It keeps its tokens, so only other weights are in its way."""
        if known.version and (known.finished or known.version[2] == self.version[2]):
            self.check(nbkit.Run(folder).resume(wait=False), known)
        elif known.version:
            with pytest.raises(nbkit.ConfigError, match="weights of `model`"):
                nbkit.Run(folder).resume()

    def copy(self, folder, known):
        if folder.exists():
            copy = shutil.copytree(folder, self.home / f"run-{len(self.folders)}")
            self.folders[copy] = Known(known.version, known.finished)
            inside = [file for file in self.own_files if file.is_relative_to(folder)]
            self.own_files |= {copy / file.relative_to(folder): self.own_files[file] for file in inside}

    def edit(self, *_):
        edited = [at for at, changed in enumerate(self.version) if changed]
        at = self.random.choice(edited if edited and self.random.random() < 0.5 else range(3))  # often an undo
        self.version = tuple(changed ^ (index == at) for index, changed in enumerate(self.version))
        write_inputs(self.home, self.model, self.version)

    def add(self, folder, _):
        file = folder / self.random.choice(_PLACES) / self.random.choice(_NAMES)
        if folder.exists() and (file.parent.exists() or not file.parent.name.startswith("step-")):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.own_files.setdefault(file, f"mine {len(self.own_files)}"))

    def misspell(self, *_):
        self.folders[folder := self.home / f"run-{len(self.folders)}"] = Known()
        with pytest.raises(nbkit.RunError, match="There is no folder"):
            nbkit.train(self.config, model=self.home / "mispelt", output_dir=folder)

    def check(self, run, known):
        known.finished = run.wait().status == "finished"
        if known.finished:
            torch.testing.assert_close(weights(run), self.expected(known.version), atol=1e-5, rtol=0)
            assert run.metrics["step"].tolist() == [1, 2, 3, 4]
            self.results += 1


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3))
def test_a_history(seed, short, tiny_model, expected, tmp_path, monkeypatch):
    # Reference scores that other tests cached come from other micro-batches, and Adam magnifies that rounding.
    monkeypatch.setenv("NBKIT_CACHE", str(tmp_path / "cache"))
    history = History(seed, tmp_path, short, tiny_model, expected)
    for _ in range(30):
        history.go_on()
    assert history.results and history.own_files
