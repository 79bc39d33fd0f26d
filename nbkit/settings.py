"""A run's settings with every "auto" resolved, and the way down from them when memory runs out."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal

from nbkit.config import Config, settings_with
from nbkit.system.files import read_record, write_json


@dataclass(frozen=True)
class Settings:
    engine: Literal["packed", "trl"]
    strategy: Literal["ddp", "fsdp", "zero3"]
    quantization: Literal["none", "4bit", "8bit"]
    precision: Literal["fp16", "bf16", "fp32"]
    num_processes: int
    token_budget: int  # the most tokens in a micro-batch, unless one pair alone has more
    layers: int  # the model's
    recompute: int  # how many of them keep only their input and recompute the rest in the backward pass
    offload: bool  # whether what is kept waits in host memory
    probe: bool  # whether the costliest micro-batch is tried before training
    # Later fields need a default, for the runs that were stored without them.
    rows: Literal["shared", "plain"] = "shared"  # on the packed engine; plain ones are whole sequences, padded
    wide: bool = False  # in fp16, whether all but the matrix products is in fp32
    balance: bool = False  # whether the packed engine adds the balancing loss of a model with experts
    small_experts: bool = False  # whether 4 bits reach stacked experts too
    on_experts: bool = True  # whether a new adapter's targets reach stacked experts of the same name, as PEFT has it
    vocabulary: int = 0  # the rows that the embeddings grow to, if they do
    rate: float = 0.0  # what `learning_rate="auto"` was scaled to, if it was

    @property
    def arithmetic(self) -> str:
        """A name for all that decides which scores the stored weights give."""
        extras = {"wide": self.wide, "experts": self.small_experts, f"of{self.vocabulary}": self.vocabulary}
        return "-".join([self.quantization, self.precision, *(word for word, holds in extras.items() if holds)])

    def leaner(self, tokens: int, longest: int) -> "Settings | None":
        """The next cheapest way to the same result, after a micro-batch of `tokens` did not fit.

        `longest` is the size of its longest pair, which no budget can split.
        """
        if tokens > longest:
            return replace(self, token_budget=max(min(tokens, self.token_budget) // 2, 1))
        if self.recompute < self.layers:
            return replace(self, recompute=self.layers)
        if not self.offload and self.engine == "packed":
            return replace(self, offload=True)
        return None

    def change_from(self, old: "Settings") -> str:
        """What `leaner` changed, in words."""
        if self.token_budget != old.token_budget:
            return f"micro-batches of at most {self.token_budget:,} tokens"
        return "every layer recomputed" if self.recompute != old.recompute else "activations kept in host memory"

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Settings":
        return read_record(path, cls)


PLANNED = [field.name for field in fields(Settings) if field.name in Config.model_fields]  # Config's, settled here
KEPT = [name for name in PLANNED if name not in settings_with("free")]  # they shape a run's checkpoints or its result
# No config asks for these, and a new plan leaves them alone.
INHERITED = ["rows", "wide", "balance", "small_experts", "on_experts"]
