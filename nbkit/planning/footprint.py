"""The memory that one set of settings takes: on a device, in the host's RAM and on disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbkit.config import Config, method_of
from nbkit.formatting import GIB
from nbkit.model.locating import ModelFiles
from nbkit.planning.anatomy import Anatomy, Load, Weights
from nbkit.planning.machines import CPU_RANK_BYTES, Machine
from nbkit.planning.workload import Workload
from nbkit.settings import Settings

_VALUE_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
_GPU_RANK_BYTES = 2 * GIB  # of host memory: Python, the libraries, and CUDA's own
_LOGITS = Load._fields.index("logit_rows")
# The state for each trained value, by a word in the optimiser's name. Adam keeps two fp32 moments.
_STATE_BYTES = {"8bit": 2.04, "4bit": 1.07, "sgd": 0, "adafactor": 0.1, "lion": 4, "rmsprop": 4, "adagrad": 4}
# TRL's ORPO and CPO trainers hold every logit several times over. Its other trainers work on a tile of them at a time.
_TRL_LOGIT_BYTES = {"ORPO": 14, "CPO": 12}
_TRL_TILE_TOKENS, _TRL_TILE_WORDS = 4096, 32768
_TRL_TILE_COPIES_BYTES = 29  # on a CPU, without Triton, the softmax makes seven fp32 copies of a tile and a mask


@dataclass(frozen=True)
class Footprint:
    parts: dict[str, int]  # of one device's peak
    host: int

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Case:
    """Everything that a plan follows from."""

    config: Config
    model: Anatomy
    data: Workload
    machine: Machine
    files: ModelFiles
    download: int  # bytes
    inherited: Mapping[str, Any] = field(default_factory=dict)  # settings that an earlier attempt has settled

    def fits(self, settings: Settings) -> bool:
        needed, machine = self.footprint(settings), self.machine
        return needed.peak <= machine.capacity and (machine.ram is None or needed.host <= machine.ram)

    def footprint(self, settings: Settings) -> Footprint:
        config, ranks = self.config, settings.num_processes
        if settings.engine == "trl":
            loads = [self.data.padded(config, ranks, settings.token_budget)]
        elif settings.rows == "plain":
            loads = [self.data.plain(config, self.model, ranks, settings.token_budget)]
        else:
            loads = self.data.packed(config, self.model, ranks, settings.token_budget)
        passes = [self._pass(settings, load) for load in loads]
        working = max((parts for parts, _ in passes), key=lambda parts: sum(parts.values()))
        resident = self._resident(settings)
        moments = [resident | working, self._probing(settings, resident), self._loading(settings, resident)]
        sizes = max(moments, key=lambda parts: sum(parts.values()))
        parts = {name: round(size) for name, size in sizes.items() if size >= 1}
        offloaded = max(size for _, size in passes)
        return Footprint(parts, round(self._host(settings, sum(parts.values()), offloaded)))

    def arithmetic(self, settings: Settings) -> str:
        """A model that may overflow is planned as if it did, so that it still fits when the probe finds out."""
        wide = settings.wide or (self.model.may_overflow and settings.precision == "fp16")
        return "wide" if wide else settings.precision

    def disk_bytes(self) -> int:
        """A checkpoint is written while the one before it is still there."""
        return round(2 * self.model.trainable * (4 + self._state_bytes))

    def disk_shortages(self) -> list[tuple[str, int, int]]:
        """What lacks disk, with the bytes that it needs and those that are free."""
        machine, own = self.machine, self.disk_bytes()
        if machine.cache_shares_disk and self.download:
            needs = [("The download and two checkpoints need", own + self.download, machine.disk)]
        else:
            needs = [
                ("Two checkpoints need", own, machine.disk),
                ("The download needs", self.download, machine.cache_disk),
            ]
        return [(what, size, free) for what, size, free in needs if free is not None and size > free]

    @property
    def _state_bytes(self) -> float:
        name = str(self.config.trainer_args.get("optim", "adamw"))
        return next((size for word, size in _STATE_BYTES.items() if word in name), 8)

    def _resident(self, settings: Settings) -> dict[str, float]:
        """What lasts from step to step."""
        model, config = self.model, self.config
        shards = 1 if settings.strategy == "ddp" else settings.num_processes
        weights, trained = self._frozen_bytes(model.whole, settings), 4 * model.trainable
        buckets = settings.engine == "trl" and settings.num_processes > 1  # torch's DDP copies gradients into them
        reference = 0.0
        if method_of(config).has_reference and self.files.adapter:
            reference = trained
        elif method_of(config).has_reference and not config.lora_r and settings.engine == "trl":
            reference = weights
        sizes = {
            "weights": weights,
            "adapters": 4 * model.whole.adapter,
            "gradients": trained * (1 + buckets),
            "optimizer": self._state_bytes * model.trainable,
            "reference": reference,
        }
        sizes = {name: size / shards for name, size in sizes.items()}
        sizes["weights"] += self._scale_bytes(model.whole, settings)  # each rank keeps them whole
        return sizes

    def _probing(self, settings: Settings, resident: dict[str, float]) -> dict[str, float]:
        """Before training, the check of a sharded model's packing gathers the head and the embedding together."""
        if settings.strategy == "ddp" or self.model.tied:
            return {}
        copies = 4 if self.machine.is_cpu else 3  # gloo gathers through one more buffer than NCCL does
        gathered = copies * self.model.head * _VALUE_BYTES[settings.precision]
        return {"weights": resident["weights"], "adapters": resident["adapters"], "buffers": gathered}

    def _loading(self, settings: Settings, resident: dict[str, float]) -> dict[str, float]:
        """transformers joins a layer's experts on the device, in 16 bits, before they are packed."""
        if settings.strategy != "ddp" or not settings.small_experts:
            return {}
        return {"weights": resident["weights"], "buffers": 2 * self.model.largest_stack * self._weight_bytes(settings)}

    def _frozen_bytes(self, weights: Weights, settings: Settings) -> float:
        value = self._weight_bytes(settings)
        linear = weights.linear * {"none": value, "8bit": 1, "4bit": 0.5}[settings.quantization]
        return weights.plain * value + linear + weights.experts * (0.5 if settings.small_experts else value)

    def _scale_bytes(self, weights: Weights, settings: Settings) -> float:
        """4-bit weights have a scale for each 64 values, which may itself be 8 bits with a scale for each 256."""
        each = 1 + 4 / 256 if self.model.double_quantised else 4
        return (
            (weights.linear + weights.experts * settings.small_experts) / 64 * each
            if settings.quantization == "4bit"
            else 0
        )

    def _weight_bytes(self, settings: Settings) -> int:
        return _VALUE_BYTES[settings.precision] if self.config.lora_r else 4

    def _pass(self, settings: Settings, load: Load) -> tuple[dict[str, float], float]:
        """What a micro-batch adds to a device at its fullest moment, and the bytes that it offloads."""
        model, sizes = self.model, np.array(load)
        modes = {index < settings.recompute for index in range(model.layers)}
        on_gpu = not self.machine.is_cpu
        kind = "plain" if (settings.engine, settings.rows) == ("packed", "plain") else settings.engine
        traces = {mode: model.trace(kind, self.arithmetic(settings), mode, on_gpu) for mode in modes}
        # FSDP gathers trained weights in the compute dtype, so autocast has no copy of them to keep.
        kept_sizes = np.array(load._replace(once=0)) if settings.strategy == "fsdp" else sizes
        kept = {mode: (trace.kept @ kept_sizes).tolist() for mode, trace in traces.items()}
        working = {mode: [(rows @ sizes).max() for rows in trace.working] for mode, trace in traces.items()}

        held = offloaded = in_layers = 0.0
        for index, stand_in in enumerate(model.stand_ins):
            recomputed = index < settings.recompute
            in_layers = max(in_layers, held + working[recomputed][stand_in])
            if settings.offload and on_gpu:
                # Pinned memory is handed out in powers of two.
                offloaded += 2 ** (round(kept[recomputed][stand_in]) - 1).bit_length()
            else:
                held += kept[recomputed][stand_in]

        last = traces[model.layers <= settings.recompute]
        fullest = last.head[(last.head @ sizes).argmax()] * sizes
        head = fullest[0] + fullest[_LOGITS]
        trl_head = self._trl_head(settings, load) if settings.engine == "trl" else 0
        layer_buffers, head_buffers = self._buffers(settings)
        moments = [
            {"activations": in_layers, "buffers": layer_buffers},
            {"activations": held + fullest.sum() - head, "head": head + trl_head, "buffers": head_buffers},
            {"activations": (last.embedding @ sizes).max(), "buffers": head_buffers},
        ]
        return max(moments, key=lambda parts: sum(parts.values())), offloaded

    def _trl_head(self, settings: Settings, load: Load) -> float:
        model, trainer = self.model, method_of(self.config).trainer
        gradient = 0 if self.config.lora_r else 4 * model.head
        if trainer and trainer in _TRL_LOGIT_BYTES:
            return gradient + load.tokens * model.vocabulary * _TRL_LOGIT_BYTES[trainer]
        copies = min(model.vocabulary, _TRL_TILE_WORDS) * _TRL_TILE_COPIES_BYTES * self.machine.is_cpu
        tile = _TRL_TILE_WORDS * _VALUE_BYTES[settings.precision]
        return gradient + min(load.tokens, _TRL_TILE_TOKENS) * (tile + copies)

    def _buffers(self, settings: Settings) -> tuple[float, float]:
        """Weights that exist for a moment in another form, while a layer runs and while the head or embedding does."""
        model, value = self.model, self._weight_bytes(settings)
        layer = {"none": 0, "4bit": 1, "8bit": 2}[settings.quantization] * model.largest_linear * value
        if settings.strategy == "ddp" or settings.num_processes == 1:
            return layer, 0
        # A unit is gathered into one buffer and copied out of it, while the next unit is on its way.
        unit = self._frozen_bytes(model.layer, settings) + 4 * model.layer.adapter
        head = model.head * value
        return layer + 3 * unit + head * model.tied, 2 * head  # a tied head belongs to no unit, and stays gathered

    def _host(self, settings: Settings, peak: float, offloaded: float) -> float:
        machine = self.machine
        if machine.is_cpu:
            return machine.local_ranks * (CPU_RANK_BYTES + peak)
        # Loading reads a tensor at a time, resuming a rank's share of a checkpoint, and saving gathers the result.
        shards = 1 if settings.strategy == "ddp" else settings.num_processes
        each = max(offloaded, 4 * self.model.head, self.disk_bytes() / 2 / shards)
        return machine.local_ranks * (_GPU_RANK_BYTES + each) + 4 * self.model.trainable * (shards > 1)
