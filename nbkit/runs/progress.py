"""What a run's events add up to. The panel, the text output, `Run` and the supervisor all read this."""

from collections import deque
from dataclasses import dataclass, field, fields
from typing import Any

from nbkit.runs.events import Event, EventReader
from nbkit.runs.folder import RunFolder
from nbkit.runs.processes import ProcessId

Row = dict[str, float]

_MEMORY_HISTORY = 600
_PACE_WINDOW = 20


@dataclass(frozen=True)
class Memory:
    """A rank's own reading, in bytes. None means that it is not known, or does not exist on this device."""

    time: float
    rss: int | None = None  # the process's resident host memory
    weights: int | None = None
    optimizer: int | None = None  # gradients and optimiser state
    activations: int | None = None  # the other tensors on the GPU
    cached: int | None = None  # held by torch's allocator, but free
    peak: int | None = None  # the most ever allocated on the GPU; on a CPU, the highest resident size


@dataclass
class Rank:
    process: ProcessId
    device: str  # "cpu" or the card's name
    uuid: str | None  # the card's, as NVML spells it
    phase: str = "starting"
    idle: float = 0  # seconds since it last did anything
    waiting: bool = False  # for the other ranks
    memory: deque[Memory] = field(default_factory=lambda: deque(maxlen=_MEMORY_HISTORY))


@dataclass(frozen=True)
class Note:
    level: str  # "info" or "warning"
    text: str


@dataclass(frozen=True)
class Failure:
    message: str  # the cause and the fix
    error: str = "RunError"  # the class to raise
    rank: int | None = None
    traceback: str = ""


class Progress:
    """Call `update` to take in new events; its cost follows what was added, not the length of the run."""

    def __init__(self, folder: RunFolder) -> None:
        self._reader = EventReader(folder)
        self.attempt = 0
        self.started: float | None = None  # when the latest supervisor began
        self.supervisor: ProcessId | None = None
        self.home: str | None = None  # where the folder was then
        self.deadline: float | None = None
        self.outcome: str | None = None  # "finished", "stopped" or "failed", once the supervisor has said so
        self.failure: Failure | None = None
        self.phase = "starting"  # rank 0's, or the preparation's before there are ranks
        self.ranks: dict[int, Rank] = {}
        self.total_steps: int | None = None
        self.steps: list[Row] = []
        self.rewinds = 0  # how often `steps` was cut back to a checkpoint, for readers that cache
        self.evaluations: list[Row] = []
        self.checkpoint: int | None = None  # the step of the last one saved
        self.notes: list[Note] = []

    def update(self) -> list[Event]:
        events = self._reader.read()
        for event in events:
            handler = getattr(self, f"_on_{event['kind']}", None)
            if handler:
                handler(event)
        return events

    @property
    def step(self) -> int:
        return int(self.steps[-1]["step"]) if self.steps else 0

    @property
    def seconds_left(self) -> float | None:
        pace = self._per_second("step")
        return (self.total_steps - self.step) / pace if pace and self.total_steps else None

    @property
    def tokens_per_second(self) -> float | None:
        return self._per_second("num_tokens")

    def _per_second(self, name: str) -> float | None:
        recent = self.steps[-_PACE_WINDOW:]
        if len(recent) < 2 or name not in recent[0] or name not in recent[-1]:
            return None
        seconds = recent[-1]["elapsed"] - recent[0]["elapsed"]
        return (recent[-1][name] - recent[0][name]) / seconds if seconds > 0 else None

    def _on_start(self, event: Event) -> None:
        self.started, self.home, self.deadline = event["time"], event["home"], event["deadline"]
        self.supervisor = ProcessId(**event["process"])
        self.outcome = self.failure = None
        self._on_attempt(event)

    def _on_attempt(self, event: Event) -> None:
        self.attempt, self.phase, self.ranks = event["attempt"], "starting", {}

    def _on_end(self, event: Event) -> None:
        self.outcome = event["status"]
        self.failure = Failure(**event["failure"]) if event.get("failure") else None

    def _on_rank(self, event: Event) -> None:
        self.ranks[event["rank"]] = Rank(ProcessId(**event["process"]), event["device"], event["uuid"])

    def _on_phase(self, event: Event) -> None:
        if event["rank"] in self.ranks:
            self.ranks[event["rank"]].phase, self.ranks[event["rank"]].idle = event["phase"], 0
        if not event["rank"]:
            self.phase = event["phase"]

    def _on_memory(self, event: Event) -> None:
        if event["rank"] in self.ranks:
            reading: dict[str, Any] = {part.name: event.get(part.name) for part in fields(Memory)}
            rank = self.ranks[event["rank"]]
            rank.memory.append(Memory(**reading))
            rank.idle, rank.waiting = event.get("idle", 0), event.get("waiting", False)

    def _on_begin(self, event: Event) -> None:
        """Training starts after `step`. Later rows came from weights that no checkpoint kept."""
        self.total_steps = event["total_steps"]
        if self.step > event["step"]:
            self.steps = [row for row in self.steps if row["step"] <= event["step"]]
            self.rewinds += 1
        self.evaluations = [row for row in self.evaluations if row["step"] <= event["step"]]

    def _on_step(self, event: Event) -> None:
        self.steps.append(event["metrics"])

    def _on_evaluation(self, event: Event) -> None:
        row = event["metrics"]
        self.evaluations = [*(old for old in self.evaluations if old["step"] != row["step"]), row]

    def _on_checkpoint(self, event: Event) -> None:
        self.checkpoint = event["step"]

    def _on_note(self, event: Event) -> None:
        self.notes.append(Note(event["level"], event["text"]))
