"""What is made from weights alone, such as a cast or a folded norm, kept from call to call.

A kept result must never outlive a change to its weights. Version counters miss writes through
`.data`, which is how EMA swaps weights. So each weight's storage is marked copy-on-write, a mark
that PyTorch removes as soon as anything asks to write to it. No copy is ever made. Only a
write through a raw pointer that was taken earlier, as DLPack takes one, goes unseen.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mmseg_volo.ops.backend import eager_on_cpu

Made = TypeVar("Made")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


class _Kept(NamedTuple):
    arguments: list[object]
    result: Any


class _Content:
    """Stands for a storage's values until they change, and holds what was made from them."""

    def __init__(self) -> None:
        self.identity = object()
        self.made: dict[Hashable, _Kept] = {}


_contents = WeakIdKeyDictionary()  # by storage
_lock = threading.RLock()  # two threads that mark one storage can abort the process


def _content_of(x: Tensor) -> _Content | None:
    """None if PyTorch would not see every write, as with shared, mapped or NumPy memory."""
    storage = x.untyped_storage()
    if _is_marked(x) and (content := _contents.get(storage)):
        return content
    if not storage.resizable() or storage.is_shared():
        return None
    torch._lazy_clone(x)
    _contents[storage] = content = _Content()
    return content


def _view_of(x: Tensor) -> Hashable:
    return x.storage_offset(), x.shape, x.stride()


def _state_of(arguments: tuple) -> list[object] | None:
    """Equal for equal arguments. None if a tensor among them cannot be watched."""
    state: list[object] = []
    for argument in arguments:
        if not isinstance(argument, Tensor):
            state.append(argument)
        elif content := _content_of(argument):
            state.append((content.identity, _view_of(argument)))
        else:
            return None
    return state


def at_rest(weight: Tensor) -> bool:
    """Whether this is a prediction on a CPU, so that `prepared` keeps its results."""
    in_backward = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
    return not torch.is_grad_enabled() and not in_backward and eager_on_cpu(weight)


def forget_prepared() -> None:
    """Free all that is kept. Training does, since its next step would outdate it."""
    with _lock:
        _contents.clear()


def prepared(make: Callable[..., Made], weight: Tensor, *others: Any) -> Made:
    """`make(weight, *others)`, from an earlier call if `at_rest` and no argument has changed.

    One result is kept for each `make` and view of `weight`, for as long as `weight` lives. It must
    not be a view of an argument, nor be modified.

    Args:
        others: tensors, and settings that can be compared.
    """
    if not at_rest(weight):
        return make(weight, *others)
    with _lock:
        return _kept_or_made(make, weight, others)


def _kept_or_made(make: Callable[..., Made], weight: Tensor, others: tuple) -> Made:
    key, home = (make, _view_of(weight)), _content_of(weight)
    kept = home.made.get(key) if home else None
    if kept and kept.arguments == _state_of(others):
        return kept.result
    with torch.autocast("cpu", enabled=False):
        result = make(weight, *others)
    # Looked up again, since oneDNN asks to write to whatever it reads.
    home, arguments = _content_of(weight), _state_of(others)
    if home and arguments is not None:
        home.made[key] = _Kept(arguments, result)
    return result
