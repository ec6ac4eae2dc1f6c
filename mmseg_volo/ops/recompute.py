"""Keep less for backward: store how to remake a cheap tensor, not the tensor.

Under `keep_less`, `cheap(fn, *inputs)` is `fn(*inputs)`, but whichever operators save the result
or a view of it will get it from a second call during backward. `torch.utils.checkpoint` cannot do
this: it would also repeat the matrix product that consumes the result.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from mmseg_volo.ops.cpu.prepared import forget_prepared
from mmseg_volo_lite.errors import UserError

Result = TypeVar("Result")


class _Saved:
    """A tensor that backward needs, held either itself or as a view of a recipe's result."""

    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | _Recipe = tensor.detach()
        self.version = tensor._version
        self.view = (tensor.shape, tensor.stride(), tensor.storage_offset())

    def get(self) -> Tensor:
        if isinstance(self.source, _Recipe):
            return self.source.result().as_strided(*self.view)
        # Autograd leaves this check to whoever installs saved-tensor hooks.
        if self.source._version != self.version:
            raise RuntimeError("A tensor needed for backward was modified in place.")
        return self.source


class _Recipe:
    def __init__(self, fn: Callable[..., Tensor], inputs: list[_Saved], made: Tensor) -> None:
        self.fn, self.inputs, self.strides = fn, inputs, made.stride()
        device = made.device.type
        self.autocast = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )
        self.remade: Tensor | None = None  # lives until its last user has run

    def result(self) -> Tensor:
        if self.remade is None:
            with torch.no_grad(), self.autocast:
                made = self.fn(*(saved.get() for saved in self.inputs))
                if made.stride() != self.strides:
                    made = made.new_empty_strided(made.shape, self.strides).copy_(made)
            self.remade, self.inputs = made, []
        return self.remade


class _Scope:
    def __init__(self) -> None:
        self.saved: list[_Saved] = []
        # By storage address. Holding the tensor stops the address from being reused.
        self.recipes: dict[int, tuple[Tensor, _Recipe]] = {}

    def save(self, tensor: Tensor) -> _Saved:
        self.saved.append(_Saved(tensor))
        return self.saved[-1]

    def release(self) -> None:
        for saved in self.saved:
            if isinstance(saved.source, Tensor) and (made := self.recipes.get(_key(saved.source))):
                saved.source = made[1]
        self.saved.clear()
        self.recipes.clear()


_current = threading.local()


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _unpack(saved: _Saved) -> Tensor:
    if torch.is_grad_enabled():  # in a backward pass, that means create_graph=True
        raise UserError(
            "create_graph=True needs the models' plain forms, since the fused ones have no second "
            "derivatives. Set the environment variable MMSEG_VOLO_BACKEND=plain."
        )
    return saved.get()


@contextmanager
def _recording() -> Iterator[None]:
    outer, scope = getattr(_current, "scope", None), _Scope()
    _current.scope = scope
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.save, _unpack):
            yield
    finally:
        _current.scope = outer
        scope.release()


def keep_less(fn: Callable[..., Result], *args: object) -> Result:
    """`fn(*args)`, with the `cheap` tensors in it released when it returns."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return fn(*args)  # the compiler makes these choices itself
    forget_prepared()
    with _recording():
        return fn(*args)


def remake_as(made: Tensor, fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Declare that `fn(*inputs)` gives `made` again. `made` must not be modified afterwards."""
    if torch.compiler.is_compiling() or not made.requires_grad:
        return made
    scope = getattr(_current, "scope", None)
    if scope and not made.storage_offset() and _key(made) not in map(_key, inputs):
        scope.recipes[_key(made)] = made, _Recipe(fn, [scope.save(x) for x in inputs], made)
    return made


def cheap(fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`fn(*inputs)`, which backward makes again if `keep_less` is in force."""
    return remake_as(fn(*inputs), fn, *inputs)
