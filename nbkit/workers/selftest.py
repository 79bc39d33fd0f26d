"""What `nbkit.doctor()` has each rank do."""

import bitsandbytes
import peft
import torch
import torch.distributed as dist

from nbkit.training import collectives, trl_engine  # noqa: F401 (a broken TRL shows on import)


def self_test() -> tuple[float, str]:
    """Run a 4-bit LoRA layer forward and backward, and return the sum of rank + 1 over the ranks, and the backend."""
    device = collectives.device()
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), bitsandbytes.nn.Linear4bit(64, 64)).to(device)
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), model)
    model(torch.ones(2, 64, device=device)).sum().backward()
    (total,) = collectives.add_up([collectives.rank() + 1])
    return total, dist.get_backend()
