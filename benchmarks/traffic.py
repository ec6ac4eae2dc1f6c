"""Bytes through device memory for each op at 512x512 in bfloat16: calculated, not measured.

A plain definition reads and writes whole tensors at each of its operators. A kernel is charged for
the tensors that it is given, once each, on the assumption that repeated reads hit the cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import plain
from benchmarks.timing import Row


def _bytes(content: Any) -> int:
    tensors = (x for x in tree_leaves(content) if isinstance(x, torch.Tensor))
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "view" not in op.__name__:
            self.total += _bytes((args, result))
        return result


def _moved(op: Callable[..., Any], *inputs: Any) -> float:
    """Forward and backward, in MB."""
    with _Counter() as counter:
        out = tree_leaves(op(*inputs))[0]
        if out.requires_grad:
            out.backward(torch.empty_like(out))
    return counter.total / 1e6


def _make(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def traffic() -> Iterator[Row]:
    from mmseg_volo.ops.gpu import aggregated as aggregated_triton
    from mmseg_volo.ops.gpu import cross_entropy as cross_entropy_triton
    from mmseg_volo.ops.gpu import outlook as outlook_triton

    def row(what: str, definition: float, kernel: float) -> Row:
        return Row(f"{what}, calculated", definition, kernel, "MB")

    inputs = _make(1, 64, 64, 6, 32), _make(1, 32, 32, 6, 9, 9)

    def outlook(value: torch.Tensor, logits: torch.Tensor) -> Any:
        return outlook_triton.outlook(value, (logits * 32**-0.5).softmax(5, torch.float32))

    # Backward's second kernel reads the gradient again.
    yield row(
        "outlook attention, VOLO-D1",
        _moved(plain.outlook_attention, *inputs),
        _moved(outlook, *inputs) + _bytes(inputs[0]) / 1e6,
    )

    tokens = [_make(1, 128, 128, 3, 24) for _ in range(3)] + [
        _make(1, 256, 3, 24) for _ in range(2)
    ]
    parameters = [_make(3, 24), _make(3), _make(3, 9), _make(3, 24, 9), _make(3, 9)]
    bias = [
        _make(3, 248, 128, 16, dtype=torch.float32),
        _make(128, 16, 1, dtype=torch.int64),
        _make(128, 16, 1).detach(),
    ]
    handed_on = 2 * 4 * 128 * 128 * 3 * (24 + 9 + 9) / 1e6  # between backward's two kernels
    yield row(
        "aggregated attention, TransNeXt-Tiny stage 1",
        _moved(plain.aggregated_attention, *tokens, parameters, _make(3, 128 * 128, 256)),
        _moved(aggregated_triton.aggregate, tokens + parameters + bias) + handed_on,
    )

    inputs = (
        _make(1, 128, 128, 150),
        _make(1, 512, 512, dtype=torch.int64),
        _make(1, 512, 512, dtype=torch.float32).detach(),
    )
    # The logits are first copied into planes.
    yield row(
        "upsampled cross-entropy, 150 classes",
        _moved(plain.upsampled_cross_entropy, *inputs),
        _moved(cross_entropy_triton.cross_entropy, *inputs, False) + 2 * _bytes(inputs[0]) / 1e6,
    )

    # Prediction resizes the rows with a matrix product, whose result is copied into planes.
    small, tall, full, mask = (
        rows * columns * size / 1e6
        for rows, columns, size in (
            (128, 128, 300),
            (512, 128, 600),
            (512, 512, 300),
            (512, 512, 8),
        )
    )
    yield row("upsampled argmax, 150 classes", small + 2 * full + mask, 5 * small + 4 * tall + mask)
