"""The scorer that runs a micro-batch through the decoder in one pass, and then through the chunked head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbkit.data.example import Tokens
from nbkit.model.precision import autocast
from nbkit.model.structure import text_decoder
from nbkit.training import collectives
from nbkit.training.packed.balancing import imbalance
from nbkit.training.packed.head import ChunkedHead, Note
from nbkit.training.packed.packing import Pack, pack


@dataclass(frozen=True)
class Wanted:
    """What a loss needs beyond the answers' scores."""

    prompts: bool = False
    note: Note | None = None
    balance: bool = False


class Scored(NamedTuple):
    """Sums over tokens, in fp64. The last axis is the examples."""

    answers: Tensor  # of log-probabilities, a row for each answer
    prompt: Tensor  # the same for what is scored of the prompt
    notes: Tensor  # of `Wanted.note`, a row for each answer and a last one for the prompt
    imbalance: Tensor  # of the experts


_ANSWERS_ALONE = Wanted()


class PackedScorer(torch.nn.Module):
    """The decoder and the head in one `forward`, so that a sharding wrapper and autocast cover both."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__()
        self.decoder = text_decoder(model)
        self.head = ChunkedHead(model)
        self.precision = precision
        self._config = model.config.get_text_config()

    def forward(
        self,
        examples: Sequence[Tokens],
        wanted: Wanted = _ANSWERS_ALONE,
        shared: bool = True,
        **probing: Any,
    ) -> Scored:
        """A `shared` row needs `packed_attention_in`, and plain ones the model's own attention."""
        row = pack(examples, collectives.device(), shared, wanted.prompts, ends=wanted.balance)
        return self.score_row(row, wanted, **probing)

    def score_row(self, row: Pack, wanted: Wanted = _ANSWERS_ALONE, **probing: Any) -> Scored:
        routing = {"output_router_logits": True} if wanted.balance else {}
        with autocast(row.targets.device, self.precision):
            output = self.decoder(**row.inputs, use_cache=False, **routing, **probing)
            hidden = output.last_hidden_state.flatten(0, 1)
            logps, notes = self.head(hidden.index_select(0, row.sources), row.targets, note=wanted.note)
        sums, router_logits = _added_up(logps, row), wanted.balance and output.get("router_logits")
        uneven = imbalance(router_logits, self._config.num_experts_per_tok, row) if router_logits else None
        # Copies, since FSDP2 warns about a view.
        return Scored(
            sums[:-1].clone(),
            sums[-1].clone(),
            _added_up(notes, row),
            sums.new_zeros(row.sums[1]) if uneven is None else uneven,
        )


def _added_up(values: Tensor, row: Pack) -> Tensor:
    """In fp64, because fp32 rounds a sum of thousands of terms by as much as an early DPO step moves it."""
    sums = values.new_zeros(math.prod(row.sums), dtype=torch.float64)
    return sums.index_add(0, row.owners, values.index_select(0, row.picks).double()).view(row.sums)
