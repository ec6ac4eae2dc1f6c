"""The stitcher against a plain loop over windows, with both kinds of arithmetic."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmseg_volo.models.arithmetic import TorchArithmetic
from mmseg_volo_lite import UserError
from mmseg_volo_lite.images.resizing import ResizedRows, smoothly_resized
from mmseg_volo_lite.labels.scheme import Scheme, public_scheme
from mmseg_volo_lite.predict.arithmetic import Arithmetic
from mmseg_volo_lite.predict.queries import Queries, QueryStrip
from mmseg_volo_lite.predict.scaling import plan_scaling
from mmseg_volo_lite.predict.spec import ResizeRule, Spec, TrainedScale
from mmseg_volo_lite.predict.stitching import ScoreField, decided, score_strips
from mmseg_volo_lite.predict.windows import Axis

sides = st.integers(8, 70)


def network(windows):
    """(N, H, W, 3) to scores at half the size, which depend on the place in the window."""
    small = F.avg_pool2d(windows.permute(0, 3, 1, 2), 2, ceil_mode=True)
    return (small * torch.linspace(1, 2, small.shape[3])).permute(0, 2, 3, 1)


@given(st.tuples(sides, sides), st.tuples(sides, sides), st.integers(3, 16), st.booleans())
def test_the_bands_are_those_of_a_plain_loop(size, out, stride, in_numpy):
    image = torch.randn(*size, 3)
    rows, columns = (
        Axis(length=n, window=min(n, 16), stride=stride, padded_window=min(n, 16), out_length=o)
        for n, o in zip(size, out)
    )
    total, count = torch.zeros(1, 3, *size), torch.zeros(size)
    for top in rows.starts:
        for left in columns.starts:
            place = slice(top, top + rows.window), slice(left, left + columns.window)
            scores = network(image[place][None]).permute(0, 3, 1, 2)
            total[..., *place] += F.interpolate(scores, image[place].shape[:2], mode="bilinear")
            count[place] += 1
    want = F.interpolate(total / count, out, mode="bilinear")[0].softmax(0).permute(1, 2, 0)

    arithmetic = Arithmetic() if in_numpy else TorchArithmetic(image.device)
    arithmetic.band_elements, arithmetic.batch_pixels = 999, 999

    def run(windows):
        scores = network(torch.stack(windows))
        return scores.numpy() if in_numpy else scores

    def bands(**options):
        strips = score_strips(lambda a, b: image[a:b], run, rows, columns, arithmetic)
        return list(decided([ScoreField(strips, rows, columns, arithmetic)], **options))

    got = np.vstack([band.probabilities for band in bands(with_probabilities=True)])
    assert np.allclose(got, want, atol=1e-5)
    assert np.array_equal(np.vstack([band.mask for band in bands()]), want.argmax(2))


@given(st.integers(200, 400), st.floats(0.05, 3), st.sampled_from([1, 3, 5]))
def test_resizing_in_strips_is_resizing_whole(side, factor, bands):
    image = np.random.default_rng(side).random((side, side, bands), np.float32)
    size = (round(side * factor),) * 2
    read = ResizedRows(lambda top, bottom: image[top:bottom], image.shape[:2], size)
    got = np.vstack([read(top, min(top + 150, size[0])) for top in range(0, size[0], 150)])
    assert np.allclose(got, smoothly_resized(image, size), atol=2e-3)


SPEC = Spec(
    scheme=Scheme.from_meta(dict(classes=["a", "b"])),
    resize=ResizeRule("shrink", (1000, 250)),
    window=(128, 128),
    stride=(96, 96),
    whole=True,
    trained=TrainedScale.measured([(500, 500)] * 3, [(0.5, 0.5)] * 3),
)


@pytest.mark.parametrize(
    ("size", "metres", "scale", "seen", "in_windows"),
    [
        ((500, 500), None, None, (250, 250), False),
        ((900, 1000), None, None, (250, 278), False),
        ((4000, 3000), None, "keep", (2000, 1500), True),
        ((100, 60), None, "keep", (50, 30), False),
        ((4000, 4000), None, "fit", (250, 250), False),
        ((100, 100), None, "fit", (250, 250), False),
        ((4000, 3000), 0.5, None, (2000, 1500), True),
        ((4000, 3000), 0.25, None, (1000, 750), True),
        ((500, 500), 2.0, None, (1000, 1000), True),
        ((4000, 3000), 0.25, "keep", (2000, 1500), True),
    ],
)
def test_the_size_that_a_model_sees(size, metres, scale, seen, in_windows):
    scaling = plan_scaling(SPEC, size, metres and (metres, metres), scale, [1.0], "a")
    assert (scaling.sizes, scaling.in_windows) == ([seen], in_windows)


@pytest.mark.parametrize("size", [(1001, 1001), (500, 1001), (249, 500)])
def test_a_size_far_from_the_trained_ones_is_ambiguous(size):
    with pytest.raises(UserError, match=r"a\.png is .*--scale keep.*--scale fit"):
        plan_scaling(SPEC, size, None, None, [1.0], "a.png")


def test_a_spec_survives_json():
    assert Spec.from_dict(json.loads(json.dumps(SPEC.to_dict())), "a") == SPEC


@pytest.mark.parametrize("name", ["ade20k", "cityscapes"])
def test_the_public_classes_are_mmsegmentations(name):
    from mmseg.utils import get_classes, get_palette

    meta = public_scheme(name).to_meta()
    assert list(meta["classes"]) == [label.strip() for label in get_classes(name)]
    assert meta["palette"] == get_palette(name)


@given(st.integers(21, 60), st.floats(0, 4), st.booleans())
def test_leaving_out_classes_that_cannot_win_changes_no_pixel(classes, spread, in_numpy):
    cells = torch.randn(9, 12, classes) + spread * torch.randn(classes)
    rows, columns = (
        Axis(length=side, window=side, stride=side, padded_window=side, out_length=side)
        for side in (36, 48)
    )
    arithmetic = Arithmetic() if in_numpy else TorchArithmetic(torch.device("cpu"))
    field = ScoreField([cells.numpy() if in_numpy else cells], rows, columns, arithmetic)
    mask = np.concatenate([field.best_classes(top, top + 5) for top in range(0, 36, 5)])
    full = F.interpolate(cells.permute(2, 0, 1)[None], (36, 48), mode="bilinear")[0]
    chosen = full.gather(0, torch.from_numpy(mask).long()[None])[0]
    assert (full.amax(0) - chosen).max() < 1e-5


@given(st.integers(0, 2**31), st.integers(20, 90), st.integers(20, 90))
def test_no_class_that_wins_among_queries_is_pruned(seed, height, width):
    random, arithmetic = np.random.default_rng(seed), Arithmetic()
    arithmetic.band_elements = 2**14
    smooth = F.interpolate(torch.tensor(random.normal(size=(1, 8, 3, 3))), (12, 12), mode="bicubic")
    masks = 6 * smooth[0].permute(1, 2, 0).float().numpy()
    chances = random.dirichlet(np.full(40, 0.05), 8).astype(np.float32)
    same = dict(length=45, window=45, stride=45, padded_window=48)
    rows, columns = (Axis(out_length=length, **same) for length in (height, width))
    strip = QueryStrip([Queries(masks, chances)], rows, columns, arithmetic)
    field = ScoreField([strip], rows, columns, arithmetic)
    mask = np.vstack([band.mask for band in decided([field])])
    assert len(strip.contenders(slice(0, 8))) < 40
    assert np.array_equal(mask, field.band(0, height).argmax(2))
