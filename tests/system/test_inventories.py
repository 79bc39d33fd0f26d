"""Replacing a folder, with a kill at every point."""

import itertools
import os
import sys

import pytest

from nbkit.system.inventories import finish_replacing, replacing
from nbkit.system.locks import locked
from tests.kills import in_a_kernel


def write(folder, text, owner="run", warn=pytest.fail):
    with replacing(folder, owner, warn) as draft:
        (draft / "weights").write_text(text)
        (draft / "config").write_text(text)


def test_a_kill_at_any_point_leaves_one_whole_copy_and_the_users_file(tmp_path):
    def killed(folder, point):
        changes = itertools.count()

        def audit(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(changes) == point:
                os._exit(9)

        sys.addaudithook(audit)
        write(folder, "new")

    survivors = set()
    for point in itertools.count():
        write(folder := tmp_path / str(point) / "adapter", "old")
        (folder / "mine").write_text("mine")
        (kernel := in_a_kernel(killed, folder, point)).join()
        finish_replacing(folder, "run", pytest.fail)
        assert (folder / "weights").read_text() == (folder / "config").read_text()
        assert (folder / "mine").read_text() == "mine"
        assert list(folder.parent.iterdir()) == [folder]
        survivors.add((folder / "weights").read_text())
        if kernel.exitcode == 0:
            break
    assert survivors == {"old", "new"}


def test_a_failed_try_after_a_kill_between_the_renames_still_leaves_one(tmp_path):
    write(folder := tmp_path / "adapter", "old")
    folder.rename(tmp_path / ".adapter.old")
    with pytest.raises(ZeroDivisionError), replacing(folder, "run", pytest.fail):
        raise ZeroDivisionError
    assert (folder / "weights").read_text() == "old"


@pytest.mark.parametrize("owner", ["run", "another run"])
def test_what_was_edited_or_is_another_runs_is_set_aside(owner, tmp_path):
    write(folder := tmp_path / "adapter", "old", owner)
    (folder / "config").write_text("edited")
    warnings = []
    write(folder, "new", warn=warnings.append)
    assert (tmp_path / "adapter.kept-1" / "config").read_text() == "edited"
    assert (tmp_path / "adapter.kept-1" / "weights").exists() == (owner != "run")
    assert "adapter.kept-1" in warnings[0]


@pytest.mark.parametrize("name", ["lock", "no-such-folder/lock"], ids=["usual", "where no lock can be made"])
def test_a_lock_makes_processes_take_turns(name, tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add():
        for _ in range(20):
            with locked(tmp_path / name), locked(tmp_path / name):
                count.write_text(str(int(count.read_text()) + 1))

    for kernel in [in_a_kernel(add) for _ in range(3)]:
        kernel.join()
    assert count.read_text() == "60"
