"""Running a stored notebook from top to bottom in a real kernel, with other parameters."""

import json
import os
import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

from tests.kernel import PATIENCE


def execute(path, folder, parameters=None, then=None, inputs=None, python=sys.executable, environment=None):
    """The notebook's text output. `then` is one more cell, and `inputs` stands in for /kaggle/input."""
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        cell.source = cell.source.replace("/kaggle/input", str(inputs or Path(folder, "no-inputs")))
        if "parameters" in cell.metadata.get("tags", []):
            for name, value in (parameters or {}).items():
                assert f"\n{name} = " in f"\n{cell.source}", f"{name} is not a parameter"
                cell.source += f"\n{name} = {os.fspath(value) if isinstance(value, Path) else value!r}"
    if then:
        notebook.cells.append(nbformat.v4.new_code_cell(then))
    Path(folder).mkdir(parents=True, exist_ok=True)
    manager = _manager(Path(folder).with_name(f"{Path(folder).name}-kernels"), python)
    client = NotebookClient(notebook, km=manager, timeout=None, startup_timeout=PATIENCE)
    try:
        client.execute(cwd=str(folder), env=environment or dict(os.environ), cleanup_kc=True)
    finally:
        if manager.has_kernel:  # nbclient leaves it behind when a test times out
            manager.provisioner.process.kill()
    return "".join(_text(output) for cell in notebook.cells for output in cell.get("outputs", []))


def _manager(folder, python):
    """By the interpreter's path, since a kernel that is found by name may be any environment's."""
    (folder / "tested").mkdir(parents=True, exist_ok=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "tested" / "kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    return AsyncKernelManager(kernel_name="tested", kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(folder)]))


def _text(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "") + "\n"
