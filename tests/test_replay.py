"""Replay's bookkeeping, on a CPU: a stand-in for CUDA graphs repeats operators on fixed memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.baseline import build
from mmseg_volo import UserError
from mmseg_volo.backbones import VOLO
from mmseg_volo.heads import FusedUPerHead
from mmseg_volo.models import replay
from mmseg_volo.ops import backend
from mmseg_volo.ops.cpu import prepared
from mmseg_volo.recipes.loading import load_config
from tests.judging import distance


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            memory = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs or {}, result))
            self.calls.append((op, *memory))
        return result

    def pool(self):
        return None

    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@contextmanager
def capturing(graph, pool=None, **options):
    with graph:
        yield


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_gpu.py uses real graphs")
    for name, fake in dict(
        CUDAGraph=Graph,
        graph=capturing,
        Stream=object,
        device=nullcontext,
        current_stream=str,
        mem_get_info=lambda: (1, 1),
        max_memory_allocated=lambda device: 0,
    ).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(replay, "_may_replay", lambda x: True)
    monkeypatch.setattr(backend, "_operators_are_intercepted", lambda: False)  # by the stand-in
    monkeypatch.setattr(prepared, "_content_of", lambda x: None)  # a GPU keeps no prepared weights
    monkeypatch.setattr(Graph, "replays", 0)


def images():
    return torch.randn(2, 3, 32, 48)


def recorded(model):
    """The model with a recording, and a twin without."""
    for _ in range(3):
        outputs = replay.run_or_replay([model], images())
        sum(out.sum() for out in outputs).backward()
    assert Graph.replays == 2
    model.zero_grad()
    return model, deepcopy(model)


def small_volo():
    return VOLO("pico", norm_eval=True).train()


def assert_same_gradients(model, twin, loss):
    x, before = images(), Graph.replays
    loss(replay.run_or_replay([model], x)).backward()
    loss(twin(x)).backward()
    for (name, own), other in zip(model.named_parameters(), twin.parameters()):
        assert (own.grad is None) == (other.grad is None), name
        assert own.grad is None or distance(own.grad, other.grad) < 1e-4, name
    return Graph.replays - before


def test_stages_past_the_used_map_get_no_gradient():
    assert assert_same_gradients(*recorded(small_volo()), lambda maps: maps[1].square().sum()) == 2


def test_a_shared_weight_gets_its_gradient_once():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 1))
    model[2].weight = model[0].weight
    assert assert_same_gradients(*recorded(model), lambda out: out.square().sum()) == 2


def test_a_weight_changed_before_backward_is_an_error():
    model, _ = recorded(small_volo())
    loss = replay.run_or_replay([model], images())[3].sum()
    torch.nn.init.zeros_(model.pos_embed)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_second_backward_pass_is_refused():
    loss = replay.run_or_replay([recorded(small_volo())[0]], images())[3].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(UserError, match="one backward"):
        loss.backward()


def test_a_global_hook_ends_replay():
    models = recorded(small_volo())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert assert_same_gradients(*models, lambda maps: maps[3].square().sum()) == 0


def test_a_heads_settings_decide_whether_and_as_what_it_is_recorded():
    settings = load_config("volo_upernet_ade20k").model.decode_head
    head = FusedUPerHead(**{key: value for key, value in settings.items() if key != "type"})
    assert replay._describe([head.train()]) is None  # SyncBN
    before = replay._describe([head.eval()])[0]
    head.in_index.reverse()
    assert replay._describe([head])[0] != before


@torch.no_grad()
def test_predictions_are_replayed_and_follow_the_weights():
    model = build("demo").eval()
    for _ in range(5):
        model.backbone.norm2.weight.mul_(1.1)
        got = model(x := images())
        assert distance(got, model.decode_head(model.backbone(x))) < 1e-5
    assert Graph.replays == 3


def small_layer():
    return nn.Conv2d(3, 3, 1).requires_grad_(False)


def call(model, times=1):
    for _ in range(times):
        x = images()
        assert distance(replay.run_or_replay([model], x), model(x)) < 1e-6


@pytest.mark.parametrize("peak_in", ["forward", "loss"])
def test_a_nearly_full_card_records_nothing_though_the_logger_resets_the_peak(peak_in, monkeypatch):
    model, peak = nn.Conv2d(3, 3, 1), [0]
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: peak[0])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (30, 100))
    for step in range(5):
        peak[0] = 70 if peak_in == "forward" and step == 0 else 1
        out = replay.run_or_replay([model], images())
        peak[0] = 70 if peak_in == "loss" else 1
        out.sum().backward()
    assert Graph.replays == 0


def test_a_thread_records_only_what_it_has_run_itself():
    call(model := small_layer(), 2)
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(call, model, 2).result()
        assert Graph.replays == 0
        other_thread.submit(call, model).result()
    assert Graph.replays == 1


def test_calls_that_failed_do_not_count(monkeypatch):
    model = small_layer()
    with monkeypatch.context() as patch:
        patch.setattr(nn.functional, "conv2d", lambda *_: 1 / 0)
        for _ in range(3):
            with pytest.raises(ZeroDivisionError):
                call(model)
    call(model, 2)
    assert Graph.replays == 0


def test_a_failed_capture_is_not_tried_again(monkeypatch):
    attempts = []

    def failing(graph, **options):
        attempts.append(graph)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", failing)
    call(small_layer(), 8)
    assert (len(attempts), Graph.replays) == (1, 0)


def test_nothing_is_recorded_on_rocm(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    call(small_layer(), 5)
    assert Graph.replays == 0
