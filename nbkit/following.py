"""Blocking on a job while showing it."""

import time

from nbkit.runs.job import Job
from nbkit.ui.views import open_view

_INTERVAL = 0.2


def follow(job: Job) -> bool:
    """Show the job until it ends, raise if it failed, and return whether it was interrupted.

    The first interrupt is the Stop button: the job saves and ends. A second one ends it at once.
    """
    interrupts = 0
    view = None
    try:
        while True:
            try:
                view = view or open_view(job)
                if interrupts:
                    job.request_stop() if interrupts == 1 else job.kill()
                while job.poll() == "running":
                    view.refresh()
                    time.sleep(_INTERVAL)
                break
            except KeyboardInterrupt:
                interrupts += 1
    finally:
        if view:
            view.close()
    if error := job.error():
        raise error
    return interrupts > 0
