"""The fused form of a stage, for both backbones."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmseg_volo.backbones.base import Block, Stage, add_branch
from mmseg_volo.layers.fused import layer_norm
from mmseg_volo.ops.backend import eager_on_cpu
from mmseg_volo.ops.cpu.memory import reserve_room
from mmseg_volo.ops.linear import as_operand
from mmseg_volo.ops.recompute import keep_less

Branch = Callable[..., Tensor]  # the fused form of an attention or MLP: (module, x, *context)


def _block(
    block: Block, x: Tensor, gates: Tensor | None, attention: Branch, mlp: Branch, *context: Any
) -> Tensor:
    # A norm feeds matrix products alone, so under autocast it rounds once for all of them.
    branch = attention(block.attn, as_operand(layer_norm(x, block.norm1)), *context)
    x = add_branch(x, branch, gates, 0)
    branch = mlp(block.mlp, as_operand(layer_norm(x, block.norm2)))
    return add_branch(x, branch, gates, 1)


def run_stage(
    stage: Stage, x: Tensor, attention: Branch, mlp: Branch, *contexts: Iterable, with_cp: bool
) -> Tensor:
    """Each of `contexts` gives every attention a further argument, made outside its block."""
    if eager_on_cpu(x):
        reserve_room()
    for block, *context in zip(stage, *contexts):
        # Gates are drawn out here, so that blocks with different rates share one compiled graph.
        arguments = (x, block.draw_gates(x), attention, mlp, *context)
        fused = partial(block, form=_block)
        if with_cp and torch.is_grad_enabled():
            x = checkpoint(fused, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            x = keep_less(fused, *arguments)
    return x
