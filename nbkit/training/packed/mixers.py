"""Convolutions and recurrent layers in a packed row, where they would carry one answer over into the next.

They are treated as attention is: whole sequences are gathered at the layer's input, it runs unchanged, and each
position's output is kept once. The rest of the model still sees a prefix once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbkit.model.structure import decoder_layers, forward_through, mixers, text_decoder
from nbkit.training.packed.attention_layouts import Sequences, in_batches


@contextmanager
def whole_sequences_in(model: Any) -> Iterator[None]:
    found, gatherer = mixers(model), _Gatherer()
    with ExitStack() as undo:
        # Not every family hands the layout on to its mixers. A recomputed layer is given it again.
        for module in (text_decoder(model), *decoder_layers(model)) if found else ():
            undo.enter_context(module.register_forward_pre_hook(gatherer.remember, with_kwargs=True))
        for mixer in found:
            undo.enter_context(forward_through(mixer, gatherer.run))
        yield


class _Gatherer:
    _sequences: Sequences

    def remember(self, module: torch.nn.Module, args: Any, options: dict[str, Any]) -> None:
        if "packed_layout" in options:
            self._sequences = options["packed_layout"].sequences

    def run(self, forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        sequences = self._sequences
        batches = in_batches(hidden_states.squeeze(0).index_select(0, sequences.slots), sequences.shapes)
        outputs = [forward(batch, *args, **options).flatten(0, 1) for batch in batches]
        return torch.cat(outputs).index_select(0, sequences.keep)[None]
