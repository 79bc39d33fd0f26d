"""Resolving every "auto" to the fastest setting that fits."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbkit.config import method_of
from nbkit.errors import ConfigError, NotPackable, field_error
from nbkit.planning.footprint import Case
from nbkit.planning.limits import check_shardable, check_trl, why_not_packed
from nbkit.settings import Settings

CPU_BUDGET = 2048  # larger micro-batches are no faster on a CPU
GPU_BUDGET = 8192  # nor on a GPU beyond about this
_BUSY_BUDGET = 1024  # below this a GPU waits for kernel launches, which costs more than recomputing does
_BUDGET_STEP = 64


def choose(case: Case) -> Settings:
    """The fastest settings that fit, or the leanest if none do."""
    ladders = [_ladder(case, base) for base in _placements(case)]
    for ladder in ladders:
        hopeless = case.footprint(ladder[-1]).peak > case.machine.capacity
        if not hopeless and (found := next(filter(case.fits, ladder), None)):
            return _with_largest_budget(case, found)
    return min((ladder[-1] for ladder in ladders), key=lambda settings: case.footprint(settings).peak)


def why_plain(case: Case) -> str | None:
    """Why the model cannot take a shared row. Once the weights are loaded, a probe may find more."""
    if case.inherited.get("rows") == "plain":
        return "the probe found that this model cannot share a row"
    try:
        case.model.trace("packed", _precision(case), case.config.recompute not in ("auto", 0), not case.machine.is_cpu)
    except NotPackable as unpackable:
        return str(unpackable)
    return None


def largest(low: int, high: int, works: Callable[[int], bool]) -> int | None:
    """The largest number from `low` to `high` that works, given that every smaller one then does."""
    if low > high or not works(low):
        return None
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if works(middle) else (low, middle - 1)
    return low


def _placements(case: Case) -> Iterator[Settings]:
    """The ways to hold the weights, fastest first. Gathering shards at every layer costs more than 4 bits do."""
    config, machine, engine = case.config, case.machine, _engine(case)
    rows: Any = "plain" if engine == "packed" and why_plain(case) else "shared"
    strategies: list[Any] = ["ddp"] if machine.is_cpu else ["ddp", "fsdp"]
    ways = itertools.product(strategies if config.strategy == "auto" else [config.strategy], _quantizations(case))
    for place, (strategy, quantization) in enumerate(ways):
        settings = Settings(
            engine, strategy, quantization, _precision(case), machine.ranks,
            token_budget=1, layers=case.model.layers, recompute=0, offload=False, probe=True,
            rows=rows, balance=True, vocabulary=case.model.grown, on_experts=False,
            small_experts=quantization == "4bit" and bool(case.model.whole.experts),
        )  # fmt: skip
        settings = replace(settings, **case.inherited)
        try:
            if engine == "trl":
                check_trl(config, settings, case.model.adapts_head)
            check_shardable(config, settings, case.files)
        except ConfigError:
            if place == 0:  # this is what was asked for; the others are the planner's own ideas
                raise
        else:
            yield settings


def _engine(case: Case) -> Any:
    config = case.config
    reason = '`engine="trl"` is set' if config.engine == "trl" else why_not_packed(config)
    if not reason:
        return "packed"
    if not method_of(config).trainer:
        raise field_error("method", f"is {config.method}, which TRL has no trainer for, and {reason}.")
    if config.engine == "packed":
        raise field_error(
            "engine", f'is "packed", but this run cannot be packed exactly: {reason}. Use `engine="auto"`.'
        )
    if config.strategy in ("fsdp", "zero3"):
        raise field_error(
            "strategy",
            f"cannot be {config.strategy} here: only the packed engine shards, and this run cannot be packed "
            f'({reason}). Use `strategy="ddp"`.',
        )
    if config.recompute == "offload":
        raise field_error("recompute", f'offloads only on the packed engine, and {reason}. Use `recompute="all"`.')
    return "trl"


def _precision(case: Case) -> Any:
    if case.config.precision != "auto":
        return case.config.precision
    return "fp32" if case.machine.is_cpu else "fp16" if case.machine.bf16 is False else "bf16"


def _quantizations(case: Case) -> list[Any]:
    config, stored = case.config, case.model.stored
    if stored and not config.lora_r:
        raise field_error(
            "lora_r", f"is 0, but the model's weights are stored in {stored}. Use LoRA, or the unquantised model."
        )
    if stored and config.quantization not in ("auto", stored):
        raise field_error(
            "quantization",
            f'is "{config.quantization}", but the model\'s weights are stored in {stored}. Leave it at "auto", or name '
            "the unquantised model.",
        )
    if stored or config.quantization != "auto":
        return [stored or config.quantization]
    return ["none", "4bit"] if config.lora_r and not case.machine.is_cpu else ["none"]


def _ladder(case: Case, base: Settings) -> list[Settings]:
    """The ways to hold the activations, fastest first, each with the least budget that is worth having."""
    config, layers = case.config, base.layers
    busy = CPU_BUDGET if case.machine.is_cpu else min(_BUSY_BUDGET, _most_budget(case))
    budgets = [busy, _BUDGET_STEP] if config.token_budget == "auto" else [config.token_budget]
    if config.recompute == "auto":
        counts = list(range(layers + 1))
    else:
        counts = [layers if isinstance(config.recompute, str) else min(config.recompute, layers)]
    base = replace(base, offload=config.recompute == "offload")
    ladder = [replace(base, token_budget=budgets[0], recompute=count) for count in counts]
    ladder.append(replace(ladder[-1], token_budget=budgets[-1]))
    if config.recompute == "auto" and base.engine == "packed" and not case.machine.is_cpu:
        ladder.append(replace(ladder[-1], offload=True))
    return ladder


def _with_largest_budget(case: Case, settings: Settings) -> Settings:
    if case.config.token_budget != "auto":
        return settings

    def at(steps: int) -> Settings:
        return replace(settings, token_budget=max(steps * _BUDGET_STEP, settings.token_budget))

    return at(largest(0, _most_budget(case) // _BUDGET_STEP, lambda steps: case.fits(at(steps))) or 0)


def _most_budget(case: Case) -> int:
    if case.machine.is_cpu:
        return CPU_BUDGET
    # Evaluation fills the whole budget, so it stays within what a training step was planned for.
    step = case.data.step_tokens(case.config, case.machine.ranks)
    return min(-(-step // _BUDGET_STEP) * _BUDGET_STEP, GPU_BUDGET)
