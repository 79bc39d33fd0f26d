import shutil
from types import SimpleNamespace

import pytest

from nbkit import RunError
from nbkit.store import checkpoints
from nbkit.store.folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    for step in (9, 10, 11):
        checkpoints.commit(folder, write_draft(folder), step, elapsed=step / 2, num_tokens=0)
    return folder


def write_draft(folder):
    (draft := folder.checkpoints / ".draft").mkdir(parents=True)
    (draft / "weights").write_bytes(b"1234")
    return draft


def steps(folder):
    return [int(path.name[5:]) for path in checkpoints.saved(folder)]


def test_only_the_last_two_finished_ones_are_kept(folder):
    write_draft(folder)
    assert steps(folder) == [10, 11]
    assert checkpoints.latest(folder, pytest.fail).elapsed == 5.5


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "weights").write_bytes(b"12"),
        lambda path: (path / "weights").write_bytes(b"1235"),
        lambda path: (path / "weights").unlink(),
        lambda path: (path / "manifest.json").write_text("{"),
        lambda path: (path / "manifest.json").unlink(),
    ],
)
def test_a_damaged_one_is_skipped_with_a_message(folder, damage):
    damage(checkpoints.saved(folder)[-1])
    warnings = []
    assert checkpoints.latest(folder, warnings.append).step == 10
    assert len(warnings) == 1
    assert "step-00000011 is damaged" in warnings[0]
    checkpoints.commit(folder, write_draft(folder), 11, 0, 0)
    assert steps(folder) == [10, 11]


def test_a_full_disk_is_found_first_and_never_costs_the_last_checkpoint(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    with pytest.raises(RunError, match=r"saving takes 2\.0 GiB and 1\.0 MiB is free"):
        checkpoints.make_room(folder, 2**31)
    assert steps(folder) == [11]


@pytest.mark.parametrize(("on_drive", "size_in_bin"), [(True, 0), (False, 4)])
def test_an_old_checkpoint_goes_to_drives_bin_empty(on_drive, size_in_bin, folder, monkeypatch):
    monkeypatch.setattr("nbkit.system.files.DRIVES", [folder.path] * on_drive)
    old = checkpoints.saved(folder)[0]
    (binned := folder.path / "bin").hardlink_to(old / "weights")  # as the bin does, it outlasts the deletion
    (mine := folder.path / "mine").write_text("kept")
    (old / "link").symlink_to(mine)
    checkpoints.commit(folder, write_draft(folder), 12, elapsed=6, num_tokens=0)
    assert (steps(folder), binned.stat().st_size, mine.read_text()) == ([11, 12], size_in_bin, "kept")
