"""The machine: GPUs, host, platform, secrets, processes and safe writes. Reading it never starts CUDA."""
