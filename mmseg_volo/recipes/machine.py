"""What the planner needs to know of the computer."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from mmseg_volo.models.devices import pick_device
from mmseg_volo.ops.backend import cpu_has_bfloat16
from mmseg_volo_lite.parallel import cores

# How each launcher tells the number of all ranks, and of those on this node.
_RANK_VARIABLES = dict(
    pytorch=("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    slurm=("SLURM_NTASKS", "SLURM_STEP_TASKS_PER_NODE"),
    mpi=("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or it says "max"
            limits.append(int(Path(path).read_text()))
    if megabytes := os.environ.get("SLURM_MEM_PER_NODE"):
        limits.append(int(megabytes) * 2**20)
    return min(limits)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One rank's share of the computer. Memory is in gigabytes."""

    cores: int
    memory: float
    bfloat16: bool = False  # whether the CPU multiplies in it
    gpu_memory: float = 0  # of one card; 0 without a GPU
    ranks: int = 1

    @classmethod
    def detected(cls, launcher: str = "none") -> Self:
        """This one."""
        texts = [os.environ.get(name, "1") for name in _RANK_VARIABLES.get(launcher, ())]
        counts = [int(re.split(r"\D", text)[0]) for text in texts]  # Slurm writes 8(x2)
        ranks, on_this_node = counts or (1, 1)
        has_gpu = pick_device().type == "cuda"
        return cls(
            # A launcher may have given each rank its own cores already.
            cores=max(min(cores(), (os.cpu_count() or 1) // on_this_node), 1),
            memory=_memory() / on_this_node / 1e9,
            bfloat16=cpu_has_bfloat16(),
            gpu_memory=round(torch.cuda.get_device_properties().total_memory / 2**30)
            if has_gpu
            else 0,
            ranks=ranks,
        )
