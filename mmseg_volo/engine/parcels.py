"""Sending a batch from a loader's worker in one piece.

PyTorch would pass each tensor through a shared file of its own, which takes longer than reading and
augmenting a small image.
"""

import io
import os
import pickle
import shutil
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

_SHARED_MEMORY = "/dev/shm"
_ALIGNMENT, _SMALL = 64, 4096  # bytes


class _TensorsAsArrays(pickle.Pickler):
    """Unlike tensors, arrays hand over their memory without a copy."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy has no such array
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _fits_in_shared_memory(size: int, workers: int) -> bool:
    """A batch that does not fit is dropped, and its reader waits for ever."""
    if not os.path.isdir(_SHARED_MEMORY):
        return True
    # All workers on this machine may be asking at once. Docker gives 64 MB by default.
    senders = workers * max(torch.cuda.device_count(), 2)
    return 2 * senders * size < shutil.disk_usage(_SHARED_MEMORY).free


def _unpack(pickled: bytes, memory: Tensor | np.ndarray, places: list[slice]) -> Any:
    return pickle.loads(pickled, buffers=[np.asarray(memory)[place] for place in places])


class _Parcel:
    """Arrives as its content. Its arrays share one block, or go through the pipe if they must."""

    def __init__(self, content: Any, workers: int) -> None:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()

        def stays_in_stream(buffer: pickle.PickleBuffer) -> bool:
            # Whoever keeps a small array, such as metadata, must not hold the whole block.
            if len(buffer.raw()) < _SMALL:
                return True
            buffers.append(buffer)
            return False

        _TensorsAsArrays(stream, protocol=5, buffer_callback=stays_in_stream).dump(content)
        parts = [buffer.raw() for buffer in buffers]
        rooms = (len(part) + -len(part) % _ALIGNMENT for part in parts)
        *starts, size = accumulate(rooms, initial=_ALIGNMENT)  # never empty
        places = [slice(start, start + len(part)) for start, part in zip(starts, parts)]
        memory: Tensor | np.ndarray = np.empty(size, np.uint8)
        if _fits_in_shared_memory(size, workers):
            memory = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
        for place, part in zip(places, parts):
            np.asarray(memory)[place] = part
        self._pieces = stream.getvalue(), memory, places

    def __reduce__(self) -> tuple:
        return _unpack, self._pieces


def sendable(batch: Any) -> Any:
    """What a data set should return for its loader to give this batch."""
    worker = get_worker_info()
    return _Parcel(batch, worker.num_workers) if worker else batch
