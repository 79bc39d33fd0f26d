"""What a T4's memory-efficient kernel refuses. There torch falls silently to quadratic memory; here it is an error."""

import torch


def check_attention(query, key, value, attn_mask=None, *_, **__):
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    tensors = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    faults = {
        "grouped heads": not query.shape[:-2] == key.shape[:-2] == value.shape[:-2],
        "bf16": dtype == torch.bfloat16,
        "a batch without four dimensions": query.ndim != 4,
        "fp16 heads whose size is no multiple of 8": dtype == torch.float16 and query.shape[-1] % 8,
        "a last dimension with gaps": any(tensor.stride(-1) != 1 for tensor in tensors),
    }
    for fault, found in faults.items():
        if found:
            raise RuntimeError(f"No available kernel: a T4's memory-efficient attention refuses {fault}.")
