"""Nothing can tell the fused forms from the plain ones: hooks, adapters, subclasses, counters."""

import pickle
from copy import deepcopy

import pytest
import torch
from mmengine.analysis import get_model_complexity_info
from mmengine.model import revert_sync_batchnorm
from mmseg.models.decode_heads import SegformerHead, UPerHead
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import PlainTransNeXt, TimmVOLO, build, randomise
from mmseg_volo import UserError
from mmseg_volo.backbones import VOLO, TransNeXt
from mmseg_volo.heads import FusedSegformerHead, FusedUPerHead
from mmseg_volo.layers.forms import may_fuse
from mmseg_volo.models.acceleration import compile_blocks
from tests.judging import distance
from tests.test_models import PAIRS, step

HEADS = [(FusedUPerHead, UPerHead), (FusedSegformerHead, SegformerHead)]
each_head = pytest.mark.parametrize(("fused", "stock"), HEADS, ids=["upernet", "segformer"])
each_backbone = pytest.mark.parametrize("kind", [VOLO, TransNeXt])


def small(name):
    widths = [64, 128, 128, 128] if name.startswith("volo") else [24, 48, 96, 192]
    options = {"backbone.arch": "pico", "decode_head.in_channels": widths}
    options["decode_head.channels"] = 16
    options |= {"neck.in_channels": widths} if "volo" in name else {"backbone.img_size": 64}
    options |= {"auxiliary_head.in_channels": widths[2]} if "upernet" in name else {}
    return build(name, options={f"model.{key}": value for key, value in options.items()})


def backbone(kind, **options):
    model = kind("pico", **options) if kind is VOLO else kind("pico", img_size=64, **options)
    randomise(model)
    return model.eval()


def head(kind, **options):
    shapes = dict(in_channels=[4, 6, 8], in_index=[0, 1, 2], channels=8, num_classes=3)
    model = kind(**shapes | dict(norm_cfg=dict(type="BN")) | options)
    randomise(model)
    return model


def pyramid():
    return [torch.randn(2, width, side, side + 3) for width, side in ((4, 12), (6, 6), (8, 3))]


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("batch", [1, 2])
def test_every_hook_fires_keeps_its_tensor_and_changes_no_number(name, batch):
    fused = small(name).double()
    hooked, kept = deepcopy(fused), {}
    layers = {
        layer: key
        for key, layer in hooked.named_modules()
        if key and "loss" not in key and (not [*layer.children()] or [*layer.parameters(False)])
    }

    def keep(layer, inputs, output):
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            assert (inputs[0].shape[1], output.shape[1]) == (layer.in_channels, layer.out_channels)
        kept[layer] = [(x, x.clone()) for x in (inputs[0], output) if torch.is_tensor(x)]

    for layer in layers:
        layer.register_forward_hook(keep)
    images = torch.randn(batch, 3, 64, 80).double()
    (losses, grads), (want_losses, want_grads) = step(hooked, images), step(fused, images)
    assert {key for layer, key in layers.items() if layer not in kept} <= {"data_preprocessor"}
    assert all(torch.equal(*pair) for pairs in kept.values() for pair in pairs)
    for key, want in (want_losses | want_grads).items():
        assert distance((losses | grads)[key], want) < 1e-6, key
    with torch.no_grad():
        assert distance(*(m.float().eval()(images.float()) for m in (hooked, fused))) < 1e-4


@pytest.mark.parametrize("name", PAIRS[::3])
def test_one_hook_of_any_kind_on_any_layer_ends_fusing(name):
    model = small(name)
    for network in model.backbone, getattr(model, "neck", model.backbone), model.decode_head:
        for key, layer in network.named_modules():
            for kind in "forward", "forward_pre", "full_backward", "full_backward_pre":
                with getattr(layer, f"register_{kind}_hook")(lambda *_: None):
                    assert may_fuse(network) == (key in ("", "loss_decode")), key
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert not may_fuse(network)


def test_copies_and_converted_norms_stay_fused():
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(backbone(VOLO))
    assert may_fuse(synced) and may_fuse(revert_sync_batchnorm(synced))
    for model in backbone(TransNeXt), head(FusedUPerHead):
        assert may_fuse(deepcopy(model)) and may_fuse(pickle.loads(pickle.dumps(model)))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.update = nn.Sequential(nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.update(x)


ADAPTERS = {
    "lora": lambda mlp: setattr(mlp, "fc1", LowRank(mlp.fc1)),
    "prune": lambda mlp: prune.l1_unstructured(mlp.fc1, "weight", 0.5),
    "parametrize": lambda mlp: parametrizations.orthogonal(mlp.fc1),
    "activation": lambda mlp: setattr(mlp, "act", nn.ReLU()),
    "setting": lambda mlp: setattr(mlp.act, "approximate", "tanh"),
    "no bias": lambda mlp: setattr(mlp.fc1, "bias", None),
    "forward": lambda mlp: setattr(mlp.fc2, "forward", lambda x: x @ mlp.fc2.weight.T),
    "output": lambda mlp: mlp.fc1.register_forward_hook(lambda layer, inputs, out: -out),
}


@pytest.mark.parametrize("adapt", ADAPTERS.values(), ids=ADAPTERS)
@torch.no_grad()
def test_an_adapter_does_what_it_does_in_timm(adapt):
    ours, judge = VOLO("d1", out_indices=0).eval(), TimmVOLO("d1").eval()
    randomise(ours)
    judge.load_state_dict(ours.state_dict())
    images = torch.randn(1, 3, 32, 48)
    before = ours(images)[0]
    for model in ours, judge:
        torch.manual_seed(1)
        adapt(model.network[0][0].mlp)
    want = judge(images)[0]
    assert distance(ours(images)[0], want) < 5e-6 < distance(before, want)


@each_head
@pytest.mark.parametrize(
    "options",
    [
        dict(conv_cfg=dict(type="ConvWS")),
        dict(norm_cfg=None, act_cfg=dict(type="LeakyReLU")),
        dict(norm_cfg=dict(type="BN", affine=False), act_cfg=None),
        dict(norm_cfg=dict(type="IN"), act_cfg=dict(type="PReLU"), pool_scales=(2,)),
        dict(dropout_ratio=0.5, align_corners=True, interpolate_mode="bicubic"),
        dict(pool_scales=((1, 2), 5)),
        dict(in_channels=[6], in_index=[1], pool_scales=()),
        dict(in_channels=[8, 4], in_index=[2, 0]),
    ],
    ids=str,
)
def test_a_head_obeys_the_stock_arguments(fused, stock, options):
    foreign = "interpolate_mode" if stock is UPerHead else "pool_scales"
    options, maps = {k: v for k, v in options.items() if k != foreign}, pyramid()
    for training in True, False:
        outputs = []
        for kind in fused, stock:
            model = head(kind, **options).train(training)
            model.dropout.train()  # as for Monte Carlo dropout
            torch.manual_seed(1)
            with torch.set_grad_enabled(training):
                outputs.append(model(maps))
        assert distance(*outputs) < 1e-4


@pytest.mark.parametrize("method", ["cls_seg", "psp_forward", "_forward_feature"])
def test_a_subclass_s_step_is_called(method):
    def negating(base):
        return type("Own", (base,), {method: lambda self, x: -getattr(base, method)(self, x)})

    maps = pyramid()
    assert distance(*(head(negating(base)).eval()(maps) for base in HEADS[0])) < 1e-5


@each_head
def test_a_replaced_classifier_keeps_its_geometry(fused, stock):
    models, maps, classifier = (head(fused), head(stock)), pyramid(), nn.Conv2d(8, 3, 1, stride=2)
    for model in models:
        model.eval().conv_seg = classifier
    torch.testing.assert_close(*(model(maps) for model in models))


def counted(model, inputs):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(inputs)
    traced = get_model_complexity_info(model, inputs=(inputs,), show_table=False, show_arch=False)
    return counter.get_total_flops(), traced["flops"]


def test_flop_counters_agree_with_timm_and_the_plain_definitions():
    images = torch.randn(1, 3, 64, 64)
    pairs = [(VOLO("d1"), TimmVOLO("d1"), images)]
    pairs += [(backbone(TransNeXt), backbone(PlainTransNeXt), images)]
    pairs += [(head(fused), head(stock), pyramid()) for fused, stock in HEADS]
    for ours, judge, inputs in pairs:
        assert counted(ours.eval(), inputs) == pytest.approx(counted(judge.eval(), inputs), 0.02)


@each_backbone
def test_torch_func_gives_autograd_s_gradients(kind):
    model, images = backbone(kind), torch.randn(2, 3, 32, 48, requires_grad=True)
    (want,) = torch.autograd.grad(model(images)[3].pow(3).sum(), images)
    per_image = torch.func.vmap(torch.func.grad(lambda x: model(x[None])[3].pow(3).sum()))
    assert distance(per_image(images.detach()), want) < 1e-3


def test_second_derivatives_are_right_or_refused(monkeypatch):
    def curvature(model):
        (slope,) = torch.autograd.grad(model(images)[3].pow(3).sum(), images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), images)[0]

    images = torch.randn(1, 3, 64, 64, dtype=torch.float64, requires_grad=True)
    ours, judge = backbone(TransNeXt).double(), backbone(PlainTransNeXt).double()
    with pytest.raises(UserError, match="MMSEG_VOLO_BACKEND=plain"):
        curvature(ours)
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", "plain")
    assert distance(curvature(ours), curvature(judge)) < 1e-6


@each_backbone
def test_both_forms_drop_the_same_paths_with_checkpointing_and_autocast(kind):
    model = backbone(kind, drop_path_rate=0.5, with_cp=True).train()
    images, found = torch.randn(4, 3, 32, 48), []
    for _ in "fused", "plain":
        torch.manual_seed(1)
        loss = model(images)[3].pow(3).sum()
        found.append(torch.autograd.grad(loss, next(model.parameters()))[0])
        next(model.children()).register_forward_hook(lambda *_: None)
    assert distance(*found) < 1e-3
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model.eval()(images)[3]
    assert distance(rounded, model(images)[3]) < 0.1


@torch.no_grad()
def test_a_hook_takes_effect_under_the_compiler():
    torch._dynamo.reset()
    eager, images = backbone(VOLO, out_indices=0), torch.randn(2, 3, 32, 48)
    by_block, whole = deepcopy(eager), deepcopy(eager)
    compile_blocks(by_block, backend="eager", fullgraph=True)
    whole.compile(backend="eager", fullgraph=True)
    for _ in "fused", "plain":
        for model in by_block, whole:
            assert distance(model(images)[0], eager(images)[0]) < 1e-5
        for model in eager, by_block, whole:
            model.network[0][1].mlp.fc1.register_forward_hook(lambda layer, inputs, out: -out)


@each_backbone
@pytest.mark.parametrize("form", ["auto", "plain"])
@torch.no_grad()
def test_a_model_converted_to_bfloat16_runs_in_both_forms(kind, form, monkeypatch):
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", form)
    model, images = backbone(kind), torch.randn(2, 3, 32, 48)
    exact = model(images)[3]
    assert distance(model.bfloat16()(images.bfloat16())[3], exact) < 0.1
