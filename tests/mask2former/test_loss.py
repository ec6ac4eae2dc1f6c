"""The loss against its definition, written out mask by mask."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from mmseg_volo import UserError
from mmseg_volo.engine.batches import BatchPlan
from mmseg_volo.heads.mask2former.divisors import Divisors
from mmseg_volo.heads.mask2former.targets import Predictions, Targets
from tests.judging import distance
from tests.mask2former.small import pyramid, same_points, samples, segmentor

POINTS = 1024
bce = F.binary_cross_entropy_with_logits


def read(plane, points):
    grid = 2 * points[None, None] - 1
    return F.grid_sample(plane[None, None].float(), grid, align_corners=False).flatten()


def dice(logits, truth):
    return 1 - (2 * (logits.sigmoid() * truth).sum() + 1) / (
        logits.sigmoid().sum() + truth.sum() + 1
    )


def plain_losses(classes, masks, labels, weights):
    """Of one layer."""
    wanted = torch.full(classes.shape[:2], classes.shape[2] - 1)
    entropy, overlap, count, points = 0, 0, 0, same_points(POINTS, 2)
    for image, label in enumerate(labels):
        present = [number for number in label.unique().tolist() if number != 255]
        costs = torch.zeros(classes.shape[1], len(present))
        for query, mask in enumerate(masks[image]):
            for target, number in enumerate(present):
                pair = read(mask, points), read(label == number, points)
                chance = classes[image, query].softmax(0)[number]
                costs[query, target] = 5 * bce(*pair) + 5 * dice(*pair) - 2 * chance
        queries, targets = linear_sum_assignment(costs)
        count += max(len(queries), 1)
        for query, target in zip(queries, targets):
            wanted[image, query], many = present[target], same_points(3 * POINTS, 2)
            nearest = read(masks[image, query], many).abs().argsort()[: POINTS * 3 // 4]
            own = torch.cat([many[nearest], same_points(POINTS // 4, 2)])
            pair = read(masks[image, query], own), read(label == present[target], own)
            entropy, overlap = entropy + bce(*pair), overlap + dice(*pair)
    of_classes = F.cross_entropy(classes.mT, wanted, torch.tensor(weights))
    return dict(
        loss_cls=2 * of_classes, loss_mask=5 * entropy / count, loss_dice=5 * overlap / count
    )


@pytest.mark.parametrize(
    ("classes", "queries", "weights"),
    [
        ([[0, 2, 255], [1, 3, 4], [4]], 6, [1, 2, 0.5, 1, 3, 0.1]),
        ([[255], [0, 1]], 6, [1, 1, 1, 1, 1, 0.1]),
        ([[255]], 6, [1, 1, 1, 1, 1, 0.1]),
        ([[0, 1, 2, 3, 4], [2]], 3, [1, 1, 1, 1, 1, 0.1]),
    ],
    ids=["weighted", "an empty image", "nothing", "more classes than queries"],
)
@torch.no_grad()
def test_each_loss_is_as_defined(classes, queries, weights, monkeypatch):
    monkeypatch.setattr(torch, "rand", same_points)
    settings = dict(num_queries=queries, loss_cls__class_weight=weights, images_per_mean=None)
    head, maps, batch = segmentor(**settings).decode_head, pyramid(len(classes)), samples(*classes)
    labels, want = [sample.gt_sem_seg.data[0] for sample in batch], {}
    for prefix, *layer in zip(["d0.", "d1.", "d2.", ""], *head(maps), strict=True):
        want |= {prefix + k: float(x) for k, x in plain_losses(*layer, labels, weights).items()}
    got = {name: x.item() for name, x in head.loss(maps, batch).items()}
    assert got == pytest.approx(want, rel=2e-4, abs=1e-6)


@pytest.mark.parametrize("as_background", [True, False])
def test_every_weight_gets_a_gradient_from_an_empty_image(as_background):
    head = segmentor(ignored_as_background=as_background).decode_head
    total = sum(head.loss(pyramid(1), samples([255])).values())
    total.backward()
    assert all(p.grad.isfinite().all() for p in head.parameters())
    assert bool(total) == as_background


def test_what_is_predicted_at_left_out_pixels_does_not_count(monkeypatch):
    monkeypatch.setattr(torch, "rand", same_points)
    criterion, classes = segmentor().decode_head.criterion, torch.randn(1, 2, 4, 6)
    labels, masks = samples([0, 3], size=(64, 64))[0].gt_sem_seg.data, torch.randn(8, 16, 16)

    def total(masks, left_out):
        predictions = Predictions(classes, lambda image, picks: masks[picks].movedim(0, 2))
        targets = [Targets(labels, [0, 3], left_out)]
        return sum(criterion(predictions, targets, [Divisors(2, 2.2)]).values()).item()

    assert total(masks, 255) == pytest.approx(total(masks, None))
    labels[..., 32:] = 255
    changed = torch.cat([masks[..., :10], 5 * torch.randn(8, 16, 6)], 2)
    assert total(changed, 255) == pytest.approx(total(masks, 255))
    assert total(changed, None) != pytest.approx(total(masks, None), rel=0.01)


@torch.no_grad()
def test_an_image_that_is_all_left_out_changes_nothing(monkeypatch):
    monkeypatch.setattr(torch, "rand", same_points)
    head = segmentor(ignored_as_background=False).decode_head
    maps, batch = pyramid(), samples([0, 1, 255], [255])
    torch.testing.assert_close(head.loss(maps, batch), head.loss([x[:1] for x in maps], batch[:1]))


@pytest.fixture(scope="module")
def head():
    return segmentor().decode_head


@given(
    st.lists(st.sets(st.sampled_from([0, 1, 2, 3, 255]), min_size=1), min_size=2, max_size=5),
    st.integers(1, 3),
)
def test_accumulated_passes_give_the_whole_batch_s_gradients(head, classes, most):
    maps, batch = pyramid(len(classes), (8, 8)), samples(*map(sorted, classes), size=(32, 32))

    def gradients(parts):
        losses = (sum(head.loss([x[s] for x in maps], batch[s]).values()) * w for s, w in parts)
        return torch.cat([x.flatten() for x in torch.autograd.grad(sum(losses), head.parameters())])

    plan = BatchPlan(len(batch), 1, most)
    with patch("torch.rand", same_points):
        whole = gradients([(slice(None), 1)])
        head.begin_step(batch, plan.counted_places(0))
        assert distance(gradients(plan.parts(0, len(batch))), whole) < 2e-3


@torch.no_grad()
def test_the_class_loss_is_that_of_devices_with_two_images_each(head, monkeypatch):
    monkeypatch.setattr(torch, "rand", same_points)
    maps, batch = pyramid(4), samples([0], [1], [0, 1, 2, 3], [2, 3, 4])
    pairs = [head.loss([x[s] for x in maps], batch[s])["loss_cls"] for s in (slice(2), slice(2, 4))]
    torch.testing.assert_close(head.loss(maps, batch)["loss_cls"], sum(pairs) / 2)


def test_a_nan_reaches_the_loss_and_the_masks(head):
    maps = pyramid()
    maps[2][0, 0, 0, 0] = torch.nan
    assert sum(head.loss(maps, samples([0, 1], [2])).values()).isnan()
    with torch.no_grad():
        assert head.predict(maps, [dict(img_shape=(8, 8))])[0].isnan().all()


def test_a_label_past_the_classes_is_not_taken_for_no_object(head):
    with pytest.raises(UserError, match="labels hold 5"):
        head.loss(pyramid(1), samples([0, 5]))
