"""The recipes' learning rate, and optimisers with few, fused parameter groups."""

from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS
from torch import nn


@PARAM_SCHEDULERS.register_module()
class WarmupPolyLR(_ParamScheduler):
    """Polynomial decay counted from iteration 0, times a linear warm-up, as in MMCV 1.

    MMEngine's `LinearLR` followed by `PolyLR` starts the decay after the warm-up instead.
    """

    def __init__(
        self,
        optimizer: Any,
        end: int,
        warmup: int = 0,
        warmup_ratio: float = 1e-6,
        power: float = 1.0,
        eta_min: float = 0.0,
    ) -> None:
        self.warmup, self.warmup_ratio = warmup, warmup_ratio
        self.power, self.eta_min = power, eta_min
        super().__init__(optimizer, "lr", end=end, by_epoch=False)

    def _get_value(self) -> list[float]:
        step = self.last_step
        decay = (1 - step / self.end) ** self.power
        warm = 1 - (1 - step / self.warmup) * (1 - self.warmup_ratio) if step < self.warmup else 1
        return [((base - self.eta_min) * decay + self.eta_min) * warm for base in self.base_values]

    def load_state_dict(self, state_dict: dict) -> None:
        """Take the iteration alone, so that a resumed run follows its config."""
        self._global_step = self.last_step = min(state_dict["_global_step"], self.end - 1) - 1
        self.optimizer._global_step = 0  # or `step` warns that the optimiser has not stepped yet
        self.step()


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class MergedGroupsConstructor(DefaultOptimWrapperConstructor):
    """The stock constructor makes one group per tensor, and so one kernel launch per tensor."""

    optimizer_cfg: dict

    def __call__(self, model: nn.Module) -> Any:
        if self.optimizer_cfg["type"] in ("Adam", "AdamW") and "foreach" not in self.optimizer_cfg:
            self.optimizer_cfg = {"fused": True, **self.optimizer_cfg}
        return super().__call__(model)

    def add_params(self, params: list, module: nn.Module, prefix: str = "", **rest: Any) -> None:
        super().add_params(params, module, prefix, **rest)
        if prefix:
            return
        groups: dict[str, dict] = {}
        for group in params:
            tensors: list[torch.Tensor] = group.pop("params")
            settings = {k: v for k, v in group.items() if not k.endswith("_mult")}
            groups.setdefault(repr(sorted(settings.items())), dict(settings, params=[]))
            groups[repr(sorted(settings.items()))]["params"] += tensors
        params[:] = groups.values()
