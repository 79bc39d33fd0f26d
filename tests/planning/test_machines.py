import pytest

from nbkit import ConfigError
from nbkit.hardware.gpus import read_gpus
from nbkit.planning import machines
from nbkit.sizes import GIB
from tests import fake_nvml
from tests.planning.shapes import plan


@pytest.mark.parametrize("hardware", ["2x24", "2 x 24GB", "2x24.0 GiB", (2, 24), [2, 24.0]])
def test_a_count_and_a_size(hardware):
    machine = machines.described(hardware)
    assert (machine.ranks, machine.name) == (2, "24 GiB GPU")
    assert 22 * GIB < machine.capacity < 24 * GIB


@pytest.mark.parametrize("hardware", ["kaggle", "0x24", (2, 24 * GIB), (2,), 24, ("2", "24")])
def test_other_hardware_is_refused(hardware):
    with pytest.raises(ConfigError, match="kaggle-t4x2"):
        machines.described(hardware)


def test_a_named_machine_has_only_so_many_cards():
    assert machines.described("kaggle-t4x2", 1).ranks == 1
    with pytest.raises(ConfigError, match="has 2 GPUs"):
        machines.described("kaggle-t4x2", 3)


def test_idle_t4s_are_kaggles(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch)
    machine = machines.present(read_gpus(), 2, tmp_path)
    assert (machine.capacity, machine.bf16, machine.held) == (machines.described("kaggle-t4x2").capacity, False, 0)


def test_bf16_needs_every_card_that_is_used(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch).cards[0].capability = (8, 6)
    assert [machines.present(read_gpus(), ranks, tmp_path).bf16 for ranks in (1, 2)] == [True, False]


def test_memory_that_the_kernel_holds_is_not_planned_with(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch).cards[1].used = 12 * GIB
    refused = plan(machines.present(read_gpus(), 2, tmp_path))
    assert refused.capacity_bytes < 3 * GIB
    assert "that other processes hold on the GPU: restart the kernel" in refused.refusal()


def test_a_card_without_a_reading_is_planned_with_a_warning(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch).cards[0].failing = {"nvmlDeviceGetMemoryInfo"}
    assert "could not be read" in plan(machines.present(read_gpus(), 1, tmp_path)).warnings[0]


def test_cpu_ranks_share_the_free_ram(tmp_path):
    machine = machines.present([], 2, tmp_path)
    assert 0 < 2 * machine.capacity < machine.ram
