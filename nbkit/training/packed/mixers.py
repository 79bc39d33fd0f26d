"""Convolutions and recurrent layers in a packed row, where they would carry one answer over into the next.

They are treated as attention is: whole sequences are gathered at the layer's input, it runs unchanged, and each
position's output is kept once. Its projections, like the rest of the model, still see a prefix once.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nbkit.model.structure import decoder_layers, forward_through, mixers, text_decoder
from nbkit.training.packed.attention_layouts import Sequences, in_batches

Forward = Callable[..., Tensor]


@contextmanager
def whole_sequences_in(model: Any) -> Iterator[None]:
    found, gatherer = mixers(model), _Gatherer()
    with ExitStack() as undo:
        # Not every family hands the layout on to its mixers.
        for module in (text_decoder(model), *decoder_layers(model)) if found else ():
            undo.enter_context(module.register_forward_pre_hook(gatherer.remember, with_kwargs=True))
        for mixer in found:
            undo.enter_context(forward_through(mixer, functools.partial(gatherer.run, mixer)))
        yield


class _Gatherer:
    _sequences: Sequences

    def remember(self, module: torch.nn.Module, args: Any, options: dict[str, Any]) -> None:
        if "packed_layout" in options:
            self._sequences = options["packed_layout"].sequences

    def run(self, mixer: Any, forward: Forward, hidden_states: Tensor, *args: Any, **options: Any) -> Tensor:
        row, outputs = _Row(hidden_states, self._sequences), []
        with ExitStack() as undo:
            for child in mixer.children():
                if hasattr(child, "out_features"):
                    undo.enter_context(forward_through(child, functools.partial(row.project, child)))
            for batch in row.batches():
                outputs.append(forward(batch, *args, **options).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._sequences.keep)[None]


class _Row:
    """One call of a mixer, which goes through the batches of sequences in turn."""

    def __init__(self, states: Tensor, sequences: Sequences) -> None:
        self._states, self._sequences = states, sequences
        self._batches = self._gathered(states)
        self._projected: dict[torch.nn.Module, list[Tensor]] = {}
        self._place = self._calls = 0

    def batches(self) -> Iterator[Tensor]:
        for place, batch in enumerate(self._batches):
            self._place, self._calls = place, 0
            yield batch

    def project(self, layer: Any, forward: Forward, inputs: Tensor) -> Tensor:
        batch, self._calls = self._batches[self._place], self._calls + 1
        if inputs is batch:
            if layer not in self._projected:
                self._projected[layer] = self._gathered(forward(self._states))
            return self._projected[layer][self._place]
        if self._calls == 1 or (*inputs.shape[:-1], layer.out_features) != batch.shape:
            return forward(inputs)
        # The way back into the row, where only the kept slots are read. The probe finds out if it is not.
        kept = self._sequences.kept_in_batches[self._place]
        outputs = forward(inputs.flatten(0, 1).index_select(0, kept))
        return outputs.new_zeros(batch.flatten(0, 1).shape).index_add_(0, kept, outputs).view(batch.shape)

    def _gathered(self, states: Tensor) -> list[Tensor]:
        return in_batches(states.squeeze(0).index_select(0, self._sequences.slots), self._sequences.shapes)
