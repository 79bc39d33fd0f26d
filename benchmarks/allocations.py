"""The memory that torch's CPU allocator has handed out, read from its profiler."""

import gc
import json
import tempfile
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    peak: int
    between_steps: int  # weights, adapters, gradients and the optimiser's state


def measure(work, model):
    """torch also reports the mapping of `model`'s file, which is the system's page cache and not tensor memory."""
    events = trace(work)
    mapped = (Path(model) / "model.safetensors").stat().st_size
    held, peak, between_steps = {}, 0, 0
    for event in events:
        if event["name"].startswith("Optimizer.step"):
            between_steps = sum(held.values())
        elif event["name"] == "[memory]" and abs(size := event["args"]["Bytes"]) != mapped:
            address = event["args"]["Addr"]
            if size < 0:
                held.pop(address, None)
            else:
                held = clear_of(held, address, size) | {address: size}
                peak = max(peak, sum(held.values()))
    return Measured(peak, between_steps)


def clear_of(held, address, size):
    """The profiler misses what gloo's threads free. A block was freed, at the latest, when its place is used again."""
    return {start: length for start, length in held.items() if start + length <= address or start >= address + size}


def trace(work):
    from torch.profiler import ProfilerActivity, profile

    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    with tempfile.TemporaryDirectory(prefix="nbkit-") as scratch:
        file = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(file))  # only this form of the events has their addresses
        events = json.loads(file.read_bytes())["traceEvents"]
    return sorted((event for event in events if "ts" in event), key=lambda event: event["ts"])
