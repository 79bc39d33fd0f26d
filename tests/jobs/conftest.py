import shutil

import pytest

import nbkit
from tests import faults


@pytest.fixture(scope="session")
def short(tiny_model, pairs_file):
    """A run of four steps, each with a checkpoint."""
    training = {"method": "dpo", "batch_size": 2, "max_steps": 4, "learning_rate": 1e-2, "save_steps": 1}
    return nbkit.Config(model=tiny_model, data=pairs_file, eval_fraction=0.1, **training)


@pytest.fixture(scope="session")
def paused_once(short, tmp_path_factory):
    with faults.stopping_after(2, tmp_path_factory.mktemp("site")):
        return nbkit.train(short, output_dir=tmp_path_factory.mktemp("paused"))


@pytest.fixture
def paused(paused_once, tmp_path):
    """A copy of `short`, stopped after two steps. As a copy, it counts as a folder from elsewhere."""
    return nbkit.Run(shutil.copytree(paused_once.folder, tmp_path / "paused"))
