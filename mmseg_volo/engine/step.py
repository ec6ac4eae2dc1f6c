"""One iteration: the model's own `train_step` for each pass, and what the ranks made of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce, get_world_size
from mmengine.model import is_model_wrapper
from torch import Tensor, nn

from mmseg_volo.engine.guard import GuardedOptimWrapper
from mmseg_volo.engine.signals import StopSignal
from mmseg_volo_lite.errors import UserError

_CPU_PIXELS_PER_PASS = 2**20


def unwrapped(model: nn.Module) -> Any:
    """The segmentor itself, without a wrapper for several ranks."""
    return model.module if is_model_wrapper(model) else model


def device_of(model: nn.Module) -> torch.device:
    """Where the model's weights are."""
    return next(model.parameters()).device


class Outcome:
    """An iteration's logged values. They travel to the host without making it wait."""

    def __init__(self, names: Sequence[str], values: Tensor) -> None:
        self._names, self._values = names, values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> dict[str, float]:
        """The values by name, once they have arrived."""
        if self._arrived:
            self._arrived.synchronize()
        return dict(zip(self._names, self._values.tolist()))


def samples_in(batch: Any) -> Sequence[Any]:
    """A collated batch's data samples."""
    if not isinstance(batch, Mapping) or "data_samples" not in batch:
        raise UserError(
            "A batch must hold `inputs` and `data_samples`. End the pipeline with PackSegInputs, "
            "and check the dataloader's collate_fn."
        )
    return batch["data_samples"]


class TrainStep:
    """Call it with a rank's batch and that batch's parts, as `BatchPlan.parts` gives them."""

    def __init__(self, model: Any, wrapper: GuardedOptimWrapper) -> None:
        self.model, self.wrapper, self.device = model, wrapper, device_of(model)

    def _pass(self, batch: dict, weight: float, is_last: bool) -> dict[str, Tensor]:
        for sample in samples_in(batch) if self.device.type == "cuda" else ():
            if labels := sample.get("gt_sem_seg"):  # the loader pins only the tensors that it sees
                labels.data = labels.data.pin_memory().to(self.device, non_blocking=True)
        self.wrapper.begin_pass(weight, is_last)
        logged = self.model.train_step(batch, optim_wrapper=self.wrapper)
        return {name: self._on_device(value) * weight for name, value in logged.items()}

    def _on_device(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self.device, torch.float32).reshape(())
        return torch.full((), float(value), device=self.device)

    def __call__(
        self, batch: dict, parts: Sequence[tuple[slice, float]], signal: StopSignal
    ) -> Outcome:
        """The outcome's `stop` says whether any rank has had a signal."""
        # Below zero if gradients are only accumulated, so that there is no step to skip.
        self.wrapper.findings = dict(skipped=self._on_device(-1))
        totals: dict[str, Tensor] = {}
        for index, (part, weight) in enumerate(parts):
            own = batch if len(parts) == 1 else {key: x[part] for key, x in batch.items()}
            for name, value in self._pass(own, weight, index == len(parts) - 1).items():
                totals[name] = totals[name] + value if name in totals else value
        # A checkpoint holds no gradients, so a stop waits for the step that uses them.
        stop = 0 if self.wrapper.is_accumulating else signal.number
        totals |= self.wrapper.findings | dict(stop=self._on_device(stop))
        shared = torch.stack(list(totals.values()))
        all_reduce(shared)
        return Outcome(list(totals), shared / get_world_size())

    def _peak_of_trial(self, batch: dict) -> int:
        """The memory that a forward and backward pass takes. It leaves no trace."""
        torch.cuda.reset_peak_memory_stats()
        try:
            self._pass(batch, 1.0, is_last=False)
        finally:
            self.wrapper.discard()
        return torch.cuda.max_memory_allocated()

    def fitting_batch(self, batch_of: Callable[[int], dict], wanted: int) -> int:
        """How many samples a device can take at once. `batch_of(n)` gives n of them to try."""
        if self.device.type != "cuda":
            size = getattr(unwrapped(self.model).data_preprocessor, "size", None) or (512, 512)
            return max(_CPU_PIXELS_PER_PASS // (size[0] * size[1]), 2)
        return self.probe_gpu(batch_of) if wanted > 1 else 1

    def probe_gpu(self, batch_of: Callable[[int], dict]) -> int:
        """The most samples that fit on every rank, estimated from passes with one and two."""
        first = self._peak_of_trial(batch_of(1))
        at_rest = torch.cuda.memory_allocated()
        # AdamW has yet to make its two moments, unless this run was resumed.
        weights = sum(p.nbytes for p in self.model.parameters())
        moments = 0 if self.wrapper.optimizer.state else 2 * weights
        room = 0.8 * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) - moments
        # A rank that ran out of memory would leave the others waiting in SyncBN's collectives.
        if not all(all_gather_object(first + (first - at_rest) < room)):
            return 1
        try:
            second = self._peak_of_trial(batch_of(2))
            per_sample = max(second - first, (first - at_rest) / 2, 1)
            most = max(1 + int((room - first) / per_sample), 1)
        except torch.OutOfMemoryError:
            most = 1
        return min(all_gather_object(most))
