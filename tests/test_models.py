"""Whole models against stock MMSegmentation over timm's VOLO and the plain TransNeXt."""

import shutil
from copy import deepcopy

import pytest
import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from benchmarks.baseline import build
from mmseg_volo import UserError
from mmseg_volo.models.acceleration import compile_blocks
from tests.judging import distance, results

PAIRS = [f"{b}_{h}_ade20k" for b in ("volo", "transnext") for h in ("upernet", "segformer")]


def both(name, **options):
    return build(name, options=options), build(name, stock=True, options=options)


def samples(images, classes):
    labels = torch.randint(
        classes, (len(images), 1, *images.shape[2:]), generator=torch.Generator().manual_seed(0)
    )
    labels[..., :9] = 255
    return [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]


def step(model, images, labelled=None):
    losses = model.train()(images, labelled or samples(images, model.num_classes), mode="loss")
    model.parse_losses(losses)[0].backward()
    return losses, {name: p.grad for name, p in model.named_parameters()}


def assert_same_step(ours, stock, images, tolerance=1e-6):
    (losses, grads), (want_losses, want_grads) = (
        step(m.double(), images.double()) for m in (ours, stock)
    )
    assert losses.keys() == want_losses.keys()
    for name, value in (losses | grads).items():
        assert distance(value, (want_losses | want_grads)[name]) < tolerance, name


@pytest.mark.parametrize("name", PAIRS)
def test_training_step_matches_stock(name):
    ours, stock = both(name)
    images = torch.randn(3, 3, 64, 80)
    losses, grads = step(ours, images)
    want_losses, want_grads = step(stock.double(), images.double())
    assert losses.keys() == want_losses.keys()
    for key in losses:
        assert distance(losses[key], want_losses[key]) < (1e-4 if "loss" in key else 0.05), key
    # Rounding flips a few ReLUs, which moves small tensors by more than it moves the whole.
    assert (
        distance(*(torch.cat([g[key].flatten() for key in grads]) for g in (grads, want_grads)))
        < 2e-2
    )
    for key, buffer in stock.named_buffers():
        assert distance(ours.get_buffer(key), buffer) < 1e-4, key
    ours.zero_grad()
    for key, grad in step(ours.double(), images.double())[1].items():
        assert distance(grad, want_grads[key]) < 1e-5, key


@pytest.mark.parametrize("name", PAIRS)
def test_sliding_windows_match_stock(name):
    window = {"model.test_cfg.crop_size": (96, 112), "model.test_cfg.stride": (50, 70)}
    ours, stock = (model.eval() for model in both(name, **window))
    images = torch.randn(1, 3, 121, 150)
    meta = dict(
        ori_shape=(77, 201),
        img_shape=(121, 150),
        padding_size=(0, 7, 0, 3),
        flip=True,
        flip_direction="horizontal",
    )
    with torch.no_grad():
        got, want = (m.predict(images, [SegDataSample(metainfo=meta)])[0] for m in (ours, stock))
    assert distance(got.seg_logits.data, want.seg_logits.data) < 1e-4
    assert (got.pred_sem_seg.data == want.pred_sem_seg.data).float().mean() > 0.999


@pytest.mark.parametrize(
    "options",
    [
        {"model.decode_head.align_corners": True, "model.backbone.is_extrapolation": True},
        {"model.decode_head.loss_decode.avg_non_ignore": True, "model.backbone.with_cp": True},
        {"model.decode_head.loss_decode": [dict(type="CrossEntropyLoss"), dict(type="DiceLoss")]},
        {"model.decode_head.sampler": dict(type="OHEMPixelSampler", thresh=0.7, min_kept=500)},
        {
            "model.decode_head.norm_cfg": dict(type="GN", num_groups=4),
            "model.decode_head.act_cfg": dict(type="GELU"),
        },
    ],
    ids=["corners", "checkpointed", "dice", "ohem", "group-norm"],
)
def test_other_stock_settings_give_stock_numbers(options):
    assert_same_step(*both("demo", **options), torch.randn(2, 3, 45, 70), 1e-5)


def test_class_weights_pass_over_ignored_pixels():
    class_weight = [0.5, 2.0, 1.0, 3.0]
    model = build("demo", options={"model.decode_head.loss_decode.class_weight": class_weight})
    images = torch.randn(2, 3, 40, 40)
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples(images, 4)])
    logits = torch.nn.functional.interpolate(model.train()(images), 40, mode="bilinear")
    want = torch.nn.functional.cross_entropy(
        logits, labels, torch.tensor(class_weight), ignore_index=255
    )
    assert distance(step(model, images)[0]["decode.loss_ce"], want) < 1e-5


@pytest.mark.parametrize("name", PAIRS[::2])
def test_one_fully_ignored_image_of_an_odd_size_trains(name):
    ignored = [SegDataSample(gt_sem_seg=PixelData(data=torch.full((1, 33, 47), 255)))]
    losses, grads = step(build(name), torch.randn(1, 3, 33, 47), ignored)
    assert losses["decode.loss_ce"] == 0
    assert all(grad.isfinite().all() for grad in grads.values())


def test_volo_windows_are_padded_and_cropped():
    ours, stock = (model.eval() for model in both("volo_segformer_ade20k"))
    images = torch.randn(1, 3, 45, 70)
    with torch.no_grad():
        padded = torch.nn.functional.pad(images, (0, 10, 0, 3))
        want = stock.inference(padded, [dict(ori_shape=(48, 80), img_shape=(48, 80))])
        assert distance(ours.inference(images, [{}]), want[..., :45, :70]) < 1e-4


def test_a_stride_that_leaves_gaps_is_refused():
    with pytest.raises(UserError, match="stride"):
        build("demo", options={"model.test_cfg.mode": "slide", "model.test_cfg.stride": (200, 9)})


@pytest.mark.parametrize("name", PAIRS[::2])
def test_bfloat16_is_no_further_from_float32_than_stock(name):
    images, errors = torch.randn(2, 3, 64, 64), []
    for model in both(name):
        with torch.no_grad():
            exact = model.eval()(images)
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            errors.append(distance(model(images), exact))
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("name", ["volo_segformer_ade20k", "demo"])
def test_blocks_compile_whole_and_once_for_all_sizes(name):
    torch._dynamo.reset()
    eager = build(name)
    compiled = deepcopy(eager)
    compile_blocks(compiled, backend="aot_eager", fullgraph=True)
    first, *others = (torch.randn(2, 3, *size) for size in ((192, 192), (130, 224), (240, 161)))
    with torch.no_grad():
        compiled.eval()(first)
        with torch.compiler.set_stance("fail_on_recompile"):
            for images in others:
                assert distance(compiled(images), eager.eval()(images)) < 1e-4
    got, want = (step(model, first)[1] for model in (compiled, eager))
    assert (
        distance(*(torch.cat([grad.flatten() for grad in grads.values()]) for grads in (got, want)))
        < 2e-2
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="the compiler needs g++ on CPUs")
def test_a_block_goes_through_the_real_compiler():
    torch._dynamo.reset()
    eager = build("demo").backbone
    compiled = deepcopy(eager)
    compile_blocks(compiled.block1, fullgraph=True)
    images = torch.randn(2, 3, 68, 104, requires_grad=True)
    both_results = (results(lambda x, m=m: m(x)[0], [images]) for m in (compiled, eager))
    for got, want in zip(*both_results):
        assert distance(got, want) < 1e-4
