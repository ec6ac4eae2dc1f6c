from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(ValueError):
    """A fault in the user's files or settings. The command line prints it and exits 2."""


class Stopped(BaseException):
    """A signal ended the work. The command line exits with 128 plus its number."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def listing(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most} more"


@contextmanager
def blaming_config(part: object) -> Iterator[None]:
    """Building from a config fails in these ways when a key or a value in it is wrong."""
    try:
        yield
    except UserError:
        raise
    except (
        AssertionError,
        AttributeError,
        ImportError,
        LookupError,
        NameError,
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"{type(error).__name__}: {error}".partition(" Please check whether")[0]
        raise UserError(f"Cannot use {part}. Check its keys and values. {reason}") from error
