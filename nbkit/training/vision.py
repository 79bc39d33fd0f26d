"""A frozen vision tower's view of each image, worked out once.

No family is named. The model runs its own `forward` on an image alone, and what it is about to give its text decoder is
taken: the image's embeddings, their positions, and whether they attend to each other both ways.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from nbkit.data.example import Picture
from nbkit.data.images.processing import ImageProcessing
from nbkit.errors import NotPackable, RunError
from nbkit.formatting import GIB, MIB
from nbkit.model.precision import DTYPES, autocast
from nbkit.model.structure import text_decoder
from nbkit.model.ungrouped_attention import attention_of
from nbkit.settings import Settings
from nbkit.system.files import cache_dir

_USUAL = ("inputs_embeds", "position_ids", "attention_mask")
_HELD_BYTES, _SPARED_DISK = 256 * MIB, 4 * GIB


class Seen(NamedTuple):
    features: Tensor  # a row for each placeholder
    shifts: Tensor  # a row for each axis of the positions: how far each placeholder, then all after it, moves
    two_way: Tensor  # a bool


class _Reached(Exception):
    """Carries the decoder's arguments out of the model's `forward`."""


class Vision:
    def __init__(
        self,
        model: Any,
        processing: ImageProcessing,
        settings: Settings,
        weights: str,
        device: torch.device,
        home: Path | None,
    ) -> None:
        """`weights` is the starting model's identity. `home` has a run's own copies of its images."""
        plain = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.whole, self._decoder = plain.base_model, text_decoder(model)  # the first is all but the head
        self.token_id, self._processing, self._home = processing.token_id, processing, home
        self._precision, self._device, self._attention = settings.precision, device, attention_of(self._decoder)
        self._folder = cache_dir(f"image-features/{weights}-{settings.arithmetic}-{device.type}")
        self._held: dict[str, Seen] = {}

    def inputs(self, ids: Tensor, pictures: Sequence[Picture]) -> dict[str, Any]:
        """What the model's own `forward` needs beside `ids`, whose rows hold these pictures in turn."""
        if not pictures:
            return {}
        found = self._processed(pictures)
        own = found.pop("input_ids")
        kinds = {name: value for name, value in found.items() if value.shape == own.shape and name.endswith("type_ids")}
        return found | {name: torch.isin(ids, own[value != 0]).long() for name, value in kinds.items()}

    def seen(self, picture: Picture) -> Seen:
        """In host memory. The latest stay there, and all are kept on disk while that has room."""
        found = self._held.pop(picture.key, None) or self._stored(picture)
        self._held[picture.key] = found
        while sum(one.features.nbytes for one in self._held.values()) > _HELD_BYTES:
            del self._held[next(iter(self._held))]
        return found

    def _stored(self, picture: Picture) -> Seen:
        file = self._folder / picture.key
        with contextlib.suppress(OSError, SafetensorError):
            return Seen(**load_file(file))
        found = self._look(picture)
        with contextlib.suppress(OSError, SafetensorError):
            if shutil.disk_usage(self._folder).free > _SPARED_DISK:
                save_file(found._asdict(), draft := file.with_suffix(f".{os.getpid()}"))
                draft.replace(file)
        return found

    def _look(self, picture: Picture) -> Seen:
        inputs = self._processed([picture])
        slots = (inputs["input_ids"][0] == self.token_id).nonzero()[:, 0]
        given = self._decoders_arguments(inputs)
        if "inputs_embeds" not in given or any(map(_holds_tensors, (given[name] for name in given.keys() - {*_USUAL}))):
            raise NotPackable("its decoder takes more of an image than its embeddings")
        order = torch.arange(inputs["input_ids"].shape[1], device=self._device)
        shifts = given.get("position_ids", order).reshape(-1, len(order)) - order
        masks = given.get("attention_mask")
        masks = [mask for mask in (masks.values() if isinstance(masks, dict) else [masks]) if mask is not None]
        ahead = [mask[0, 0, slots[0], slots[0] + 1] for mask in masks if mask.ndim == 4]
        return Seen(
            given["inputs_embeds"][0, slots].to("cpu", DTYPES[self._precision]),
            torch.cat([shifts[:, slots], shifts[:, -1:]], dim=1).cpu(),
            torch.tensor(any(bool(one if one.dtype == torch.bool else one == 0) for one in ahead)),
        )

    def _decoders_arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        def take(_: object, __: object, arguments: dict[str, Any]) -> None:
            raise _Reached({name: value for name, value in arguments.items() if value is not None})

        with self._apart(), self._decoder.register_forward_pre_hook(take, with_kwargs=True, prepend=True):
            try:
                with torch.no_grad(), autocast(self._device, self._precision):
                    self.whole(**inputs, use_cache=False)
            except _Reached as reached:
                return dict(reached.args[0])
        raise NotPackable("its images do not go through its text decoder")

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """With the decoder's own attention, for its masks, and without its embedding, which other ranks may hold."""
        decoder: Any = self._decoder
        embedding, attention = decoder.get_input_embeddings(), attention_of(decoder)
        decoder.set_input_embeddings(_Zeros(decoder.config.hidden_size))
        decoder.set_attn_implementation(self._attention)
        try:
            yield
        finally:
            decoder.set_input_embeddings(embedding)
            decoder.set_attn_implementation(attention)

    def _processed(self, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        copies = [self._home / one.key if self._home else None for one in pictures]
        files = [copy if copy and copy.exists() else Path(one.path) for copy, one in zip(copies, pictures, strict=True)]
        found = dict(self._processing.process(files))
        if int((found["input_ids"] == self.token_id).sum()) != sum(one.tokens for one in pictures):
            raise RunError(
                f"{files[0]} now makes other tokens than when the data was read. Train into a new `output_dir`."
            )
        found.pop("attention_mask", None)
        dtype = DTYPES[self._precision]
        return {
            name: value.to(self._device, dtype if value.is_floating_point() else None) for name, value in found.items()
        }


class _Zeros(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self.width, device=ids.device)


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(_holds_tensors, value)))
