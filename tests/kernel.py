"""A real Jupyter kernel to run cells in."""

import os
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
from jupyter_client import KernelManager

PATIENCE = 300  # seconds; only a hang should reach it


class CellError(Exception):
    pass


class Kernel:
    def __init__(self, folder, **environment):
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
        self._sockets = tempfile.TemporaryDirectory()  # another test could take a port while the kernel restarts
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/kernel")
        self.manager.start_kernel(cwd=str(folder), env=environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False)

    def finish(self, cell):
        """The cell's text output. Raises CellError with its exception."""
        output, error = "", None
        while True:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != cell:
                continue
            if kind == "stream":
                output += content["text"]
            elif kind in ("execute_result", "display_data", "update_display_data"):
                output += content["data"].get("text/plain", "") + "\n"
            elif kind == "error":
                error = CellError(f"{content['ename']}: {content['evalue']}")
            elif kind == "status" and content["execution_state"] == "idle":
                if error:
                    raise error
                return output

    def run(self, code):
        return self.finish(self.start(code))


def wait_for(condition, interval=0.02):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(interval)
    return value


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]
