"""Memory that outlives a call: constants, and room that spares a CPU its page faults."""

import platform
from contextlib import suppress
from functools import cache
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

PIECE = 2**21  # elements in a temporary that stays in cache
_BLOCK, _ROOM = 2**24, 2**30  # bytes
_constants: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def constant(array: np.ndarray, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor that is safe to cache, even if it is first wanted under inference mode."""
    with torch.inference_mode(False):
        tensor = torch.as_tensor(array).to(device, dtype, copy=True)
    _constants[id(tensor)] = tensor
    return tensor


def live_constants() -> list[Tensor]:
    """For a CUDA graph to hold: it goes on reading them after their caches have let go."""
    return list(_constants.values())


@cache
def reserve_room() -> np.ndarray | None:
    """Leave a gap in glibc's heap, where maps come and go without getting fresh pages each time.

    glibc hands free memory back only from the top of its heap, so one block is held above the gap.
    This changes no setting of the allocator, and pages take up memory only once they are used.
    """
    if platform.libc_ver()[0] == "glibc":
        with suppress(MemoryError):
            np.empty(_BLOCK + 2**20, np.uint8)  # once this is freed, such blocks are on the heap
            blocks = [np.empty(_BLOCK, np.uint8) for _ in range(_ROOM // _BLOCK)]
            return max(blocks, key=lambda block: block.ctypes.data)
    return None
