"""CUDA graphs. On a few images a GPU finishes each kernel before Python has launched the next.

A call that comes three times in a row is recorded, and replayed from then on. A recording reads the
weights where they lie, so it follows training; any other change to the modules makes another call.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from mmseg_volo.errors import UserError
from mmseg_volo.ops.backend import chosen_backend, exporting
from mmseg_volo.ops.memory import live_constants

_MOST_PIXELS = 2**22  # more keep a GPU busy without help
_MOST_RECORDINGS = 4  # for one model; each holds the memory of its pass
_REPEATS = 3
# Other modules might choose their steps by their input's values, which a recording cannot.
_RECORDABLE = (
    *("mmseg_volo.", "torch.nn.", "mmcv.cnn.", "mmengine.model."),
    *("mmseg.models.decode_heads.psp_head", "mmseg.models.losses."),
)
_SETTINGS = {bool, int, float, str, tuple}


def _describe(parts: Sequence[nn.Module]) -> tuple[list, list[Tensor]] | None:
    """All that decides what these modules do, and their trained tensors; None if unrecordable."""
    facts: list[Any] = []
    trained: list[Tensor] = []
    modules: list[Any] = list(parts)
    for module in modules:
        own, kind = vars(module), type(module)
        hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"]
        if hooks or "forward" in own or own.get("with_cp") or own.get("_compiled_call_impl"):
            return None
        if kind is nn.SyncBatchNorm and module.training:
            return None
        if not kind.__module__.startswith(_RECORDABLE):
            return None
        facts += [kind, *[value for value in own.values() if type(value) in _SETTINGS]]
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if tensor is not None:
                facts += tensor.data_ptr(), tensor.requires_grad
                if tensor.requires_grad:
                    trained.append(tensor)
        modules += [child for child in own["_modules"].values() if child is not None]
    return facts, trained


def _circumstances(x: Tensor) -> tuple:
    cudnn: Any = torch.backends.cudnn
    return (
        (x.shape, x.dtype, x.device, torch.cuda.current_stream(x.device), chosen_backend()),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        (torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),
        (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic),
    )


def _copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_mul(list(tensors), 1)


class _Recording:
    """A forward pass and, if any tensor is trained, its backward pass."""

    def __init__(self, parts: Sequence[nn.Module], x: Tensor, trained: list[Tensor]) -> None:
        self.input, self.forward, self.backward = x.clone(), *(torch.cuda.CUDAGraph() for _ in "fb")
        self.waiting: Any = lambda: None  # the autograd node whose activations are in place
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
            with torch.autocast("cuda", enabled=False), record(self.backward, self.forward.pool()):
                grads = torch.autograd.grad(ends, leaves, self.upstream, allow_unused=True)
                # Or each would be copied on its own, outside the graph.
                self.grads = [None if grad is None else grad.contiguous() for grad in grads]
        self.constants = live_constants()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, x: Tensor, *trained: Tensor) -> Any:
        recording.input.copy_(x)
        recording.forward.replay()
        outputs = tuple(out.clone() for out in recording.outputs)
        ctx.mark_non_differentiable(*[o for o, live in zip(outputs, recording.live) if not live])
        ctx.recording = recording
        if any(recording.live):
            recording.waiting = weakref.ref(ctx)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording.waiting() is not ctx:
            raise UserError(
                "A step replayed as a CUDA graph allows one backward pass. Sum the losses first, "
                "or set MMSEG_VOLO_BACKEND=torch."
            )
        recording.waiting = lambda: None
        given = (grad for grad, live in zip(upstream, recording.live) if live)
        for target, grad in zip(recording.upstream, given):
            target.copy_(grad)
        recording.backward.replay()
        copies = iter(_copies([grad for grad in recording.grads if grad is not None]))
        return None, None, *(None if grad is None else next(copies) for grad in recording.grads)


class _History:
    """One model's recordings, the most recently used last."""

    def __init__(self) -> None:
        self.recordings: list[tuple[tuple, _Recording]] = []
        self.last: tuple = ()
        self.repeats = self.calls_since_recording = 0

    def find(self, call: tuple) -> _Recording | None:
        self.repeats, self.last = self.repeats + 1 if call == self.last else 1, call
        self.calls_since_recording += 1
        for index, (known, recording) in enumerate(self.recordings):
            if known == call:
                self.recordings.append(self.recordings.pop(index))
                return recording
        return None

    def should_record(self) -> bool:
        # Recording costs a few calls' time, so a full list changes only now and then.
        room = len(self.recordings) < _MOST_RECORDINGS or self.calls_since_recording > 100
        return (
            room
            and self.repeats >= _REPEATS
            and torch.cuda.mem_get_info()[0] > 2 * torch.cuda.max_memory_allocated()
        )

    def add(self, call: tuple, recording: _Recording) -> _Recording:
        self.recordings = [*self.recordings, (call, recording)][-_MOST_RECORDINGS:]
        self.calls_since_recording = 0
        return recording


_histories: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _may_replay(x: Tensor) -> bool:
    return (
        x.is_cuda
        and not (torch.compiler.is_compiling() or exporting() or x.requires_grad)
        and x.numel() // x.shape[1] <= _MOST_PIXELS
        and chosen_backend() != "torch"
        and not (torch.cuda.is_current_stream_capturing() or torch.is_anomaly_enabled())
    )


def run_in_turn(parts: Sequence[nn.Module], x: Tensor) -> Any:
    """Pass a batch of images through these modules, one after the other."""
    if _may_replay(x) and (description := _describe(parts)):
        facts, trained = description
        trained = trained if torch.is_grad_enabled() else []
        with _lock, torch.cuda.device(x.device):
            history = _histories.setdefault(parts[0], _History())
            recording = history.find(call := (_circumstances(x), facts))
            if not recording and history.should_record():
                recording = history.add(call, _Recording(parts, x, trained))
            if recording and recording.waiting() is None:
                outputs = _Replay.apply(recording, x, *trained)
                return outputs[0] if recording.single else outputs
    for part in parts:
        x = part(x)
    return x
