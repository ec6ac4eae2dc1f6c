import pytest
import timm
import torch
from mmengine.registry import MODELS
from safetensors.torch import save_file
from torch import nn

from benchmarks.baseline import build
from mmseg_volo import UserError
from mmseg_volo.backbones import VOLO, TransNeXt
from mmseg_volo.backbones.base import Block
from tests.judging import distance

KINDS = [dict(type="VOLO", arch="d1"), dict(type="TransNeXt", arch="pico")]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["type"])


def pretrained(path):
    return dict(init_cfg=dict(type="Pretrained", checkpoint=str(path)))


def test_volo_loads_timm_s_file_and_names_the_right_pretrain_size(tmp_path):
    published = timm.create_model("volo_d1_384").state_dict()
    save_file(published, path := tmp_path / "model.safetensors")
    (model := VOLO("d1", 384, **pretrained(path))).init_weights()
    assert all(torch.equal(tensor, published[name]) for name, tensor in model.state_dict().items())
    with pytest.raises(UserError, match="pretrain_size=384"):
        VOLO("d1", 224, **pretrained(path)).init_weights()


@pytest.mark.parametrize("bands", [1, 5])
def test_an_adapted_stem_sees_grey_as_before(bands, tmp_path):
    rgb = TransNeXt("pico")
    torch.save(dict(model=rgb.state_dict() | {"head.weight": torch.zeros(9)}), tmp_path / "a.pth")
    (
        adapted := TransNeXt("pico", in_channels=bands, **pretrained(tmp_path / "a.pth"))
    ).init_weights()
    grey = torch.randn(1, 1, 32, 40)
    torch.testing.assert_close(
        adapted(grey.repeat(1, bands, 1, 1)), rgb(grey.repeat(1, 3, 1, 1)), atol=1e-4, rtol=0
    )


def test_weights_that_do_not_fit_are_named(tmp_path):
    tensors = TransNeXt("pico").state_dict()
    tensors["stray"] = tensors.pop("block2.0.attn.temperature")
    torch.save(tensors, tmp_path / "a.pth")
    with pytest.raises(UserError, match=r"(?s)a\.pth.*block2\.0\.attn\.temperature.*stray"):
        TransNeXt("pico", **pretrained(tmp_path / "a.pth")).init_weights()


@each_kind
def test_frozen_and_unused_stages_get_no_gradient_and_all_others_do(kind):
    model = MODELS.build(dict(kind, frozen_stages=1, out_indices=(1, 2), norm_eval=True)).train()
    sum(x.square().sum() for x in model(torch.randn(2, 3, 32, 48))).backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    assert 0 < sum(p.requires_grad for p in model.parameters()) < len(list(model.parameters()))
    assert not any(m.training for m in model.modules() if isinstance(m, nn.BatchNorm2d))


@each_kind
def test_with_cp_repeats_the_same_stochastic_depth(kind):
    model, grads = MODELS.build(dict(kind, drop_path_rate=0.6)).train(), []
    for model.with_cp in False, True:
        torch.manual_seed(1)
        out = model(torch.randn(3, 3, 32, 32))[3]
        grads.append(torch.autograd.grad(out.pow(3).sum(), next(model.parameters())))
    torch.testing.assert_close(*grads)


def test_drop_path_rates_and_norm_epsilons():
    def rates(model):
        return [block.drop_path for block in model.modules() if isinstance(block, Block)]

    assert rates(VOLO("d1", drop_path_rate=0.17)) == pytest.approx(
        [0] * 4 + [i / 100 for i in range(4, 18)]
    )
    model = TransNeXt("pico", drop_path_rate=0.4)
    assert rates(model) == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    for name, norm in model.named_modules():
        if isinstance(norm, nn.LayerNorm):
            assert norm.eps == (1e-5 if name.endswith(".norm") else 1e-6)


@each_kind
def test_too_small_an_input_is_refused(kind):
    with pytest.raises(UserError, match="32 or more"):
        MODELS.build(kind)(torch.zeros(1, 3, 31, 64))


@torch.no_grad()
def test_the_position_bias_follows_weights_changed_behind_autograds_back():
    ours, stock = (build("demo", stock=side).backbone.eval() for side in (False, True))
    images = torch.randn(1, 3, 64, 96)
    before = ours(images)[0]
    for model in ours, stock:
        model.block1[0].attn.cpb_fc2.weight.data.mul_(-20)
    after = ours(images)[0]
    assert distance(after, stock(images)[0]) < 1e-5 < 1e-3 < distance(after, before)


def test_every_entry_of_an_init_cfg_list_is_applied_and_checkpoints_come_last(tmp_path):
    constant = dict(type="Constant", layer="Conv2d", val=3)
    (model := VOLO("pico", init_cfg=[constant])).init_weights()
    assert model.patch_embed.proj.weight.eq(3).all()
    for name in "ab":
        torch.save(tensors := VOLO("pico").state_dict(), tmp_path / name)
    entries = [pretrained(tmp_path / name)["init_cfg"] for name in "ab"]
    for options in dict(init_cfg=[*entries, constant]), dict(pretrained=str(tmp_path / "b")):
        (model := VOLO("pico", **options)).init_weights()
        torch.testing.assert_close(model.state_dict(), tensors)
