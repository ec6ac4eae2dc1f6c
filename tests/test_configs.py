import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS, init_default_scope
from mmseg.registry import MODELS

from mmseg_volo import UserError, config_path
from mmseg_volo.recipes.catalogue import config_names
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.text import PlainConfig

EXPERIMENTS = [name for name in config_names() if name not in ("demo", "quickstart")]
# Shi, arXiv 2311.17132.
MILLIONS = dict(
    transnext_upernet_ade20k=59,
    transnext_small_upernet_ade20k=80,
    transnext_base_upernet_ade20k=121,
)
PARAMETERS = dict(
    transnext_mask2former_ade20k=47_508_735,
    transnext_small_mask2former_ade20k=68_991_339,
    transnext_base_mask2former_ade20k=108_871_431,
)


def test_each_backbone_meets_each_head_on_both_data_sets():
    assert len(EXPERIMENTS) == 9 * 3 * 2


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_builds_and_runs(name):
    init_default_scope("mmseg")
    model = MODELS.build(load_config(name).model).eval()
    with torch.no_grad():
        logits = model.inference(torch.randn(1, 3, 97, 131), [{}])
        if model.with_auxiliary_head:
            assert (
                model.auxiliary_head(model.extract_feat(torch.zeros(1, 3, 32, 32))).shape[1]
                == logits.shape[1]
            )
    assert logits.shape == (1, 150 if "ade20k" in name else 19, 97, 131)
    assert logits.isfinite().all()
    if name in MILLIONS:
        assert round(sum(p.numel() for p in model.parameters()) / 1e6) == MILLIONS[name]
    if name in PARAMETERS:
        assert sum(p.numel() for p in model.parameters()) == PARAMETERS[name]


def test_transnext_s_learning_rate_and_weight_decay_are_the_author_s():
    init_default_scope("mmseg")
    cfg = load_config("transnext_upernet_ade20k")
    model = MODELS.build(cfg.model)
    wrapper = build_optim_wrapper(
        model, dict(cfg.optim_wrapper, constructor="MergedGroupsConstructor")
    )
    decay = {
        p: group["weight_decay"]
        for group in wrapper.optimizer.param_groups
        for p in group["params"]
    }
    exempt = ("query_embedding", "relative_pos_bias_local", "cpb", "temperature", "norm")
    for name, parameter in model.named_parameters():
        assert decay[parameter] == (0 if any(word in name for word in exempt) else 0.05), name
    scheduler = PARAM_SCHEDULERS.build(cfg.param_scheduler[0], default_args=dict(optimizer=wrapper))
    for step in range(160_000):
        want = 6e-5 * (1 - step / 160_000) * (1 - max(1 - step / 1500, 0) * (1 - 1e-6))
        assert abs(wrapper.param_groups[0]["lr"] - want) < 1e-12 * want
        scheduler.step()


def test_iters_rescales_the_schedule_and_options_come_last():
    options = {"default_hooks.checkpoint.interval": 7, "test_pipeline.1.scale": (99, 33)}
    cfg = load_config("volo_upernet_ade20k", iters=16_000, options=options)
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (16_000, 1600)
    assert (cfg.param_scheduler[0].warmup, cfg.param_scheduler[0].end) == (150, 16_000)
    assert cfg.default_hooks.checkpoint.interval == 7
    assert cfg.val_dataloader.dataset.pipeline[1].scale == (99, 33)


def test_an_option_that_would_do_nothing_is_refused():
    with pytest.raises(UserError, match="Did you mean train_cfg"):
        load_config("demo", options={"trian_cfg.max_iters": 1})


@given(
    st.text()
    | st.sampled_from(["{{$HOME}}", "{{ fileDirname }}", "{{_base_.a}}", "'\"\\", "图 <script>"])
)
def test_text_stays_text_in_a_written_config(text):
    content = dict(a=dict(names=[text, (text,)]), b={text + "!": 1e-9})
    assert Config.fromstring(PlainConfig(content).pretty_text, ".py").to_dict() == content


def test_balanced_weights_follow_the_data_and_yield_to_the_users(tmp_path):
    def weights(config, pixels, **options):
        meta = dict(classes=["a", "b"], train_pixels=pixels)
        (tmp_path / "dataset.json").write_text(json.dumps(meta))
        cfg = load_config(config, data_root=tmp_path, options=options)
        (tmp_path / "config.py").write_text(cfg.pretty_text)
        return cfg.model.decode_head.loss_decode.get("class_weight")

    common, rare = weights("quickstart", [99, 1], balance_classes=True)
    assert rare > 5 * common
    assert weights(tmp_path / "config.py", [1, 99]) == [rare, common]
    assert weights(tmp_path / "config.py", [1, 99], balance_classes=False) is None
    own = "balance_classes = True\n"
    own += "model = dict(decode_head=dict(loss_decode=dict(class_weight=[1, 2])))"
    assert weights(child(tmp_path, own, "quickstart"), [99, 1]) == [1, 2]


def child(folder, text, base="demo"):
    (folder / "child.py").write_text(f"_base_ = {str(config_path(base))!r}\n{text}\n")
    return folder / "child.py"


@given(st.integers(1, 50), st.integers(1, 10**6))
def test_iters_on_a_runs_config_is_iters_on_the_first(tmp_path_factory, shapes, first, second):
    path = tmp_path_factory.mktemp("run") / "config.py"
    path.write_text(load_config("demo", data_root=shapes, iters=first).file_text)
    again, direct = (load_config(c, data_root=shapes, iters=second) for c in (path, "demo"))
    for key in "train_cfg", "param_scheduler", "default_hooks":
        assert again[key] == direct[key]


def test_data_root_changes_the_root_alone(shapes, tmp_path):
    own = dict(type="SegFolders", data_prefix=dict(img_path="more"), ann_file="a.txt", indices=3)
    cfg = load_config(child(tmp_path, f"test_dataloader = dict(dataset={own})"), data_root=shapes)
    dataset = cfg.test_dataloader.dataset
    assert (dataset.data_root, dataset.data_prefix.img_path) == (str(shapes), "more")
    assert (dataset.ann_file, dataset.indices) == ("a.txt", 3)


def test_a_pipeline_is_used_when_a_child_or_a_runs_config_changes_it(shapes, tmp_path):
    text = "train_pipeline = [*_base_.train_pipeline[:2], dict(type='PackSegInputs')]"
    cfg = load_config(child(tmp_path, text), data_root=shapes)
    assert len(cfg.train_dataloader.dataset.pipeline) == 3
    edited = cfg.file_text.replace("LoadAnnotations", "LoadOwnAnnotations", 1)
    (tmp_path / "config.py").write_text(edited)
    steps = load_config(tmp_path / "config.py").train_dataloader.dataset.pipeline
    assert steps[1].type == "LoadOwnAnnotations"


def test_an_option_beats_what_would_be_worked_out(shapes):
    options = {"model.decode_head.num_classes": 9, "train_dataloader.batch_size": 2}
    cfg = load_config("volo_upernet_ade20k", data_root=shapes, options=options)
    assert (cfg.model.decode_head.num_classes, cfg.model.auxiliary_head.num_classes) == (9, 4)
    assert (
        dict(key="model.auxiliary_head.num_classes", by="the data", was=150, now=4)
        in cfg.adjustments
    )
    assert "batch_size" not in cfg.train_cfg


def test_a_version_1_runs_config_is_fitted_to_other_data(shapes, tmp_path):
    text = """scaled_for, balanced_as, launcher, amp = '5 bands of uint16', [1.0, 2.0], 'none', True
model = dict(
    backbone=dict(in_channels=5),
    data_preprocessor=dict(mean=[7.0] * 5, std=[1.0] * 5),
    decode_head=dict(loss_decode=dict(class_weight=[1.0, 2.0])))"""
    cfg = load_config(child(tmp_path, text), data_root=shapes, testing=True)
    assert (cfg.model.backbone.in_channels, cfg.model.data_preprocessor.mean[0]) == (3, 123.675)
    assert cfg.model.decode_head.loss_decode.class_weight is None and "amp" not in cfg


def child_of(base, text, folder):
    (folder / "child.py").write_text(f"_base_ = {str(base)!r}\n{text}\n")
    return folder / "child.py"


STDC = "mmseg::stdc/stdc1_in1k-pre_4xb12-80k_cityscapes-512x1024.py"
BISENET = "mmseg::bisenetv1/bisenetv1_r18-d32-in1k-pre_4xb4-160k_cityscapes-1024x1024.py"
PIDNET = "mmseg::pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py"


@pytest.mark.parametrize("base", [STDC, BISENET, PIDNET])
def test_from_scratch_reaches_a_backbone_inside_a_backbone(base, tmp_path):
    config = child_of(base, "", tmp_path)
    assert "checkpoint" in str(load_config(config).model)
    assert "checkpoint" not in str(load_config(config, from_scratch=True).model)


def test_a_boundary_head_keeps_its_two_classes(shapes, tmp_path):
    model = load_config(child_of(STDC, "", tmp_path), data_root=shapes).model
    assert [head.num_classes for head in model.auxiliary_head] == [4, 4, 2]


def test_weights_for_other_classes_are_refused(shapes, tmp_path):
    with pytest.raises(UserError, match=r"loss_decode\.0\.class_weight has 19"):
        load_config(child_of(PIDNET, "", tmp_path), data_root=shapes)


def test_a_child_of_a_runs_config_is_read_like_any_child(trained, tmp_path):
    text = "train_pipeline = [dict(type='PackSegInputs')]"
    cfg = load_config(child_of(trained / "config.py", text, tmp_path))
    assert cfg.train_dataloader.dataset.pipeline == [dict(type="PackSegInputs")]
    with pytest.raises(UserError, match="lr_config"):
        load_config(child_of(trained / "config.py", "lr_config = dict(policy='poly')", tmp_path))


@pytest.mark.parametrize("name", ["mmseg.EncoderDecoder", "mmseg.models.EncoderDecoder"])
def test_volo_is_padded_however_its_segmentor_is_spelt(name, tmp_path):
    config = child_of(config_path("volo_upernet_ade20k"), f"model = dict(type={name!r})", tmp_path)
    assert load_config(config).model.type == "FusedEncoderDecoder"


def test_a_url_stays_a_url():
    options = {"train_dataloader.dataset.data_root": "s3://bucket/ade"}
    cfg = load_config("volo_upernet_ade20k", options=options)
    assert cfg.train_dataloader.dataset.data_root == "s3://bucket/ade"


def test_iters_scales_from_the_length_that_an_option_set(tmp_path):
    cfg = load_config("demo", options={"train_cfg.max_iters": 1200})
    for iters in 600, 2400:
        (tmp_path / "config.py").write_text(cfg.file_text)
        cfg = load_config(tmp_path / "config.py", iters=iters)
        assert cfg.train_cfg.val_interval == iters // 6
