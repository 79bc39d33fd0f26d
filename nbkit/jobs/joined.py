"""`nbkit train` as one of the processes that another launcher started, on one machine or several.

Each of them runs its rank in a child, and rank 0's is also the run's supervisor. So a joined run has the same logs,
diagnosis and restarts as any other. The others take their orders from it through the launcher's key-value store.
"""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch.distributed as dist

from nbkit.config import Config
from nbkit.errors import ConfigError, RunError
from nbkit.jobs import starting
from nbkit.jobs.attempt import Attempt, Orders
from nbkit.jobs.job import Job
from nbkit.jobs.outside_launchers import Placement
from nbkit.jobs.spawning import worker_environment
from nbkit.jobs.supervisor import WORKAROUNDS, Supervisor
from nbkit.store.event_log import EventWriter
from nbkit.store.events import Event, Exit
from nbkit.store.folder import RunFolder
from nbkit.system.gpus import read_gpus

_TICK = 0.1
_FOLDER_SECONDS = 90.0  # NFS may deny for a minute that a new folder exists
_ANSWER_SECONDS = 10.0  # enough to end a rank by force, and short of the 30 that launchers allow after SIGTERM
_LAUNCHER_STRATEGIES = {"ACCELERATE_USE_FSDP": "fsdp", "ACCELERATE_USE_DEEPSPEED": "zero3"}

Opener = Callable[[], contextlib.AbstractContextManager[RunFolder]]


def join(place: Placement, open_folder: Opener, open_view: Callable[[Job], Any]) -> None:
    """Take part in a run until it ends, and raise if it failed. Only rank 0 calls the two functions."""
    environment = _rank_environment(place)
    try:
        channel = _Channel(place)
        if place.rank:
            _follow(channel, environment)
        else:
            _lead(channel, environment, open_folder, open_view)
    except dist.DistError as error:
        raise RunError(
            f"Rank {place.rank} has no contact with the other ranks through {place.address}:{place.port} ({error}). "
            "Check that all of them are running and can reach that address; the same command then resumes the run."
        ) from None


def _rank_environment(place: Placement) -> dict[str, str]:
    gpus = read_gpus()
    if len(gpus) == 1 and "SLURM_GPUS_PER_TASK" in os.environ:  # each task sees only its own
        place = replace(place, local_rank=0)
    if gpus and place.local_rank >= len(gpus):
        raise ConfigError(
            f"Rank {place.rank} is process {place.local_rank + 1} on a machine where it sees {len(gpus)} GPUs. "
            "Start one process for each GPU."
        )
    return worker_environment(gpus, place.local_ranks) | place.environment()


class _Channel:
    """Numbered messages from rank 0, which waits until the others have read each."""

    def __init__(self, place: Placement) -> None:
        self.place = place
        os.environ.update(place.environment())
        self._store = next(dist.rendezvous("env://"))[0]
        start = self._store.add(f"nbkit/starts/{place.rank}", 1)  # torchrun keeps its store over its own restarts
        self.prefix = f"nbkit/{start}"
        self._next = 0

    @property
    def _key(self) -> str:
        return f"{self.prefix}/{self._next}"

    def send(self, **message: Any) -> None:
        self._store.set(self._key, json.dumps(message))
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self._store.add(f"{self._key}/read", 0) < self.place.ranks - 1 and time.monotonic() < deadline:
            time.sleep(_TICK)
        self._next += 1

    def has_message(self) -> bool:
        return bool(self._store.check([self._key]))

    def receive(self) -> dict[str, Any]:
        while not self.has_message():
            time.sleep(_TICK)
        message: dict[str, Any] = json.loads(self._store.get(self._key))
        self._store.add(f"{self._key}/read", 1)
        self._next += 1
        return message


class _Rank(Attempt):
    """This process's rank, for one attempt."""

    def __init__(self, channel: _Channel, environment: dict[str, str], orders: Orders) -> None:
        self._pumps = []
        self._channel, self._orders, self._reported = channel, replace(orders, supervisor=os.getpid()), False
        command = [*self._orders.command("nbkit.jobs.joined_rank"), f"{channel.prefix}/port/{orders.attempt}"]
        log = self._pipe_to(RunFolder(orders.folder).log_file(channel.place.rank))
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        os.close(log)

    def report_death(self) -> None:
        """A rank that is killed cannot say so itself."""
        if (code := self.process.poll()) and not self._reported:
            self._reported, rank = True, self._channel.place.rank
            events = EventWriter(RunFolder(self._orders.folder), f"launcher-{rank}", self._orders.attempt, rank)
            events.write(Exit(code))


class _AllRanks(_Rank):
    """Rank 0, with which the others start and end."""

    def __init__(self, channel: _Channel, environment: dict[str, str], orders: Orders) -> None:
        tried = {name: os.environ[name] for name in WORKAROUNDS if name in os.environ}
        channel.send(orders=asdict(orders), environment=tried)
        super().__init__(channel, environment | tried, orders)

    def end(self) -> None:
        self.report_death()
        super().end()
        with contextlib.suppress(dist.DistError):  # the run's end must be recorded even if the launcher has gone
            self._channel.send()


class _OwnJob(Job):
    def _alive(self) -> bool:
        return (
            self.progress.outcome is None and self.folder.exists()
        )  # its supervisor is this process, which outlives it


class _Leader(Supervisor):
    def __init__(self, folder: RunFolder, channel: _Channel, environment: dict[str, str], view: Any) -> None:
        super().__init__(folder, channel.place.ranks, starting.deadline(folder.config()), None)
        self._channel, self._environment, self._view = channel, environment, view

    def _start_attempt(self) -> Attempt:
        orders = Orders(os.getpid(), str(self.folder.path), self.events.attempt, self.ranks, self.deadline, [], None)
        return _AllRanks(self._channel, self._environment, orders)

    def _ended_ranks(self) -> list[int]:
        return []  # they may be on other machines, and each has a parent there that reports its death

    def _reports(self) -> list[Event]:
        self._view.refresh()
        # On a network file system, the last words of an earlier attempt can arrive late.
        return [event for event in super()._reports() if event.attempt == self.events.attempt]


def _lead(
    channel: _Channel,
    environment: dict[str, str],
    open_folder: Opener,
    open_view: Callable[[Job], Any],
) -> None:
    failed = True
    try:
        with open_folder() as folder:
            status = Job(folder).poll()
        if status == "finished":
            print(f"This run is already finished in {folder.path}. For a new one, choose another `output_dir`.")
        elif status == "running" or not _supervise(folder, channel, environment, open_view):
            raise RunError(f"The run in {folder.path} is still going. Stop it, or choose another `output_dir`.")
        failed = False
    finally:
        with contextlib.suppress(dist.DistError):
            channel.send(failed=failed)


def _supervise(
    folder: RunFolder, channel: _Channel, environment: dict[str, str], open_view: Callable[[Job], Any]
) -> bool:
    _check_launch(folder.config(), channel.place)
    folder.stop_file.unlink(missing_ok=True)
    folder.make_subfolders()
    view = open_view(job := _OwnJob(folder))
    if not _Leader(folder, channel, environment, view).run():
        return False
    view.close()
    if error := job.error():
        raise error
    return True


def _check_launch(config: Config, place: Placement) -> None:
    if config.num_processes not in ("auto", place.ranks):
        raise ConfigError(
            f'`num_processes` is {config.num_processes}, but the launcher started {place.ranks}. Leave it at "auto".'
        )
    for variable, strategy in _LAUNCHER_STRATEGIES.items():
        if os.environ.get(variable, "").lower() == "true" and config.strategy != strategy:
            raise ConfigError(
                f"accelerate's settings ask for {strategy}, but `strategy` is {config.strategy}, and nbkit shards by "
                f"its own. Add `--strategy {strategy}`, or launch with plain `--multi_gpu`."
            )


def _follow(channel: _Channel, environment: dict[str, str]) -> None:
    while "failed" not in (message := channel.receive()):
        if "orders" not in message:
            continue
        orders = Orders(**message["orders"])
        _await_folder(RunFolder(orders.folder), channel.place)
        rank = _Rank(channel, environment | message["environment"], orders)
        try:
            while not channel.has_message():
                rank.report_death()
                time.sleep(_TICK)
        finally:
            rank.end()
    if message["failed"]:
        raise RunError("The run failed. Rank 0's output says why.")


def _await_folder(folder: RunFolder, place: Placement) -> None:
    deadline = time.monotonic() + _FOLDER_SECONDS
    while not folder.exists():
        if time.monotonic() > deadline:
            raise RunError(
                f"Rank {place.rank} cannot see {folder.path}. Put `output_dir` on a file system that all machines "
                "mount at the same path."
            )
        time.sleep(_TICK)
