"""The head's two forms, its start values and its settings."""

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS

from mmseg_volo import UserError
from mmseg_volo.heads import FusedMask2FormerHead
from mmseg_volo.heads.mask2former.pixel_decoder import DeformableAttention
from mmseg_volo.heads.mask2former.positions import SinePositions
from mmseg_volo.recipes.loading import load_config
from tests.judging import distance
from tests.mask2former.small import pyramid, same_points, samples, segmentor

ENCODER = "pixel_decoder__encoder__layer_cfg__"
DECODER = "transformer_decoder__layer_cfg__"
VARIANTS = dict(
    usual={},
    projected=dict(enforce_decoder_input_project=True, out_channels=40),
    two_levels={"num_transformer_feat_level": 2, f"{ENCODER}self_attn_cfg__num_levels": 2},
    four_levels={
        "num_transformer_feat_level": 4,
        "pixel_decoder__num_outs": 4,
        f"{ENCODER}self_attn_cfg__num_levels": 4,
    },
    no_norms=dict(pixel_decoder__norm_cfg=None),
    batch_norms=dict(pixel_decoder__norm_cfg=dict(_delete_=True, type="BN")),
    gelu={f"{DECODER}ffn_cfg__act_cfg": dict(type="GELU")},
    dropout={f"{ENCODER}self_attn_cfg__dropout": 0.3, f"{DECODER}cross_attn_cfg__attn_drop": 0.3},
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_fused_form_gives_the_plain_one_s_numbers(variant, monkeypatch):
    head = segmentor(**VARIANTS[variant]).decode_head
    maps, labels = pyramid(), samples([0, 2, 3, 255], [1, 4])
    monkeypatch.setattr(torch, "rand", same_points)
    found = []
    for form in "plain", "auto":
        monkeypatch.setenv("MMSEG_VOLO_BACKEND", form)
        torch.manual_seed(0)
        with torch.no_grad():
            queries = head.eval().queries(maps)
        losses = torch.stack(list(head.train().loss(maps, labels).values()))
        found.append([*queries, losses, *torch.autograd.grad(losses.sum(), head.parameters())])
        for norm in filter(lambda x: hasattr(x, "reset_running_stats"), head.modules()):
            norm.reset_running_stats()
    assert max(map(distance, *found)) < 2e-3
    assert max(map(distance, found[0][:3], found[1][:3])) < 1e-4


@pytest.mark.parametrize("name", ["", "pixel_decoder.encoder.layers.1.ffn", "mask_embed"])
def test_a_hook_is_called(name):
    head, calls = segmentor().decode_head, []
    head.get_submodule(name).register_forward_hook(lambda *args: calls.append(name))
    head.queries(pyramid())
    before = len(calls)
    head.loss(pyramid(), samples([0, 1], [2]))
    assert len(calls) == 2 * before > 0


def test_deformable_attention_is_mmcv_s_module_from_the_same_start():
    from mmcv.ops import MultiScaleDeformableAttention

    settings = dict(embed_dims=32, num_heads=4, num_levels=2, num_points=3, dropout=0.0)
    ours = DeformableAttention(**settings)
    stock = MultiScaleDeformableAttention(batch_first=True, **settings)
    for name, want in stock.state_dict().items():
        if not name.endswith("proj.weight"):
            torch.testing.assert_close(ours.state_dict()[name], want)
        want += 0.1 * torch.randn_like(want)
    ours.load_state_dict(stock.state_dict())
    sizes, x, positions = ((1, 2), (2, 1)), torch.randn(2, 4, 32), torch.randn(4, 32)
    centres = torch.tensor([[0.25, 0.5], [0.75, 0.5], [0.5, 0.25], [0.5, 0.75]])
    where = dict(reference_points=centres[None, :, None], spatial_shapes=torch.tensor(sizes))
    assert distance(ours(x, positions, sizes), stock(x, query_pos=positions, **where)) < 1e-5


def test_positions_count_from_one_with_rows_first():
    got = SinePositions(4, normalize=True)(4, 2, torch.zeros(())).view(4, 2, 8)[0, 0]
    angles = torch.pi * torch.tensor([0.5, 0.005, 1, 0.01])
    want = torch.stack([angles.sin(), angles.cos()], 1).flatten()
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("loss_cls__type", "mmdet.FocalLoss", "loss_cls.type"),
        ("loss_cls__class_weight", [1, 2, 0.1], "must be 6 numbers"),
        ("loss_cls__class_weight", [1, 1, 1, 1, 0.5], "must be 6 numbers"),
        ("loss_cls__class_weight", [1, 1, 5], "must be 6 numbers"),
        ("ignored_as_background", "no", "True or False"),
        ("num_queries", 0, "num_queries=0"),
        ("transformer_decoder__num_layers", 0, "transformer_decoder.num_layers=0"),
        ("train_cfg__num_points", 1e3, "num_points=1000.0"),
        ("loss_dice__loss_weight", -1, "loss_dice.loss_weight=-1"),
        ("loss_dice__naive_dice", False, "loss_dice.naive_dice"),
        ("loss_mask__class_weight", [2], "loss_mask takes no class_weight"),
        ("pixel_decoder__type", "mmdet.PixelDecoder", "pixel_decoder.type"),
        ("train_cfg__assigner__match_costs", [dict(type="FocalLossCost")], "FocalLossCost"),
        ("train_cfg__num_point", 5, "num_point"),
        ("feat_channels", 32, "cross_attn_cfg.embed_dims=32.*num_feats=16"),
        ("num_transformer_feat_level", 2, "num_levels=2"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_named(key, value, named):
    with pytest.raises(UserError, match=named):
        segmentor(**{key: value})


@pytest.mark.parametrize("name", ["transnext_mask2former_ade20k", "volo_mask2former_ade20k"])
def test_each_tensor_s_rate_and_decay(name):
    init_default_scope("mmseg")
    cfg = load_config(name)
    model = MODELS.build(cfg.model)
    settings = dict(cfg.optim_wrapper, constructor="MergedGroupsConstructor")
    groups = build_optim_wrapper(model, settings).optimizer.param_groups
    found = {p: (group["lr"], group["weight_decay"]) for group in groups for p in group["params"]}
    exempt = "query_embed", "relative_pos_bias_local", "cpb", "temperature", "query_feat"
    for key, p in model.named_parameters():
        is_fast = not key.startswith("backbone") or key.split(".")[1] in ("patch_embed4", "norm4")
        decays = p.ndim > 1 and not any(x in key for x in (*exempt, "level_embed", "pos_embed"))
        assert found[p] == pytest.approx((1e-4 if is_fast else 1e-5, 0.05 * decays)), key


def test_a_stock_config_gets_this_head(shapes, monkeypatch, tmp_path):
    monkeypatch.setattr("mmseg_volo.recipes.loading.find_spec", lambda name: None)
    stock = "mmseg::mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024.py"
    (tmp_path / "own.py").write_text(f"_base_ = {stock!r}")
    cfg = load_config(tmp_path / "own.py", data_root=shapes, from_scratch=True)
    init_default_scope("mmseg")
    head = MODELS.build(cfg.model).decode_head
    assert head.criterion.class_weight == [1, 1, 1, 1, 0.1]
    assert head.mask_embed[4].out_features == 256


def test_only_published_data_take_ignored_pixels_for_background(shapes):
    def setting(**flags):
        head = load_config("transnext_mask2former_ade20k", **flags).model.decode_head
        return head.get("ignored_as_background", True)

    assert setting() and not setting(data_root=shapes)
    assert setting(data_root=shapes, options={"model.decode_head.ignored_as_background": True})


def test_a_subclass_is_fitted_to_the_data_too(shapes):
    MODELS.register_module("OwnQueries", True, type("OwnQueries", (FusedMask2FormerHead,), {}))
    options = {"model.decode_head.type": "OwnQueries"}
    head = load_config(
        "volo_mask2former_cityscapes", data_root=shapes, options=options
    ).model.decode_head
    assert head.ignored_as_background is False
    assert head.loss_cls.class_weight == [1, 1, 1, 1, 0.1]


@torch.no_grad()
def test_the_stock_segmentor_can_slide_over_a_padded_image():
    model, images = segmentor().eval(), torch.randn(1, 3, 64, 96)
    model.test_cfg.update(mode="slide", crop_size=(64, 64), stride=(32, 32))
    meta = dict(ori_shape=(60, 90), img_shape=(60, 90), pad_shape=(64, 96))
    want = model.inference(images, [{}])
    assert distance(EncoderDecoder.slide_inference(model, images, [meta]), want) < 1e-4
