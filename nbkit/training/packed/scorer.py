"""From a packed row to each pair's log-probabilities."""

from typing import Any

import torch
from torch import Tensor

from nbkit.training.loading import text_decoder
from nbkit.training.packed.head import ChunkedHead
from nbkit.training.packed.packing import Pack
from nbkit.training.precision import autocast


class Scorer(torch.nn.Module):
    """The decoder and the head in one `forward`, so that a sharding wrapper and autocast cover both."""

    def __init__(self, model: Any, precision: str) -> None:
        super().__init__()
        self.decoder = text_decoder(model)
        self.head = ChunkedHead(model)
        self.precision = precision

    def forward(self, pack: Pack, **probing: Any) -> Tensor:
        """The summed log-probabilities, shaped like `pack.lengths`."""
        with autocast(pack.input_ids.device, self.precision):
            hidden = self.decoder(
                input_ids=pack.input_ids,
                position_ids=pack.position_ids,
                use_cache=False,
                packed_layout=pack.layout,
                **probing,
            ).last_hidden_state[0]
            logps = self.head(hidden.index_select(0, pack.sources), pack.targets)
        # In fp64, because fp32 rounds a sum of thousands of terms by as much as an early DPO step moves it.
        sums = logps.new_zeros(pack.lengths.numel(), dtype=torch.float64)
        return sums.index_add(0, pack.owners, logps.index_select(0, pack.picks).double()).view_as(pack.lengths)
