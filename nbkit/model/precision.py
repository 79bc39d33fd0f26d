"""What each precision means for weights, arithmetic and loss scaling."""

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}

# A loss that sums hundreds of log-probabilities overflows at torch's default of 65,536.
_FIRST_SCALE = 4096.0


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Explicit, and the same on a CPU, where accelerate would leave fp16 out."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    # The cache would keep a half-precision copy of every trainable weight.
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=False)


def loss_scaler(device: torch.device, precision: str) -> torch.amp.GradScaler:
    scaler = torch.amp.GradScaler(device.type, init_scale=_FIRST_SCALE, enabled=precision == "fp16")
    scaler.scale(torch.zeros((), device=device))  # it sets itself up on first use, which a rank with no pairs lacks
    return scaler
