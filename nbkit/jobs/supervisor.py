"""The process that owns a job: it starts the launcher, watches the ranks, tries again where that helps, and records how
things ended. It imports no torch, so it outlives whatever happens to the workers."""

import json
import os
import signal
import sys
import time
from types import FrameType

from nbkit.jobs import diagnosis, health
from nbkit.jobs.attempt import Attempt
from nbkit.jobs.stalls import StallWatch
from nbkit.store.event_log import EventWriter
from nbkit.store.events import End, Event, Exit, Failure, Outcome, Raised, Result, Retry, Saved, Start, Step
from nbkit.store.folder import RunFolder
from nbkit.store.mirror import Mirror
from nbkit.store.progress import Progress
from nbkit.system.processes import ProcessId

_TICK = 0.1
_AFTER_ERROR = 3.0  # seconds left for the launcher to say whether another rank was killed first
_MAX_RESTARTS = 8
# What is tried once after a hang: the variable to set, and what to tell the user.
WORKAROUNDS = {
    "HF_HUB_DISABLE_XET": "The download hung. Trying again over plain HTTP (HF_HUB_DISABLE_XET=1).",
    "NCCL_P2P_DISABLE": (
        "The first all-reduce hung. Trying again with NCCL's peer-to-peer transport off (NCCL_P2P_DISABLE=1)."
    ),
}


class Supervisor:
    def __init__(self, folder: RunFolder, ranks: int, deadline: float | None, call: int | None) -> None:
        self.folder, self.ranks, self.deadline, self.call = folder, ranks, deadline, call
        self.progress = Progress(folder)
        self.progress.update()
        self.events = EventWriter(folder, "supervisor", self.progress.attempt + 1)
        repo = folder.config().mirror_repo if call is None else None
        self.mirror = Mirror(folder, repo, self.events) if repo else None
        self.terminated = False
        self.warned: set[str] = set()

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._on_terminate)
        self.events.write(Start(process=ProcessId.of(), home=str(self.folder.path), deadline=self.deadline))
        for restarts in range(_MAX_RESTARTS + 1):
            status, failure, restart = self._attempt()
            if not restart or restarts == _MAX_RESTARTS:
                break
            self.events.attempt += 1
            self.events.write(Retry())
            self.events.note(restart, "warning")
        self.events.write(End(status, failure))
        if self.mirror and not self.terminated:
            self.mirror.finish()

    def _attempt(self) -> tuple[Outcome, Failure | None, str | None]:
        """The status, the failure if there was one, and the reason to try again if that would help."""
        attempt = self._start_attempt()
        reports: list[Event] = []
        try:
            stall = self._watch(attempt, reports)
            code = attempt.process.poll()
        finally:
            attempt.end()
        reports += self._reports()
        result = next((event.status for event in reports if isinstance(event, Result)), None)
        if code == 0 and result:
            return result, None, None
        error = diagnosis.first_fault(reports)
        if self.folder.stop_file.exists() and not isinstance(error, Raised):
            return "stopped", None, None
        if self.terminated:
            return "failed", diagnosis.TERMINATED, None
        if stall:
            return "failed", stall, self._work_around()
        failure = diagnosis.explain(error, code, self.progress, self.folder)
        if isinstance(error, Raised) and error.settings:
            error.settings.save(self.folder.settings_file)
            return "failed", failure, error.message
        return "failed", failure, None

    def _start_attempt(self) -> Attempt:
        return Attempt(self.folder, self.events.attempt, self.ranks, self.deadline, self.call)

    def _watch(self, attempt: Attempt, reports: list[Event]) -> Failure | None:
        """Return when the attempt has ended or should be ended, with the stall if that is the reason."""
        stalls = StallWatch(self.folder, self.progress, attempt.process.pid)
        give_up = stop_asked = float("inf")
        while attempt.process.poll() is None and not self.terminated and time.monotonic() < give_up:
            time.sleep(_TICK)
            now = time.monotonic()
            reports += self._reports()
            if diagnosis.first_fault(reports):
                give_up = min(give_up, now + _AFTER_ERROR)
            if self.deadline and time.time() > self.deadline and not self.folder.stop_file.exists():
                self.events.note("The time budget is spent.")
                self.folder.stop_file.touch()
            if self.folder.stop_file.exists():
                stop_asked = min(stop_asked, now)
                if now - stop_asked >= self._time_to_save():
                    break
            if stall := stalls.check():
                if self.call is None or self._connecting():
                    return stall
                self._warn("stall", f"{stall.message}\n{stall.traceback}")  # a user's function may mean to wait
        return None

    def _reports(self) -> list[Event]:
        """Take in new events, act on the routine ones, and return those about how the attempt ended."""
        events = self.progress.update()
        kinds = {type(event) for event in events}
        if Step in kinds:
            for name, text in health.warnings(self.progress).items():
                self._warn(name, text)
        if Saved in kinds and self.mirror:
            self.mirror.request()
        return [event for event in events if isinstance(event, Raised | Exit | Result)]

    def _time_to_save(self) -> float:
        """How long the ranks get to stop by themselves."""
        progress = self.progress
        if progress.phase not in ("training", "saving", "done") and progress.step <= (progress.checkpoint or 0):
            return 0  # there is no work to lose
        last = progress.steps[-2:]
        step_time = last[1]["elapsed"] - last[0]["elapsed"] if len(last) == 2 else 0
        patience = float(os.environ.get("NBKIT_STOP_SECONDS", 120))
        return patience * (5 if progress.phase == "saving" else 1) + 3 * step_time

    def _connecting(self) -> bool:
        return any(rank.phase == "connecting" for rank in self.progress.ranks.values())

    def _work_around(self) -> str | None:
        if self.progress.ranks and not self._connecting():
            return None
        variable = "NCCL_P2P_DISABLE" if self.progress.ranks else "HF_HUB_DISABLE_XET"
        if os.environ.get(variable) == "1":
            return None
        os.environ[variable] = "1"
        return WORKAROUNDS[variable]

    def _warn(self, name: str, text: str) -> None:
        if name not in self.warned:
            self.warned.add(name)
            self.events.note(text, "warning")

    def _on_terminate(self, number: int, frame: FrameType | None) -> None:
        self.terminated = True


if __name__ == "__main__":
    path, *orders = json.loads(sys.argv[1])
    Supervisor(RunFolder(path), *orders).run()
