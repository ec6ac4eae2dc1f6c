"""Settings of the whole process, which the commands make, and which other programs may."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc hold on to 1 GiB of freed heap, unless its own variables say otherwise.

    Fresh pages cost a CPU more than the arithmetic that is done in them.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if not is_tuned and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that glibc takes
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Hide what PyTorch's first import creates from the garbage collector.

    It would search those millions of objects again and again, and at exit: two seconds in all.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
