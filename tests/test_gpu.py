"""Whole models on a GPU: beside stock MMSegmentation, and replayed as CUDA graphs."""

from copy import deepcopy

import pytest
import torch

from benchmarks.baseline import build
from mmseg_volo import UserError
from mmseg_volo.ops import position_bias, resample
from tests.judging import distance
from tests.mask2former import small
from tests.test_models import PAIRS, both, samples

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def with_memory_to_spare():
    """A process that has needed much of the card records nothing."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def replays(monkeypatch):
    """Grows by one each time a CUDA graph runs."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(replay(g)))
    return seen


def loss_of(model, images):
    labelled = [sample.cuda() for sample in samples(images, model.num_classes)]
    return model.parse_losses(model.train()(images, labelled, mode="loss"))[0]


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@torch.no_grad()
def logits_of(model, images):
    size = images.shape[2:]
    return model.inference(images, [dict(ori_shape=size, img_shape=size)])


def batch(count=3):
    return torch.randn(count, 3, 96, 128, device="cuda")


@pytest.mark.parametrize("name", PAIRS)
def test_replayed_steps_and_predictions_match_stock(name, replays):
    ours, stock = both(name)
    ours, stock = ours.cuda(), stock.cuda().double()
    for _ in range(5):
        images = batch()
        for model, x in (ours, images), (stock, images.double()):
            model.zero_grad()
            loss_of(model, x).backward()
        assert distance(gradient(ours), gradient(stock)) < 2e-2
        with torch.no_grad():  # a recording must see the weights move
            for own, other in zip(
                *(dict(sorted(m.named_parameters())).values() for m in (ours, stock))
            ):
                other.copy_(own.mul_(1.02))
    assert len(replays) == 6
    for key, buffer in stock.named_buffers():
        assert distance(ours.get_buffer(key), buffer) < 1e-4, key
    for _ in range(4):
        images = batch(1)
        assert (
            distance(logits_of(ours.eval(), images), logits_of(stock.eval(), images.double()))
            < 1e-4
        )
    assert len(replays) == 8


@pytest.mark.parametrize("name", PAIRS)
def test_bfloat16_is_no_further_from_float32_than_stock(name):
    images, errors = batch(4), []
    for model in both(name):
        model.cuda()
        found = []
        for half in False, True, True, True:  # the last one is replayed
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, half):
                loss = loss_of(model, images)
            loss.backward()
            found.append(gradient(model))
        errors.append(distance(found[-1], found[0]))
    assert errors[0] < 1.5 * errors[1]


@pytest.fixture
def recorded(replays):
    """A model that has a recording of its training step, and a twin that has none."""
    model = build("demo").cuda()
    for _ in range(3):
        loss_of(model, batch()).backward()
    assert len(replays) == 2
    model.zero_grad()
    return model, deepcopy(model)


@pytest.mark.parametrize("together", [True, False])
def test_gradients_of_two_batches_add_up(recorded, together):
    first, second = batch(), batch()
    for model in recorded:
        if together:
            (loss_of(model, first) + loss_of(model, second)).backward()
        else:
            loss_of(model, first).backward(), loss_of(model, second).backward()
    assert distance(*map(gradient, recorded)) < 1e-3


def _move_weights(model):
    for parameter in model.parameters():
        parameter.data = 1.1 * parameter.data


def _forget_constants(model):
    position_bias._bias_axis.cache_clear(), resample._pooling_map.cache_clear()
    model.litter = [torch.full((n,), 7.0, device="cuda") for n in range(1, 3000, 3)]


@pytest.mark.parametrize(
    "change",
    [
        _move_weights,
        _forget_constants,
        lambda model: setattr(model.backbone, "is_extrapolation", True),
        lambda model: model.backbone.block2.requires_grad_(False),
        lambda model: model.backbone.norm3.register_forward_hook(lambda _, x, out: -out),
    ],
    ids=["weights", "constants", "setting", "frozen", "hook"],
)
def test_a_recording_does_not_outlive_a_change(recorded, change):
    images = batch()
    for model in recorded:
        change(model)
        loss_of(model, images).backward()
    assert distance(*map(gradient, recorded)) < 1e-3


def test_each_replay_draws_its_own_dropped_paths(replays):
    model, images = build("demo").cuda().train(), batch(8)
    model.backbone.block3[0].drop_path = 0.5
    maps = []
    for seed in 0, 1, 2, 3, 0:
        torch.manual_seed(seed)
        maps.append(model.extract_feat(images)[-1].detach())
    assert len(replays) == 3
    assert distance(maps[4], maps[0]) < 1e-5 < distance(maps[4], maps[3])


def test_a_second_backward_pass_is_refused(recorded):
    loss = loss_of(recorded[0], batch())
    loss.backward(retain_graph=True)
    with pytest.raises(UserError, match="one backward"):
        loss.backward()


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_mask2former_gives_the_cpu_s_losses_and_gradients(backend, monkeypatch):
    monkeypatch.setattr(torch, "rand", small.same_points)
    head, maps = small.segmentor().decode_head, small.pyramid()
    labels, found = small.samples([0, 2, 255], [1, 3, 4]), []
    for device in "cpu", "cuda":
        head.to(device).zero_grad()
        losses = head.loss([x.to(device) for x in maps], [x.to(device) for x in labels])
        sum(losses.values()).backward()
        found.append((torch.stack(list(losses.values())).cpu(), gradient(head).cpu()))
        monkeypatch.setenv("MMSEG_VOLO_BACKEND", backend)
    assert max(map(distance, *found)) < 1e-2
