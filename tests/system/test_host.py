import shutil

import psutil
import pytest

from nbkit.system import host
from nbkit.system.host import read_host

MIB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes a control group tree, and says which group this process is in."""

    def write(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(host, "_CGROUPS", tmp_path)
        monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
        reading = read_host(tmp_path)
        return reading.ram_total, reading.ram_used

    return write


def test_a_containers_limit_counts_and_page_cache_does_not(cgroups):
    stat = f"anon {100 * MIB}\nactive_file {50 * MIB}\ninactive_file {150 * MIB}"
    files = {"memory.max": 512 * MIB, "memory.current": 300 * MIB, "memory.stat": stat}
    assert cgroups("0::/\n", files) == (512 * MIB, 100 * MIB)


def test_the_tightest_limit_above_the_process_counts(cgroups):
    files = {
        "job/memory.max": 256 * MIB,
        "job/memory.current": 90 * MIB,
        "job/step/memory.max": "max",
        "job/step/memory.current": 10 * MIB,
        "memory.max": 512 * MIB,
    }
    assert cgroups("0::/job/step\n", files) == (256 * MIB, 90 * MIB)


def test_version_one_with_the_hosts_group_name(cgroups):
    files = {
        "memory/memory.limit_in_bytes": 512 * MIB,
        "memory/memory.usage_in_bytes": 300 * MIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
    }
    assert cgroups("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n", files) == (512 * MIB, 200 * MIB)


@pytest.mark.parametrize("files", [{}, {"memory.max": "max"}, {"memory.max": 2**63 - 4096}])
def test_without_a_limit_the_machines_ram_counts(cgroups, files):
    total, used = cgroups("0::/\n", files)
    assert total == psutil.virtual_memory().total
    assert 0 < used < total


def test_unreadable_use_is_missing(cgroups):
    assert cgroups("0::/\n", {"memory.max": 512 * MIB}) == (512 * MIB, None)


def test_a_folder_that_does_not_exist_yet_is_on_its_parents_disk(tmp_path):
    reading = read_host(tmp_path / "runs" / "first")
    assert reading.disk_total == shutil.disk_usage(tmp_path).total
    assert 0 < reading.disk_free <= reading.disk_total
