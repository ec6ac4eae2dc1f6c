"""The `mmseg-volo` command. Each command imports only what it needs: torch takes seconds."""

import logging
import signal
import sys
import time
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from mmseg_volo_lite.allocator import importing_for_good, keep_freed_memory
from mmseg_volo_lite.cli.parser import parse
from mmseg_volo_lite.errors import Stopped, UserError, import_full_package

_OUT_OF_MEMORY = """Out of memory. These help, most with --cfg-options:
  --amp                                 half precision
  train_cfg.micro_batch_size=2          the same batch in more passes
  model.backbone.with_cp=True           recompute activations in backward
  model.test_cfg.mode=slide             test in windows"""


def _stop(number: int, frame: object) -> None:
    raise Stopped(number, "Stopped.")


def _is_out_of_memory(error: Exception) -> bool:
    # PyTorch has no class of its own for the CPU's allocator.
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in words)


def _run(args: Namespace) -> int | None:
    for name in "imagecodecs", "tifffile":  # they warn about colour profiles and private tags
        logging.getLogger(name).setLevel(logging.CRITICAL)
    keep_freed_memory()
    if args.module.startswith("commands."):
        with importing_for_good():
            module = import_full_package(args.module, f"`{args.command}`")
    else:
        module = import_module(f"{__name__}.{args.module}")
    return getattr(module, args.command)(args)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, 2 for a fault of the user's, or 128 plus a signal's number."""
    args = parse(sys.argv[1:] if arguments is None else arguments)
    args.started = time.monotonic()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    terminate = signal.signal(signal.SIGTERM, _stop)  # so that half-written files are removed
    try:
        with warnings.catch_warnings():
            # The stack warns about its own deprecations, which users cannot act on.
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", module=r"(mmseg|mmengine|mmcv|torch)(\.|$)")
            warnings.filterwarnings("default", module=r"torch\.cuda$")  # about the driver or card
            return _run(args) or 0
    except (Stopped, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    except (UserError, OSError, MemoryError, RuntimeError) as error:
        if not isinstance(error, UserError | OSError) and not _is_out_of_memory(error):
            raise
        if args.traceback:
            traceback.print_exc()
        message = _OUT_OF_MEMORY if _is_out_of_memory(error) else str(error)
    finally:
        signal.signal(signal.SIGTERM, terminate)
    print(f"mmseg-volo {args.command}: {message}", file=sys.stderr)
    return 2
