"""The plan as a run meets it: made before the weights are needed, stored, and kept or made again on resuming."""

from dataclasses import replace

import pytest

from nbkit import Config, ConfigError
from nbkit.planning.plan import Plan
from nbkit.planning.settings import Settings
from nbkit.runs import starting
from nbkit.runs.events import EventWriter
from nbkit.runs.progress import Progress
from nbkit.sizes import GIB
from nbkit.training.planner import settings_in_fp32
from nbkit.workers.preparation import prepare
from tests import fake_nvml, tiny
from tests.planning.shapes import LARGE


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """Its config and tokenizer are real. Preparation only samples the weight file, so that may hold anything."""
    folder = tmp_path_factory.mktemp("large")
    tiny.model_config(**LARGE).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


@pytest.fixture
def driver(monkeypatch):
    return fake_nvml.install(monkeypatch)


@pytest.fixture
def start(large_model, pairs_file, tmp_path, driver):
    def start(**fields):
        config = Config(model=large_model, data=pairs_file, output_dir=tmp_path / "run", **fields)
        return starting.open_folder(config)

    return start


def settle(folder, ranks=1, **changes):
    folder.config().replace(**changes).save(folder.config_file)
    prepare(folder, EventWriter(folder, "launcher", 0), ranks)
    settings = Settings.load(folder.settings_file)
    assert Plan.load(folder.plan_file).settings == settings
    return settings


def notes(folder):
    progress = Progress(folder)
    progress.update()
    return "\n".join(note.text for note in progress.notes)


def test_a_run_that_cannot_fit_is_refused_before_its_weights_unless_told_otherwise(start):
    folder = start(quantization="none")
    with pytest.raises(ConfigError, match=r'(?s)needs at least .* `quantization="auto"`.*ignore_plan'):
        settle(folder)
    assert not Plan.load(folder.plan_file).fits
    assert not folder.base_file.exists() and not folder.settings_file.exists()

    assert settle(folder, ignore_plan=True).quantization == "none"
    assert "Starting anyway" in notes(folder)


def test_resuming_keeps_what_the_run_learnt_and_plans_again_for_what_changed(start, driver):
    folder = start()
    first = settle(folder)
    assert (first.quantization, first.precision, first.recompute) == ("4bit", "fp16", 0)
    assert "Using 4bit weights: unquantised weights would take" in notes(folder)

    learnt = replace(first, token_budget=100, recompute=8, precision="fp32")
    learnt.save(folder.settings_file)
    driver.cards[0].used += GIB
    assert settle(folder) == learnt
    assert Plan.load(folder.plan_file).reasons["precision"] == "fp32: as the run had it."

    assert settle(folder, token_budget=333) == replace(learnt, token_budget=333, recompute=0)

    for card in driver.cards:
        card.name, card.total, card.capability = "A100", 80 * GIB, (8, 0)
    moved = settle(folder, ranks=2, token_budget="auto")
    assert (moved.quantization, moved.precision, moved.num_processes) == ("4bit", "fp32", 2)
    assert moved.token_budget > 333


def test_sharded_checkpoints_keep_their_ranks(start):
    folder = start(strategy="fsdp")
    settle(folder, ranks=2)
    (folder.checkpoints / "step-00000001").mkdir(parents=True)
    with pytest.raises(ConfigError, match="num_processes=2"):
        settle(folder, ranks=1)


@pytest.mark.parametrize(("gib", "fits"), [(15, True), (20, False)])
def test_fp32_is_planned_against_the_stored_capacity(start, driver, gib, fits):
    driver.cards[0].total = gib * GIB  # 15 takes 4 bits, whose size fp32 hardly changes; 20 takes fp16 weights
    folder = start()
    before = settle(folder)
    driver.cards[0].used = driver.cards[0].total  # the ranks hold the card when they ask
    wider = settings_in_fp32(folder)
    assert (wider is not None) is fits
    if fits:
        assert (wider.precision, wider.quantization, wider.strategy) == ("fp32", before.quantization, before.strategy)
