"""This process's place among the ranks, if torchrun, `accelerate launch` or Slurm's srun started it."""

import os
import re
from dataclasses import dataclass

from nbkit.errors import ConfigError

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")  # `accelerate launch` sets them too


@dataclass(frozen=True)
class Placement:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int  # on this machine
    address: str  # rank 0's machine
    port: int

    def environment(self) -> dict[str, str]:
        values = (self.rank, self.ranks, self.local_rank, self.address, self.port, self.local_ranks)
        return dict(zip((*_TORCHRUN, "LOCAL_WORLD_SIZE"), map(str, values), strict=True))


def placement() -> Placement | None:
    env = os.environ
    if all(name in env for name in _TORCHRUN):
        rank, ranks, local_rank = (int(env[name]) for name in _TORCHRUN[:3])
        local_ranks = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return Placement(rank, ranks, local_rank, local_ranks, env["MASTER_ADDR"], int(env["MASTER_PORT"]))
    # Only srun sets this. A batch script, or a shell in an allocation, is one process however many tasks it may start.
    if (ranks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) < 2:
        return None
    nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
    address = env.get("MASTER_ADDR") or ("127.0.0.1" if nodes == 1 else _first_host(env.get("SLURM_STEP_NODELIST", "")))
    # Jobs and steps that share a machine need different ports, below those that the system hands out.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env.get("SLURM_STEP_ID", 0))) % 10000
    rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
    return Placement(rank, ranks, local_rank, -(-ranks // nodes), address, int(env.get("MASTER_PORT", port)))


def _first_host(hosts: str) -> str:
    """gpu03, of gpu[03-05,09],login1."""
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    if not first:
        raise ConfigError("Slurm does not say which machines this step has. Set MASTER_ADDR to the first one's name.")
    return first
