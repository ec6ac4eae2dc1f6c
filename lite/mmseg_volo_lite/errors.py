"""The errors that the command line reports without a traceback, and help in wording them."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


class UserError(ValueError):
    """A fault in the user's files or settings. The command line prints it and exits 2."""


class Stopped(BaseException):
    """A signal ended the work. The command line exits with 128 plus its number."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def import_full_package(module: str, user: str) -> ModuleType:
    """A module of `mmseg_volo`, which `user` needs, and which a lite install does not have."""
    if not find_spec("mmseg_volo") or not find_spec("torch"):
        raise UserError(
            f"{user} needs PyTorch and the full package. Run `pip install .` in the repository, in "
            "an environment of its own, or use an exported .onnx file here."
        )
    return import_module(f"mmseg_volo.{module}")


def listing(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most} more"


# Building from a config fails in these ways when a key or a value in it is wrong.
_CONFIG_ERRORS = (
    *(AssertionError, AttributeError, ImportError, LookupError, NameError, NotImplementedError),
    *(OSError, SyntaxError, TypeError, ValueError),
)
_READERS_OF_CONFIGS = ("mmengine", "mmcv", "mmseg", "timm", "torch", "importlib", "ast", "builtins")
_WRONG_ARGUMENT = re.compile(r"\.__init__\(\) (got an unexpected|got multiple|missing \d)")


def _is_the_configs_fault(error: Exception) -> bool:
    """Errors in our own code, or in the user's, are bugs, and need their traceback."""
    if isinstance(error, OSError | SyntaxError) or _WRONG_ARGUMENT.search(str(error)):
        return True
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    # A config file is run with no module name of its own.
    return frame.f_globals.get("__name__", "builtins").split(".")[0] in _READERS_OF_CONFIGS


@contextmanager
def blaming_config(part: object) -> Iterator[None]:
    """Turn a library's complaint about a config into a `UserError` that names `part`."""
    try:
        yield
    except _CONFIG_ERRORS as error:
        if isinstance(error, UserError) or not _is_the_configs_fault(error):
            raise
        reason = f"{type(error).__name__}: {error}".partition(" Please check whether")[0]
        raise UserError(
            f"Cannot use {part}. Check its keys and values. {reason}\n"
            "On the command line, --traceback shows where this was raised."
        ) from error
