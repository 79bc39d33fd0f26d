"""Preparing a run inside ranks that are already up, so that many small runs can share one launch."""

from nbkit.errors import NbkitError
from nbkit.jobs.preparation import prepare
from nbkit.store.event_log import EventWriter
from nbkit.store.folder import RunFolder
from nbkit.training import collectives
from nbkit.training.reporter import Reporter


def prepare_in_ranks(folder: RunFolder) -> Reporter:
    """Do the launcher's part on rank 0, and return this rank's reporter for `worker.train`. A refusal reaches all."""
    attempt = collectives.gather(len(list(folder.events.glob("*"))))[0]  # later than any before it
    refusal = None
    if collectives.rank() == 0:
        folder.stop_file.unlink(missing_ok=True)
        try:
            prepare(folder, EventWriter(folder, "launcher", attempt), collectives.world_size())
        except NbkitError as error:
            refusal = error
    if refusal := collectives.gather(refusal)[0]:
        raise refusal
    return Reporter(folder, attempt, collectives.rank())
