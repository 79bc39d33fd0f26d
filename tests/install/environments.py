"""Second Python environments. They borrow what is large instead of installing it again.

Borrowed packages lie outside the environment, so pip counts them as installed but cannot remove them, and whatever it
adds or replaces is exactly what appears in the environment's own site-packages.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
IMAGES = ROOT / ".venv-colab"


def run(*command, cwd=None, env=None):
    """The command's output. Nothing of the checkout is on its path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | (env or {})
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, env=environment, text=True, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.python = self.folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))

    @classmethod
    def over(cls, folder, *borrowed):
        """A new environment that also sees the packages in the `borrowed` folders."""
        venv.create(folder, symlinks=True, clear=True)
        environment = cls(folder)
        (environment.site / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
        return environment

    def install(self, *arguments):
        run(self.python, "-m", "pip", "install", "--no-compile", *arguments, cwd=self.folder)

    def version(self, name):
        """Of the package that this Python would import, whether its own or borrowed."""
        asking = f"from importlib import metadata; print(metadata.version({name!r}))"
        return run(self.python, "-c", asking, cwd=self.folder).strip()

    def own_packages(self):
        return {canonicalize_name(found.name): found.version for found in metadata.distributions(path=[str(self.site)])}


def lend(folder, *names):
    """Link this environment's `names`, and all that they require, into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        found = metadata.distribution(wanted.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(found.locate_file(top))
        waiting += requirements_of(wanted.name, wanted.extras)
    return folder


def requirements_of(name, extras=()):
    listed = map(Requirement, metadata.requires(name) or [])
    return [one for one in listed if not one.marker or any(one.marker.evaluate({"extra": e}) for e in ("", *extras))]


def august_image():
    """The folders that hold the packages of Colab's August image, the oldest that nbkit supports."""
    return _image("august", lambda home: [lend(home / "lent", "torch", "pip")])


def october_image():
    """October's few newer packages, in front of August's."""
    august = august_image()
    return _image("october", lambda _: august)


def _image(month, borrow):
    """Installed once, and again when a list of versions or the lender changes."""
    home, lists = IMAGES / month, Path(__file__).parent
    image, stamp = Environment(home / "image"), home / "installed"
    versions = "".join(path.read_text() for path in sorted(lists.glob("colab-*.txt")))
    wanted = hashlib.sha256(f"{versions} {sys.prefix} {metadata.version('torch')}".encode()).hexdigest()
    IMAGES.mkdir(exist_ok=True)
    with (IMAGES / f"{month}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests in two processes may both want it
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(home, ignore_errors=True)
            Environment.over(image.folder, *borrow(home)).install("--requirement", lists / f"colab-{month}.txt")
            stamp.write_text(wanted)
    return [image.site, *(image.site / "borrowed.pth").read_text().splitlines()]


def copy_of_checkout(folder):
    """What a clone would hold if everything were committed. Building in the checkout itself would leave litter."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder
