"""The recipes' learning rate, and optimisers with few, fused parameter groups."""

from typing import Any

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS
from torch import nn

from mmseg_volo.backbones.base import Backbone, Block
from mmseg_volo_lite.errors import UserError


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
        return self._rates_at(self.last_step)

    def move_to(self, step: float) -> None:
        """Set the rates of any point in the schedule, for a loop that follows the clock."""
        for group, rate in zip(self.optimizer.param_groups, self._rates_at(step)):
            group["lr"] = rate

    def _rates_at(self, step: float) -> list[float]:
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
    """The stock constructor makes one group per tensor, and so one kernel launch per tensor.

    `paramwise_cfg` also takes `backbone_lr_mult`, which leaves the stock rules for decay in force.
    """

    optimizer_cfg: dict

    def __call__(self, model: nn.Module) -> Any:
        if self.optimizer_cfg["type"] in ("Adam", "AdamW") and not (
            self.optimizer_cfg.keys() & {"foreach", "differentiable"}
        ):
            self.optimizer_cfg = {"fused": True, **self.optimizer_cfg}
        return super().__call__(model)

    def add_params(self, params: list, module: nn.Module, prefix: str = "", **rest: Any) -> None:
        super().add_params(params, module, prefix, **rest)
        if prefix:
            return
        groups: dict[str, dict] = {}
        slower = self.paramwise_cfg.get("backbone_lr_mult", 1)
        of_backbone = set(module.get_submodule("backbone").parameters()) if slower != 1 else set()
        for group in params:
            tensors: list[torch.Tensor] = group.pop("params")
            if tensors[0] in of_backbone:
                group["lr"] = slower * group.get("lr", self.base_lr)
            settings = {k: v for k, v in group.items() if not k.endswith("_mult")}
            merged = groups.setdefault(repr(sorted(settings.items())), dict(settings, params=[]))
            merged["params"] += tensors
        params[:] = groups.values()


def _layer_numbers(backbone: Backbone, by_stage: bool, layers: int) -> dict[nn.Parameter, int]:
    """0 for the stem, and from 1 to `layers` for the blocks or the stages, spread evenly."""
    stem, *stages = backbone.parts()
    total = 4 if by_stage else sum(isinstance(module, Block) for module in backbone.modules())
    numbers: dict[nn.Parameter, int] = {}
    blocks_before = 0
    for stage, members in enumerate(stages, 1):
        blocks = [m for x in members if isinstance(x, nn.Module) for m in x.modules()]
        blocks = [module for module in blocks if isinstance(module, Block)]
        depth = blocks_before + 1  # what feeds a stage goes with its first block
        for member in members:
            own = [member] if isinstance(member, nn.Parameter) else list(member.parameters())
            numbers |= dict.fromkeys(own, stage if by_stage else depth)
            if isinstance(member, nn.Module) and blocks[0] in member.modules():
                depth = blocks_before + len(blocks)
        for block in blocks:
            blocks_before += 1
            numbers |= dict.fromkeys(block.parameters(), stage if by_stage else blocks_before)
    numbers = {parameter: -(-depth * layers // total) for parameter, depth in numbers.items()}
    first = [p for member in stem if isinstance(member, nn.Module) for p in member.parameters()]
    return numbers | dict.fromkeys([*first, *backbone.parameters(recurse=False)], 0)


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayConstructor(MergedGroupsConstructor):
    """MMSegmentation's `LearningRateDecayOptimizerConstructor`, for VOLO and TransNeXt.

    The heads learn at the full rate, and each of `num_layers` layers below them, then the stem,
    at `decay_rate` times the one above. Vectors have no weight decay.
    """

    def add_params(self, params: list, module: nn.Module, prefix: str = "", **rest: Any) -> None:
        settings = {"decay_type": "layer_wise", **self.paramwise_cfg}
        is_complete = settings.keys() == {"decay_type", "decay_rate", "num_layers"}
        if not is_complete or settings["decay_type"] not in ("layer_wise", "stage_wise"):
            raise UserError(
                "For layer-wise decay, paramwise_cfg takes only decay_rate, num_layers and a "
                f"decay_type of 'layer_wise' or 'stage_wise', but it is {settings}. "
                "Add _delete_=True to drop inherited keys."
            )
        top, by_stage = settings["num_layers"] + 1, settings["decay_type"] == "stage_wise"
        backbone: Any = module.backbone
        numbers = _layer_numbers(backbone, by_stage, settings["num_layers"])
        groups: dict[tuple, dict] = {}
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                rate = self.base_lr * settings["decay_rate"] ** (top - numbers.get(parameter, top))
                is_vector = parameter.ndim == 1 or name.endswith(".bias")
                decay = 0.0 if is_vector else self.base_wd or 0.0
                group = groups.setdefault(
                    (rate, decay), dict(lr=rate, weight_decay=decay, params=[])
                )
                group["params"].append(parameter)
        params += groups.values()
