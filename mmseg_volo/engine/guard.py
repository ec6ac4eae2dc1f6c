"""An optimiser wrapper that a non-finite value cannot get through."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from mmseg_volo.models.acceleration import autocast, half_dtype
from mmseg_volo_lite.errors import UserError, listing

_SCALING = dict(init_scale=2.0**12, growth_factor=2.0, backoff_factor=0.5, growth_interval=2000)


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Skips a step, and restores BatchNorm's statistics, if any rank has met a NaN.

    The decision is taken on the device, so that a GPU never waits for the host. An iteration may
    take several passes, each a call of the model's `train_step`; the loop says which is the last.

    Args:
        dtype: compute training steps in "bfloat16" or "float16"; True picks one.
        loss_scale: for float16, as `AmpOptimWrapper` takes it.
    """

    dtype: bool | str | None = None
    loss_scale: Any = "dynamic"
    is_last_pass = True
    pass_weight = 1.0

    def __init__(
        self, *args: Any, dtype: bool | str | None = None, loss_scale: Any = "dynamic", **stock: Any
    ) -> None:
        super().__init__(*args, **stock)
        self.dtype, self.loss_scale = dtype, loss_scale

    def watch(self, model: nn.Module, amp: bool | str | None) -> None:
        """Get ready to train `model`. `amp` is the config's, and serves if `dtype` is not set."""
        self.device, self.amp = next(model.parameters()).device, self.dtype or amp
        self.scales_loss = half_dtype(self.amp, self.device) == torch.float16
        self.scaling = self._read_loss_scale()
        first_scale = self.scaling["init_scale"] if self.scales_loss else 1.0
        self.scale = torch.tensor(float(first_scale), device=self.device)
        self.clean_steps = torch.zeros_like(self.scale)
        norms = (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]
        self._clean_statistics: list[Tensor] | None = None
        self._loss_sum = torch.zeros_like(self.scale)
        self.findings: dict[str, Tensor] = {}  # of the last step: `skipped`, perhaps `grad_norm`

    def _read_loss_scale(self) -> dict[str, float]:
        if isinstance(self.loss_scale, int | float):
            return _SCALING | dict(init_scale=self.loss_scale, growth_factor=1, backoff_factor=1)
        own = {} if self.loss_scale == "dynamic" else self.loss_scale
        if not isinstance(own, dict) or own.keys() - _SCALING.keys():
            raise UserError(
                f"optim_wrapper.loss_scale={self.loss_scale!r} must be 'dynamic', a number, or a "
                f"dict of {listing(list(_SCALING))}."
            )
        return _SCALING | own

    def begin_pass(self, weight: float, is_last: bool) -> None:
        """Call before each `train_step`. `weight` is the factor of that pass's loss."""
        self.pass_weight, self.is_last_pass = weight, is_last
        if self._clean_statistics is None:
            self._clean_statistics = [buffer.clone() for buffer in self.statistics]

    def discard(self) -> None:
        """Forget the passes since the last step."""
        self.optimizer.zero_grad()
        self._settle_statistics(torch.ones_like(self.scale, dtype=torch.bool))

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no step has used yet."""
        return self._clean_statistics is not None

    def should_update(self) -> bool:
        return self.is_last_pass and super().should_update()

    def should_sync(self) -> bool:
        return self.is_last_pass and super().should_sync()

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), autocast(self.amp, self.device):
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        self._loss_sum = self._loss_sum + loss.detach().float()
        (loss * self.pass_weight * self.scale).backward(**options)
        self._inner_count += self.is_last_pass

    def zero_grad(self, **options: Any) -> None:
        if self.is_last_pass:
            super().zero_grad(**options)

    def step(self, **options: Any) -> None:
        """After the last pass: step, unless any rank's loss, gradient or statistic is bad."""
        if not self.is_last_pass:
            return
        groups = self.optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.grad is not None]
        gradients = [p.grad for p in trained]
        if self.scales_loss:
            torch._foreach_div_(gradients, self.scale)
        floats = [buffer for buffer in self.statistics if buffer.is_floating_point()]
        sizes = (
            nn.utils.get_total_norm(tensors).to(self.device) for tensors in (floats, gradients)
        )
        faults = (~(self._loss_sum + sum(sizes)).isfinite()).float()
        all_reduce(faults)
        skip = faults > 0
        self.findings = dict(skipped=skip.float())
        # The stock wrapper would read the clipped norm back at once.
        if self.clip_grad_kwargs and trained:
            norm = self.clip_func(trained, **self.clip_grad_kwargs)
            self.findings |= {} if norm is None else {self.grad_name: norm}
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = skip.float()  # how `GradScaler` tells a fused one to skip
            self.optimizer.step(**options)
        elif not skip:
            self.optimizer.step(**options)
        self._settle_statistics(skip)
        if self.scales_loss:
            self._update_scale(skip)

    def _settle_statistics(self, skip: Tensor) -> None:
        for buffer, clean in zip(self.statistics, self._clean_statistics or []):
            torch.where(skip, clean, buffer, out=buffer)
        self._clean_statistics, self._loss_sum = None, torch.zeros_like(self.scale)

    def _update_scale(self, skip: Tensor) -> None:
        self.clean_steps = (self.clean_steps + 1) * ~skip
        grown = self.clean_steps == self.scaling["growth_interval"]
        factor = torch.where(grown, self.scaling["growth_factor"], 1.0)
        self.scale = self.scale * torch.where(skip, self.scaling["backoff_factor"], factor)
        self.clean_steps *= ~grown

    def scale_state(self) -> dict[str, float]:
        """Float16's loss scale, for a checkpoint."""
        return dict(
            scale=self.scale.item(), clean_steps=self.clean_steps.item(), scaled=self.scales_loss
        )

    def load_scale_state(self, state: dict[str, float]) -> None:
        """Restore `scale_state`, if both that run and this one scale their loss."""
        if self.scales_loss and state["scaled"]:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])


def guarded(wrapper: Any) -> GuardedOptimWrapper:
    """The same wrapper, with the guards slipped in below the methods of a user's subclass."""
    kind = type(wrapper)
    stock_bases = [base for base in kind.__mro__ if base.__module__.startswith("mmengine.")]
    if stock_bases[:1] != [OptimWrapper] or issubclass(kind, AmpOptimWrapper):
        raise UserError(
            f"optim_wrapper is a {kind.__name__}, but must be an OptimWrapper, an AmpOptimWrapper "
            "under `mmseg-volo train`, or a subclass of OptimWrapper."
        )
    if not isinstance(wrapper, GuardedOptimWrapper):
        bases = (GuardedOptimWrapper,) if kind is OptimWrapper else (kind, GuardedOptimWrapper)
        wrapper.__class__ = type(kind.__name__, bases, {})
        # Under the stock Runner, schedulers have already wrapped the unguarded `step`.
        vars(wrapper).pop("step", None)
    return wrapper
