"""A rank under another launcher. Rank 0 prepares the run folder while the others wait, and then all train."""

import importlib
import os
import sys
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.utils.distributed import get_free_port

from nbkit.errors import RunError
from nbkit.jobs import rank
from nbkit.jobs.attempt import Orders
from nbkit.model.locating import ModelFiles
from nbkit.store.event_log import EventWriter
from nbkit.store.events import Phase
from nbkit.store.folder import RunFolder
from nbkit.system.processes import die_with_parent
from nbkit.training.reporter import report_error

_PREPARATION = timedelta(hours=12)  # it includes the download; if it fails, the supervisor ends the wait


def main(orders: Orders, port_key: str) -> int:
    folder, number = RunFolder(orders.folder), int(os.environ["RANK"])
    events = EventWriter(folder, f"rank-{number}", orders.attempt, number)
    try:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PREPARATION)
        if number == 0:
            events.write(Phase("preparing"))
        importlib.import_module("nbkit.training.worker")  # now, or a rank that is slow at it would look stalled
        if number == 0:
            from nbkit.jobs.preparation import prepare

            prepare(folder, events, orders.ranks)
            store.set(port_key, str(get_free_port()))
        # Each attempt meets on a port of its own: the launcher's store still holds the last one's addresses.
        os.environ["MASTER_PORT"] = store.get(port_key).decode()
        _check_visible(ModelFiles.load(folder.base_file), number)
    except Exception as error:
        report_error(events, error)
        return 1
    return rank.run(orders)


def _check_visible(files: ModelFiles, number: int) -> None:
    for path in filter(None, (files.model, files.adapter)):
        if not path.is_dir():
            raise RunError(
                f"Rank {number} cannot see {path}, where rank 0 has the model. Keep the model, or the Hub's cache "
                "(HF_HOME), on a file system that all machines mount at the same path."
            )


if __name__ == "__main__":
    received = Orders.received()
    die_with_parent(received.supervisor)
    os._exit(main(received, sys.argv[2]))
