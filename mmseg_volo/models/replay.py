"""CUDA graphs. On a few images a GPU finishes each kernel before Python has launched the next.

A call that comes three times in a row is recorded, and replayed from then on. A recording reads the
weights where they lie, so it follows training; a changed setting or tensor makes another call.
"""

import logging
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.logging import print_log
from torch import Tensor, nn
from torch.func import functional_call

from mmseg_volo.layers.forms import everything_is_observed, is_observed
from mmseg_volo.ops.backend import chosen_backend, tracing
from mmseg_volo.ops.cpu.memory import live_constants
from mmseg_volo_lite.errors import UserError

_MOST_PIXELS = 2**22  # more keep a GPU busy without help
_MOST_RECORDINGS = 4  # for one model; each holds the memory of its pass
_REHEARSALS = 2  # eager calls before a recording; they set up the thread's libraries and caches
# Other modules might choose their steps by their input's values, which a recording cannot.
_RECORDABLE = (
    *("mmseg_volo.", "torch.nn.", "mmcv.cnn.", "mmengine.model.", "mmengine.utils.dl_utils."),
    *("mmseg.models.decode_heads.psp_head", "mmseg.models.losses."),
)
_SETTINGS = (int, float, str, tuple, np.generic)


def _is_recordable(module: Any) -> bool:
    if is_observed(module) or module._compiled_call_impl or vars(module).get("with_cp"):
        return False
    counting = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    if counting and (isinstance(module, nn.SyncBatchNorm) or module.momentum is None):
        return False  # it waits for other ranks, or reads its count of batches back
    return type(module).__module__.startswith(_RECORDABLE)


def _describe(parts: Sequence[nn.Module]) -> tuple[list, list[Tensor]] | None:
    """All that decides what these modules do, and their trained tensors; None if unrecordable."""
    if everything_is_observed():
        return None
    facts: list[Any] = []
    trained: dict[int, Tensor] = {}  # by identity, since modules can share one
    modules: list[Any] = list(parts)
    for module in modules:  # the list grows by each one's children
        if not _is_recordable(module):
            return None
        own = vars(module)
        facts.append(type(module))
        for value in own.values():
            if isinstance(value, _SETTINGS):
                facts.append(value)
            elif type(value) is list:
                facts.append([item for item in value if isinstance(item, _SETTINGS)])
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                facts += tensor.data_ptr(), tensor.requires_grad
                if tensor.requires_grad:
                    trained[id(tensor)] = tensor
        modules += [child for child in own["_modules"].values() if child is not None]
    return facts, list(trained.values())


def _circumstances(x: Tensor) -> tuple:
    """All outside the modules that a recording depends on: the input and PyTorch's modes."""
    cudnn: Any = torch.backends.cudnn
    return (
        (x.shape, x.dtype, x.device, torch.cuda.current_stream(x.device), chosen_backend()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        (torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic),
    )


def _leaves_under(out: Tensor) -> set[int]:
    """The ids of the tensors that a gradient of `out` reaches."""
    nodes: list[Any] = [out.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= new
        nodes += new
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


class _Recording:
    """A forward pass and, if any tensor is trained, its backward pass."""

    def __init__(self, parts: Sequence[nn.Module], x: Tensor, trained: list[Tensor]) -> None:
        self.input = x.clone()
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # A weak reference to the autograd node whose backward pass still needs the activations.
        self.waiting: Any = lambda: None
        chain = nn.Sequential(*parts)
        # The same memory under other names, which no autograd node on another stream knows.
        aliases: dict[int, Tensor] = {
            id(tensor): nn.Parameter(tensor.detach()) for tensor in trained
        }
        named = {name: aliases[id(p)] for name, p in chain.named_parameters() if id(p) in aliases}
        half = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")
        record = partial(
            torch.cuda.graph,
            stream=torch.cuda.Stream(),
            capture_error_mode="thread_local",  # a loader's thread may pin memory meanwhile
        )
        # Autocast's cache would hand over copies of the weights that were made outside.
        with torch.autocast("cuda", *half, cache_enabled=False), record(self.forward):
            result = functional_call(chain, named, self.input)
        self.single = isinstance(result, Tensor)
        outputs = [result] if self.single else list(result)
        self.outputs = [out.detach() for out in outputs]
        self.live = [bool(trained) and out.requires_grad for out in outputs]
        if ends := [out for out, live in zip(outputs, self.live) if live]:
            self.upstream = [torch.empty_like(out) for out in ends]
            leaves = [aliases[id(tensor)] for tensor in trained]
            # For each output, the places in `trained` that its gradient reaches.
            self.reached = []
            for ids in map(_leaves_under, ends):
                self.reached.append({place for place, leaf in enumerate(leaves) if id(leaf) in ids})
            with torch.autocast("cuda", enabled=False), record(self.backward, self.forward.pool()):
                grads = torch.autograd.grad(ends, leaves, self.upstream, allow_unused=True)
                # Made contiguous in the graph, or each would be copied on its own outside it.
                self.grads = [None if grad is None else grad.contiguous() for grad in grads]
        self.constants = live_constants()


class _Replay(torch.autograd.Function):
    """A recording as one autograd node, from the input and trained tensors to its outputs."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, x: Tensor, *trained: Tensor) -> Any:
        recording.input.copy_(x)
        recording.forward.replay()
        outputs = tuple(out.clone() for out in recording.outputs)
        ctx.mark_non_differentiable(*[o for o, live in zip(outputs, recording.live) if not live])
        ctx.recording = recording
        if any(recording.live):
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(*trained)
            recording.waiting = weakref.ref(ctx)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording.waiting() is not ctx:
            raise UserError(
                "A step replayed as a CUDA graph allows one backward pass. Sum the losses first, "
                "or set MMSEG_VOLO_BACKEND=torch."
            )
        recording.waiting = lambda: None
        count = len(ctx.saved_tensors)  # autograd objects here if one has changed since forward
        given = (grad for grad, live in zip(upstream, recording.live) if live)
        reached: set[int] = set()  # the others get no gradient, so that they do not decay either
        for target, grad, leaves in zip(recording.upstream, given, recording.reached):
            if grad is None:
                target.zero_()
            else:
                target.copy_(grad)
                reached |= leaves
        recording.backward.replay()
        grads = {i: recording.grads[i] for i in reached if recording.grads[i] is not None}
        # The next replay overwrites them. Multiplying by one copies all in a few launches.
        copies = torch._foreach_mul(list(grads.values()), 1) if grads else []
        by_place = dict(zip(grads, copies))
        return None, None, *(by_place.get(place) for place in range(count))


class _Streak(threading.local):
    """The call that this thread finished last, and how many times in a row."""

    call: tuple = ()
    length = 0

    def extend(self, call: tuple) -> None:
        self.length = self.length + 1 if call == self.call else 1
        self.call = call


class _History:
    """One model's recordings, the most recently used last."""

    def __init__(self) -> None:
        self.recordings: list[tuple[tuple, _Recording]] = []
        self.streak = _Streak()
        self.calls_since_recording = 0
        self.peak_bytes = 0  # our own, since MMEngine's logger resets PyTorch's
        self.stays_eager = torch.version.hip is not None  # ROCm's graphs are untested

    def find(self, call: tuple) -> _Recording | None:
        """The recording of this call, if there is one. It becomes the most recently used."""
        self.calls_since_recording += 1
        for index, (known, recording) in enumerate(self.recordings):
            if known == call:
                self.recordings.append(self.recordings.pop(index))
                return recording
        return None

    def note_peak(self, device: torch.device) -> None:
        self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated(device))

    def note_peaks_of_pass(self, outputs: Any, device: torch.device) -> None:
        """Note the peak memory now, and again when backward comes back from the loss.

        The next call would be too late: MMEngine's logger resets the peak before it.
        """
        self.note_peak(device)
        last = outputs if isinstance(outputs, Tensor) else outputs[-1]
        if last.requires_grad:
            last.register_hook(lambda _: self.note_peak(device))

    def should_record(self, call: tuple, device: torch.device) -> bool:
        """Whether this call has been rehearsed, and there is a place and GPU memory for it."""
        rehearsed = self.streak.length >= _REHEARSALS and self.streak.call == call
        # Recording costs a few calls' time, so a full list changes only now and then.
        room = len(self.recordings) < _MOST_RECORDINGS or self.calls_since_recording > 100
        if self.stays_eager or not (rehearsed and room):
            return False
        self.note_peak(device)
        return torch.cuda.mem_get_info()[0] > 2 * self.peak_bytes

    def record(
        self, call: tuple, parts: Sequence[nn.Module], x: Tensor, trained: list[Tensor]
    ) -> _Recording | None:
        """None if the capture fails; the model is then never recorded again."""
        try:
            # A capture that fails as it ends would leave its own stream current.
            with torch.cuda.stream(torch.cuda.current_stream(x.device)):
                recording = _Recording(parts, x, trained)
        except RuntimeError as error:
            self.stays_eager = True
            message = f"Recording a CUDA graph failed, so the model runs without: {error}"
            print_log(message, "current", logging.WARNING)
            return None
        self.recordings = [*self.recordings, (call, recording)][-_MOST_RECORDINGS:]
        self.calls_since_recording = 0
        return recording


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _may_replay(x: Tensor) -> bool:
    return (
        x.is_cuda
        and not (tracing() or x.requires_grad)
        and x.numel() // x.shape[1] <= _MOST_PIXELS
        and chosen_backend() != "torch"
        and not (torch.cuda.is_current_stream_capturing() or torch.is_anomaly_enabled())
    )


def _run(parts: Sequence[nn.Module], x: Any) -> Any:
    for part in parts:
        x = part(x)
    return x


def run_or_replay(parts: Sequence[nn.Module], x: Tensor) -> Any:
    """Pass (B, C, H, W) images through these modules in order, or replay a recording of that."""
    description = _describe(parts) if _may_replay(x) else None
    if description is None:
        return _run(parts, x)
    facts, trained = description
    trained = trained if torch.is_grad_enabled() else []
    with _lock, torch.cuda.device(x.device):
        if (history := _histories.get(parts[0])) is None:
            history = _histories[parts[0]] = _History()
        call = (_circumstances(x), facts)
        recording = history.find(call)
        if not recording and history.should_record(call, x.device):
            recording = history.record(call, parts, x, trained)
        if recording and recording.waiting() is None:
            outputs = _Replay.apply(recording, x, *trained)
            history.streak.extend(call)
            return outputs[0] if recording.single else outputs
    outputs = _run(parts, x)
    history.streak.extend(call)
    if not history.stays_eager:
        history.note_peaks_of_pass(outputs, x.device)
    return outputs
