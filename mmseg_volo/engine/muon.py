"""Muon (Jordan et al., 2024), which takes a small model from random weights further than AdamW."""

from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from mmseg_volo.ops.backend import cpu_has_bfloat16

_NARROWEST = 16  # filters per channel and small classifiers are not worth orthogonalising


def _is_wide_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.flatten(1).shape) >= _NARROWEST


def orthogonalised(matrices: Tensor) -> Tensor:
    """Each of a stack with its singular values brought near 1, by Muon's Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cpu and cpu_has_bfloat16():  # the steps are rough, and Muon's authors take them so
        x = x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype)


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Muon for weight matrices and convolutions, AdamW for the rest, at one learning rate.

    Muon's steps are scaled to the size of AdamW's (Liu et al., arXiv 2502.16982).
    `torch.optim.Muon` takes no convolutions, and works in bfloat16 even on CPUs that lack it.
    """

    def __init__(self, params: Any, momentum: float = 0.95, **options: Any) -> None:
        super().__init__(params, **{"fused": True, **options})
        self.defaults["momentum"] = momentum
        self._step_supports_amp_scaling = False  # Muon's part cannot be told to skip

    def _muon_step(self, alike: list[Tensor], lr: float, weight_decay: float) -> None:
        momentum, directions = self.defaults["momentum"], []
        for parameter in alike:
            assert parameter.grad is not None
            if not (state := self.state[parameter]):
                # AdamW's loader expects these names.
                state.update(step=parameter.new_zeros(()), exp_avg=torch.zeros_like(parameter))
            average = state["exp_avg"].lerp_(parameter.grad, 1 - momentum)
            directions.append(parameter.grad.lerp(average, momentum).flatten(1))
        updates = orthogonalised(torch.stack(directions))
        for parameter, update in zip(alike, updates):
            size = 0.2 * max(update.shape) ** 0.5
            parameter.mul_(1 - lr * weight_decay).sub_(
                update.reshape_as(parameter), alpha=lr * size
            )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        set_aside = {}
        for group in self.param_groups:
            by_shape: dict[torch.Size, list[Tensor]] = {}
            for parameter in group["params"]:
                if parameter.grad is not None and _is_wide_matrix(parameter):
                    by_shape.setdefault(parameter.shape, []).append(parameter)
            for alike in by_shape.values():
                self._muon_step(alike, group["lr"], group["weight_decay"])
                for parameter in alike:
                    set_aside[parameter], parameter.grad = parameter.grad, None
        super().step()
        for parameter, grad in set_aside.items():
            parameter.grad = grad
        return loss
