"""Installing as users do, outside the checkout. The dependencies are borrowed, except on Colab's image."""

import json
import os
import shutil
import sys
import zipfile

import pytest

import nbkit
from nbkit.defaults import DEMO_MODEL
from nbkit.kaggle.wheel import write_wheel
from tests.install.environments import ROOT, Environment, colab_image, copy_of_checkout, lend, requirements_of, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]  # several launches each, perhaps on a busy machine

ON_COLAB = """
import json
from importlib import metadata

facts = {"versions": {name: metadata.version(name) for name in ("torch", "ipywidgets", "ipykernel", "transformers")}}
facts["form"] = form.config.model
nbkit.load_pairs(DATA).dataset.to_parquet("pairs.parquet")
pairs = nbkit.load_pairs("pairs.parquet")
facts["pairs"] = len(pairs)
for engine in ("packed", "trl"):
    settings = {"method": "dpo", "quantization": "4bit", "num_processes": 2, "max_steps": 3, "learning_rate": 1e-3}
    run = nbkit.train(form.config, data=pairs.dataset, engine=engine, output_dir=engine, **settings)
facts["answer"] = str(run.generate("red tea?", max_new_tokens=2))
Path("facts.json").write_text(json.dumps(facts))
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = copy_of_checkout(tmp_path_factory.mktemp("clone"))
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, so that it shows what that leaves out too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def dependencies(tmp_path_factory):
    return lend(tmp_path_factory.mktemp("lent"), "pip", *map(str, requirements_of("nbkit-tune")))


@pytest.fixture(scope="module")
def hub_cache(tiny_model, tmp_path_factory):
    """A tiny model stands in for the demo's, which takes minutes."""
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    repository = cache / f"models--{DEMO_MODEL.replace('/', '--')}"
    shutil.copytree(tiny_model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def code_in(wheel):
    with zipfile.ZipFile(wheel) as opened:
        return {name: opened.read(name) for name in opened.namelist() if name.startswith("nbkit/")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_the_demo_and_packs_its_own_wheel(source, wheel, clone, dependencies, hub_cache, tmp_path):
    environment = Environment.over(tmp_path / "environment", dependencies)
    environment.install(wheel if source == "wheel" else f"git+{clone.as_uri()}")
    assert environment.own_packages() == {"nbkit-tune": nbkit.__version__}

    command = environment.folder / "bin" / "nbkit"
    assert "Finished 12 steps" in run(command, "demo", "--output-dir", "demo", cwd=tmp_path, env=hub_cache)
    assert nbkit.Run(tmp_path / "demo").config.data.startswith(str(environment.site))

    run(command, "kaggle", "demo/config.yaml", "--owner", "me", "--folder", "bundle", cwd=tmp_path)
    assert code_in(tmp_path / "bundle" / "dataset" / wheel.name) == code_in(wheel)


def test_the_wheel_packed_from_a_checkout_has_the_files_of_a_built_one(wheel, tmp_path):
    packed = write_wheel(tmp_path)
    assert packed.name == wheel.name and code_in(packed).keys() == code_in(wheel).keys()


def test_on_colabs_image_the_quick_start_needs_no_restart_and_trains_in_4bit(wheel, tiny_model, pairs_file, tmp_path):
    from tests.notebooks.execution import execute

    colab = Environment.over(tmp_path / "colab", *colab_image())
    # A platform's kernel has imported these before the first cell, and installing replaces pyarrow under them.
    profile = tmp_path / "ipython" / "profile_default" / "startup"
    profile.mkdir(parents=True)
    (profile / "imports.py").write_text("import ipywidgets, pandas\n")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"COLAB_RELEASE_TAG": "x", "IPYTHONDIR": str(tmp_path / "ipython"), "PIP_NO_COMPILE": "0"}
    content = tmp_path / "content"
    content.mkdir()
    shutil.copy(wheel, content)

    parameters = {"MODEL": tiny_model, "DATA": pairs_file}
    notebook = ROOT / "notebooks" / "1-quick-start.ipynb"
    output = execute(notebook, content, parameters, ON_COLAB, None, colab.python, variables)

    installed = colab.own_packages().keys()
    assert {"nbkit-tune", "trl", "bitsandbytes", "peft"} <= installed
    assert not {"torch", "ipywidgets", "ipykernel", "ipython", "numpy", "pandas", "transformers"} & installed
    facts = json.loads((content / "facts.json").read_bytes())
    assert (facts["versions"]["ipywidgets"], facts["versions"]["ipykernel"]) == ("7.7.1", "6.17.1")
    assert facts["versions"]["transformers"].startswith("5.15")
    assert facts["form"] == str(tiny_model) and facts["pairs"] == 24 and "red tea?" in facts["answer"]
    for engine in ("packed", "trl"):
        assert f"on 2 CPU ranks: {engine} engine, ddp, fp32, 4bit weights" in output
        trained = nbkit.Run(content / engine)
        assert trained.status == "finished" and trained.evaluations["eval_rewards/margins"].iloc[-1] > 0
