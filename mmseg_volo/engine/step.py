"""One optimiser step, which a non-finite value cannot get through."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from mmengine.dist import all_reduce, get_world_size
from mmengine.model import is_model_wrapper
from torch import Tensor, nn

from mmseg_volo.acceleration import autocast, half_dtype

_GROWTH_INTERVAL = 2000  # clean steps before float16's loss scale doubles


def unwrapped(model: nn.Module) -> Any:
    return model.module if is_model_wrapper(model) else model


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


class Outcome:
    """A step's logged values. They travel to the host without making it wait."""

    def __init__(self, names: Sequence[str], values: Tensor) -> None:
        self._names, self._values = names, values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> dict[str, float]:
        if self._arrived:
            self._arrived.synchronize()
        return dict(zip(self._names, self._values.tolist()))


class GuardedStep:
    """Accumulates gradients, and undoes or skips everything if any rank meets a NaN.

    The decision is taken on the device, so that a GPU never waits for the host.
    """

    def __init__(self, model: nn.Module, optim_wrapper: Any, amp: bool | str | None) -> None:
        self.model, self.module, self.wrapper = model, unwrapped(model), optim_wrapper
        self.device, self.amp = device_of(model), amp
        self.scales_loss = half_dtype(amp, self.device) == torch.float16
        self.scale = torch.tensor(2.0**12 if self.scales_loss else 1.0, device=self.device)
        self.clean_steps = torch.zeros_like(self.scale)
        # The stock wrapper would read the clipped norm back at once.
        self.clipping, optim_wrapper.clip_grad_kwargs = optim_wrapper.clip_grad_kwargs, None
        norms = (m for m in self.module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]
        self.parameters = list(self.module.parameters())

    def _accumulate(self, batch: dict, weight: float, last: bool) -> dict[str, Tensor]:
        with nullcontext() if last or self.model is self.module else self.model.no_sync():  # type: ignore[operator]
            for sample in batch["data_samples"] if self.device.type == "cuda" else ():
                labels = sample.gt_sem_seg  # the loader pins only the tensors that it can see
                labels.data = labels.data.pin_memory().to(self.device, non_blocking=True)
            with autocast(self.amp, self.device):
                data = self.module.data_preprocessor(batch, True)
                loss, logged = self.module.parse_losses(self.model(**data, mode="loss"))
            (loss * weight * self.scale).backward()
        return {name: value.detach().float() * weight for name, value in logged.items()}

    def trial(self, batch: dict) -> None:
        """A forward and backward pass that leaves no trace."""
        before = [buffer.clone() for buffer in self.statistics]
        self._accumulate(batch, 1.0, last=False)
        self.wrapper.zero_grad()
        for buffer, old in zip(self.statistics, before):
            buffer.copy_(old)

    def __call__(
        self, batches: Sequence[dict], weights: Sequence[float], stop: Callable[[], int]
    ) -> Outcome:
        """`stop()` is this rank's wish to end the run; the outcome says whether any has one."""
        before = [buffer.clone() for buffer in self.statistics]
        passes = [
            self._accumulate(batch, weight, last=index == len(batches) - 1)
            for index, (batch, weight) in enumerate(zip(batches, weights))
        ]
        logged = torch.stack([torch.stack(list(values.values())) for values in passes]).sum(0)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if self.scales_loss:
            torch._foreach_div_(gradients, self.scale)
        floats = [buffer for buffer in self.statistics if buffer.is_floating_point()]
        own_fault = ~(logged[0] + nn.utils.get_total_norm(floats).to(self.device)).isfinite()
        faults = own_fault | ~nn.utils.get_total_norm(gradients).isfinite()
        shared = torch.cat(
            [logged / get_world_size(), torch.stack([faults.float(), logged.new_full((), stop())])]
        )
        all_reduce(shared)
        self._finish(shared[-2] > 0, before)
        return Outcome([*passes[0], "skipped", "stop"], shared)

    def _finish(self, skip: Tensor, statistics: list[Tensor]) -> None:
        if self.clipping:
            self.wrapper.clip_func(self.parameters, **self.clipping)
        optimizer = self.wrapper.optimizer
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.found_inf = skip.float()  # how `GradScaler` tells a fused optimiser to skip
            self.wrapper.step()
        elif not skip:
            self.wrapper.step()
        self.wrapper.zero_grad()
        for buffer, old in zip(self.statistics, statistics):
            torch.where(skip, old, buffer, out=buffer)
        if self.scales_loss:
            self.clean_steps = (self.clean_steps + 1) * ~skip
            grown = self.clean_steps == _GROWTH_INTERVAL
            self.scale = self.scale * (1 + grown.float() - 0.5 * skip)
            self.clean_steps *= ~grown

    def state_dict(self) -> dict[str, float]:
        return dict(
            scale=self.scale.item(), clean_steps=self.clean_steps.item(), scaled=self.scales_loss
        )

    def load_state_dict(self, state: dict[str, float]) -> None:
        if self.scales_loss and state["scaled"]:
            self.scale.fill_(state["scale"])
            self.clean_steps.fill_(state["clean_steps"])
