"""The scorer that lays its examples out in one packed row."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbkit.data.example import Tokens
from nbkit.model.loading import text_decoder
from nbkit.model.precision import autocast
from nbkit.training import collectives
from nbkit.training.packed.head import ChunkedHead
from nbkit.training.packed.offloading import Offloader
from nbkit.training.packed.packing import Pack, pack


class PackedScorer(torch.nn.Module):
    """The decoder and the head in one `forward`, so that a sharding wrapper and autocast cover both."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__()
        self.decoder = text_decoder(model)
        self.head = ChunkedHead(model)
        self.precision = precision

    def forward(
        self, examples: Sequence[Tokens], prompts: bool = False, offloader: Offloader | None = None, **probing: Any
    ) -> Tensor:
        """As any `Scorer`. With `prompts`, a last row holds their log-probabilities."""
        row = pack(examples, prompts, collectives.device())
        with offloader.saving(row.input_ids.numel()) if offloader else contextlib.nullcontext():
            return self.score_row(row, **probing)

    def score_row(self, row: Pack, **probing: Any) -> Tensor:
        with autocast(row.input_ids.device, self.precision):
            hidden = self.decoder(
                input_ids=row.input_ids,
                position_ids=row.position_ids,
                use_cache=False,
                packed_layout=row.layout,
                **probing,
            ).last_hidden_state[0]
            logps = self.head(hidden.index_select(0, row.sources), row.targets)
        # In fp64, because fp32 rounds a sum of thousands of terms by as much as an early DPO step moves it.
        sums = logps.new_zeros(math.prod(row.sums), dtype=torch.float64)
        return sums.index_add(0, row.owners, logps.index_select(0, row.picks).double()).view(row.sums)
