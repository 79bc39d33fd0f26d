"""The memory that torch's CPU allocator has handed out, read from its profiler."""

import gc
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile


class Measured(NamedTuple):
    peak: int
    between_steps: int  # weights, adapters, gradients and the optimiser's state


def measure(work: Callable[[], object], model: str | Path) -> Measured:
    """torch also reports the mapping of `model`'s file, which is the system's page cache and not tensor memory."""
    events = _trace(work)
    mapped = (Path(model) / "model.safetensors").stat().st_size
    held: dict[int, int] = {}
    peak = between_steps = 0
    for event in events:
        if event["name"].startswith("Optimizer.step"):
            between_steps = sum(held.values())
        elif event["name"] == "[memory]" and abs(size := event["args"]["Bytes"]) != mapped:
            address = event["args"]["Addr"]
            if size < 0:
                held.pop(address, None)
            else:
                held = _clear_of(held, address, size) | {address: size}
                peak = max(peak, sum(held.values()))
    return Measured(peak, between_steps)


def _clear_of(held: dict[int, int], address: int, size: int) -> dict[int, int]:
    """The profiler misses what gloo's threads free. A block was freed, at the latest, when its place is used again."""
    return {start: length for start, length in held.items() if start + length <= address or start >= address + size}


def _trace(work: Callable[[], object]) -> list[dict[str, Any]]:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the profiler does not see what other threads allocate
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        file = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(file))  # only this form of the events has their addresses
        events = json.loads(file.read_bytes())["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda event: event["ts"])
