"""Replay's bookkeeping, on a CPU: a stand-in for CUDA graphs repeats operators on fixed memory."""

from contextlib import contextmanager, nullcontext
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.baseline import build
from mmseg_volo import UserError, replay
from mmseg_volo.backbones import VOLO
from mmseg_volo.config import load_config
from mmseg_volo.heads import FusedUPerHead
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
        max_memory_allocated=int,
    ).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(replay, "_may_replay", lambda x: True)
    monkeypatch.setattr(Graph, "replays", 0)


def images():
    return torch.randn(2, 3, 32, 48)


def recorded(model):
    """The model with a recording, and a twin without."""
    for _ in range(3):
        outputs = replay.run_in_turn([model], images())
        sum(out.sum() for out in outputs).backward()
    assert Graph.replays == 2
    model.zero_grad()
    return model, deepcopy(model)


def small_volo():
    return VOLO("pico", norm_eval=True).train()


def assert_same_gradients(model, twin, loss):
    x, before = images(), Graph.replays
    loss(replay.run_in_turn([model], x)).backward()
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
    loss = replay.run_in_turn([model], images())[3].sum()
    torch.nn.init.zeros_(model.pos_embed)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_second_backward_pass_is_refused():
    loss = replay.run_in_turn([recorded(small_volo())[0]], images())[3].sum()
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
