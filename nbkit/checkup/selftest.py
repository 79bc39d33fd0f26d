"""The check that every `nbkit.doctor()` has its ranks do."""

from pathlib import Path

import bitsandbytes
import peft
import torch
import torch.distributed as dist

from nbkit.checkup.findings import Finding
from nbkit.training import collectives
from nbkit.training.trl import trainers  # noqa: F401 (a broken TRL shows on import)


def self_test(scratch: Path) -> Finding:
    """Run a 4-bit LoRA layer forward and backward, and add a number up over the ranks."""
    device, ranks = collectives.device(), collectives.world_size()
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), bitsandbytes.nn.Linear4bit(64, 64)).to(device)
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)
    model(torch.ones(2, 64, device=device)).sum().backward()
    totals = collectives.gather(collectives.add_up([collectives.rank() + 1])[0])
    if set(totals) != {ranks * (ranks + 1) / 2}:
        return "FAIL", f"The all-reduce gave wrong sums: {totals}. Try NCCL_P2P_DISABLE=1, or `num_processes=1`."
    return "ok", f"{ranks} of {ranks} ranks imported the libraries and agreed on an all-reduce ({dist.get_backend()})."
