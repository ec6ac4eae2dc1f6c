from collections.abc import Sequence


class UserError(ValueError):
    """A fault in the user's files or settings. The command line prints it and exits 2."""


def listing(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    shown = separator.join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most} more"
