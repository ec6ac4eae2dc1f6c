"""Memory that outlives a call: constants, and buffers that spare a CPU its page faults."""

import math
import sys
import threading
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from mmseg_volo.ops.backend import tuned_for_cpu
from mmseg_volo_lite.allocator import is_tuned_by_user

_MAPPED_BYTES = 2**25  # glibc maps blocks from this size afresh each time
PIECE = 2**21  # elements in a temporary that stays in cache
_KEPT_BYTES = 2**30
_pool: list[np.ndarray] = []
_pool_lock = threading.Lock()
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


def is_large(like: Tensor, elements: int) -> bool:
    """Whether so many elements of this type would get fresh pages each time."""
    if torch.compiler.is_compiling():
        return False
    return like.itemsize * elements >= _MAPPED_BYTES - 2**12 and tuned_for_cpu(like)


def _take_buffer(count: int) -> np.ndarray:
    with _pool_lock:
        # A buffer is idle when only the pool, and this very call, refer to it.
        idle = [i for i in range(len(_pool)) if sys.getrefcount(_pool[i]) == 2]
        if fitting := [i for i in idle if count <= len(_pool[i]) <= 2 * count]:
            return _pool[min(fitting, key=lambda i: len(_pool[i]))][:count]
        buffer = np.empty(count, np.uint8)
        if not is_tuned_by_user():
            _pool.append(buffer)
            while sum(kept.nbytes for kept in _pool) > _KEPT_BYTES // 2:
                del _pool[0]
        return buffer


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. Blocks too large for glibc to reuse are reused here."""
    if not is_large(like, count := math.prod(shape)):
        return like.new_empty(shape)
    size = count * like.itemsize
    spare = _take_buffer(size + 64)
    aligned = -spare.ctypes.data % 64
    # Made in its shape, since autograd lets no one modify a view that a `Function` returns.
    integers = spare[aligned : aligned + size].view(f"i{like.itemsize}").reshape(shape)
    return torch.from_numpy(integers).view(like.dtype)
