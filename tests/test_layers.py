"""Imports run one way, and the kernel's side of the package never loads torch."""

import ast
import subprocess
import sys
from pathlib import Path

import nbkit

PACKAGE = Path(nbkit.__file__).parent

# Each may import those before it.
ORDER = [
    "version", "errors", "phrases", "sizes", "files", "durations", "config", "defaults", "flags", "models",
    "hardware", "data", "planning", "runs", "training", "workers",
    "ui", "following", "experiments", "run", "checkup", "api", "demo", "kaggle", "__init__", "cli", "__main__",
]  # fmt: skip
IN_THE_KERNEL = ["runs", "planning", "hardware", "ui", "experiments", "api", "cli", "kaggle"]


def part_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts[0]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, _, rest in (name.partition(".") for name in names):
            if package == "nbkit":
                part = rest.partition(".")[0]
                yield part if part in ORDER else "__init__"


def test_imports_run_one_way():
    upward = {
        (str(path.relative_to(PACKAGE)), part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if ORDER.index(part) > ORDER.index(part_of(path))
    }
    assert not upward


def test_the_kernels_side_imports_no_torch():
    paths = [path for path in PACKAGE.rglob("*.py") if part_of(path) in IN_THE_KERNEL]
    paths.append(PACKAGE / "checkup" / "__init__.py")  # which imports that package's half in the kernel
    modules = [".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in paths]
    code = f"import sys, {', '.join(name.removesuffix('.__init__') for name in modules)}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
