"""An unpickler that imports nothing, and calls only what builds tensors and plain containers.

PyTorch's `weights_only` reader refuses a whole file for one path or one config object beside the
weights. This one has the same list of allowed functions, and reads all else as a `Placeholder`.
"""

import _compat_pickle
import argparse
import math
import pickle
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from torch._weights_only_unpickler import _get_allowed_globals as torch_globals

# These would be inert too, but no training script saves them, so the user should hear of it.
_COMMAND = re.compile(
    r"(os|posix|nt|subprocess|shutil|socket|runpy|importlib|_?io)\.(?!stat_result)([a-z]\w*|Popen)"
    r"|builtins\.(eval|exec|compile|open|__import__)"
)


class NeedsCode(pickle.UnpicklingError):
    """The file cannot be used without running the function or class that this names."""


class Placeholder(dict):
    """Stands for a class, function or object that is not read. It keeps a mapping's items."""

    name: str  # of the class or function
    arguments: tuple = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]  # enums are used as keys

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        # Pickle makes an instance by `cls.__new__(cls, ...)`, where `cls` may be a placeholder.
        return cls(*arguments) if isinstance(cls, Placeholder) else super().__new__(cls)

    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name  # PyTorch's reader of old files asks for the latter

    def __call__(self, *arguments: Any) -> "Placeholder":
        result = Placeholder(self.name)
        result.arguments = arguments
        return result

    def __repr__(self) -> str:
        return f"<{self.name}, not read>"

    def _discard(self, _: object) -> None:
        """The items of a list or a set of a foreign class."""

    append = extend = add = _discard


# NumPy's own rebuilders trust a file's types and sizes, and so can be led to any memory address.
def _numpy_type(dtype: Placeholder) -> np.dtype | None:
    """None for records, dates and the like."""
    code, byte_order = dtype.arguments[0], dtype.state[1]
    return np.dtype(byte_order + code) if re.fullmatch(r"[biufcSUO]\d+", code) else None


def _empty_array(*_: object) -> np.ndarray:
    return np.empty(0)


def _fill_array(array: np.ndarray, state: tuple) -> None:
    version, shape, stored_type, column_major, content = state
    if (dtype := _numpy_type(stored_type)) is None:
        return
    if array.size or (dtype.hasobject and len(content) != math.prod(shape)):
        raise pickle.UnpicklingError("an array's content does not fit its shape")
    array.__setstate__((version, shape, dtype, column_major, content))


def _numpy_scalar(stored_type: Placeholder, content: bytes = b"") -> object:
    dtype = _numpy_type(stored_type)
    return stored_type if dtype is None or not content else np.frombuffer(content, dtype)[0]


_CONTAINERS = (dict, list, tuple, frozenset, defaultdict, deque, ConfigDict, argparse.Namespace)
_ALLOWED: dict[str, Callable] = {
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in _CONTAINERS},
    "builtins.int": int,
    "builtins.float": float,
    "builtins.bytes": bytes,
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "numpy.core.multiarray._reconstruct": _empty_array,  # before NumPy 2
    "numpy.core.multiarray.scalar": _numpy_scalar,
}


def _only_into_containers(load: Callable, place: int | None) -> Callable:
    """Guard an instruction that adds items. Its target is at `place`, or else under the mark."""

    def guarded(unpickler: Any) -> None:
        target = unpickler.stack[place] if place else unpickler.metastack[-1][-1]
        if not isinstance(target, dict | list | set | deque):
            raise pickle.UnpicklingError(f"items are added to a {type(target).__name__}")
        load(unpickler)

    return guarded


class Unpickler(pickle._Unpickler):
    """Python's own, in the form whose instructions can be replaced."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        # PyTorch writes protocol 2, which has Python 2's names.
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        path = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
        if _COMMAND.fullmatch(path):
            raise NeedsCode(path)
        return _ALLOWED.get(path, torch_globals().get(path, Placeholder(path)))

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        unread = [argument for argument in arguments if isinstance(argument, Placeholder)]
        if unread and getattr(function, "__module__", "").startswith("torch"):
            self.stack.append(unread[0]())  # a tensor of a foreign class
        else:
            self.stack.append(function(*arguments))

    def _set_state(self) -> None:
        """Pickle's own would set any attribute on anything, even on a class."""
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Placeholder):
            target.state = state
        elif isinstance(target, np.ndarray):
            _fill_array(target, state)
        elif isinstance(target, argparse.Namespace):
            vars(target).update(state)
        elif isinstance(target, HistoryBuffer):
            history = state["_log_history"], state["_count_history"], state["max_length"]
            HistoryBuffer.__init__(target, *history)
        elif isinstance(target, OrderedDict) and "_metadata" in state:  # the layers' versions
            vars(target)["_metadata"] = state["_metadata"]
        elif not isinstance(target, dict):
            raise pickle.UnpicklingError(f"attributes are set on a {type(target).__name__}")

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    dispatch[pickle.REDUCE[0]] = _call
    dispatch[pickle.BUILD[0]] = _set_state
    dispatch[pickle.APPEND[0]] = _only_into_containers(dispatch[pickle.APPEND[0]], -2)
    dispatch[pickle.SETITEM[0]] = _only_into_containers(dispatch[pickle.SETITEM[0]], -3)
    dispatch[pickle.APPENDS[0]] = _only_into_containers(dispatch[pickle.APPENDS[0]], None)
    dispatch[pickle.SETITEMS[0]] = _only_into_containers(dispatch[pickle.SETITEMS[0]], None)
    dispatch[pickle.ADDITEMS[0]] = _only_into_containers(dispatch[pickle.ADDITEMS[0]], None)


def load(file: Any, **options: Any) -> Any:
    """With `Unpickler`, this lets PyTorch use this module in place of `pickle`."""
    return Unpickler(file, **options).load()
