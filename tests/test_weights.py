import argparse
import collections
import datetime
import enum
import http.server
import os
import pickle
import random
import threading
import types
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmseg.apis import MMSegInferencer, inference_model, init_model

from mmseg_volo import Predictor, UserError, config_path
from mmseg_volo.recipes.text import PlainConfig
from mmseg_volo.weights import read_checkpoint, tensors_of
from mmseg_volo.weights.stored_config import config_for_inference
from tests.running import ROOT, finish, refusal, start


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Touches(MakesFolder):
    def __reduce__(self):
        return Path.touch, (self.path,)


class Settings(dict):
    """Built like EasyDict, yacs's CfgNode and Lightning's hyper-parameters."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Steps(list):
    pass


class Split(enum.Enum):
    TRAIN = 1


class OwnTensor(torch.Tensor):
    pass


def layers(value=1.0, prefix=""):
    return {f"{prefix}conv.{name}": torch.full((2,), value) for name in ("weight", "bias")}


def weights_in(content, folder, **options):
    torch.save(content, folder / "a.pth", **options)
    return tensors_of(read_checkpoint(folder / "a.pth"), "a.pth")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of `tmp_path`."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_code_in_a_checkpoint_never_runs(tmp_path, served, capsys):
    torch.save(dict(state_dict=MakesFolder(tmp_path / "made")), tmp_path / "bad.pth")
    for source in tmp_path / "bad.pth", f"{served}/bad.pth":
        assert "bad.pth was refused" in refusal(capsys, "test", "demo", source)
        with pytest.raises(UserError, match="refused"):
            init_model(config_path("demo"), str(source), "cpu")
    assert not (tmp_path / "made").exists()


def test_config_text_with_code_is_dropped_and_mmengine_s_own_content_is_read(tmp_path):
    history = HistoryBuffer([1.0, 2.0], [1, 1])
    hub = dict(
        log_scalars=dict(loss=history),
        runtime_info=dict(cfg="a = dict(b=[-1])", best=np.float64(3)),
    )
    torch.save(dict(meta=dict(cfg="import os; os.mkdir('x')"), message_hub=hub), tmp_path / "a.pth")
    content = read_checkpoint(tmp_path / "a.pth")
    assert content["meta"] == {}
    assert content["message_hub"]["runtime_info"] == hub["runtime_info"]
    assert content["message_hub"]["log_scalars"]["loss"].mean() == 1.5


@pytest.mark.parametrize(
    "options",
    [{}, dict(pickle_protocol=5), dict(_use_new_zipfile_serialization=False)],
    ids=["usual", "protocol-5", "before-zip"],
)
def test_what_scripts_save_beside_their_weights_is_no_obstacle(tmp_path, options):
    beside = dict(
        args=argparse.Namespace(out=tmp_path, split=Split.TRAIN),
        more_args=types.SimpleNamespace(rate=0.1),
        when=datetime.datetime.now(datetime.UTC),
        sets=[{1}, frozenset({Split.TRAIN}), {Split.TRAIN: range(3)}, b"", b"ab"],
        counts=[collections.Counter("aab"), collections.deque([1], 5), Steps([1, 2])],
        lists=collections.defaultdict(list, a=[1]),
        hyper_parameters=Settings(inner=Settings(rate=0.1), kind=torch.nn.GELU, act=torch.relu),
        config=ConfigDict(a=dict(b=1)),
        random=[random.getstate(), np.random.get_state(), np.random.default_rng(0)],
        rng_state=torch.get_rng_state(),
        arrays=[np.zeros(2, "i4,f4"), np.datetime64("2020"), np.array([None, "a"])],
        criterion=torch.nn.CrossEntropyLoss(torch.ones(2)),
        picture=torch.ones(2).as_subclass(OwnTensor),
        touch=Touches(tmp_path / "made"),
    )
    got = weights_in(dict(beside, model=layers()), tmp_path, **options)
    torch.testing.assert_close(got, layers())
    assert not (tmp_path / "made").exists()


def test_plain_values_are_read_as_they_were_saved(tmp_path):
    arrays = [np.eye(3, dtype=">f4")[:2].T, np.array(["sky", "道"]), np.array([True]), np.uint8(3)]
    values = [collections.Counter("aab"), collections.deque([1], 5), ConfigDict(a=dict(b=1))]
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save(dict(arrays=arrays, values=values, state_dict=state), tmp_path / "a.pth")
    content = read_checkpoint(tmp_path / "a.pth")
    np.testing.assert_equal(content["arrays"], arrays)
    assert content["values"] == values
    assert content["state_dict"]._metadata == state._metadata


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (torch.nn.Linear(2, 2), "Linear"),
        (dict(model=torch.nn.Linear(2, 2), rng_state=torch.ones(2)), "Linear"),
        (dict(state_dict=layers() | {"a.b": torch.ones(2).as_subclass(OwnTensor)}), "OwnTensor"),
        (dict(state_dict=layers(), meta=MakesFolder("never")), "mkdir"),
    ],
    ids=["whole-model", "model-inside", "tensor-class", "command"],
)
def test_weights_that_need_code_are_refused_by_name(tmp_path, monkeypatch, content, named):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"refused.*{named}"):
        weights_in(content, tmp_path)


def test_a_file_cannot_change_a_class_that_it_may_name(tmp_path):
    sets_attribute = b"\x80\x02cargparse\nNamespace\nN}X\x06\x00\x00\x00markerK\x01s\x86b."
    (tmp_path / "a.pth").write_bytes(sets_attribute)
    with pytest.raises(UserError, match="damaged"):
        read_checkpoint(tmp_path / "a.pth")
    assert not hasattr(argparse.Namespace, "marker")
    pickle.loads(sets_attribute)  # which shows that the bytes do what they are meant to
    del argparse.Namespace.marker


@pytest.mark.parametrize(
    "content",
    [
        layers() | dict(epoch=3, args=Split.TRAIN),
        dict(model_state_dict=layers(prefix="module._orig_mod.")),
        dict(net=layers(prefix="_orig_mod.module."), criterion=dict(weight=torch.ones(3))),
        dict(state_dict_ema=layers(prefix="module.") | dict(n_averaged=torch.tensor(1))),
        dict(ema=dict(module=layers())),
        dict(state_dict=layers(prefix="model.")),
        dict(model=layers(), net=layers()),
        Settings(state_dict=Settings(**layers())),
    ],
)
def test_weights_are_found_where_scripts_put_them(tmp_path, content):
    torch.testing.assert_close(weights_in(content, tmp_path), layers())


def test_two_different_sets_are_never_chosen_between_silently(tmp_path):
    for first, second in ("state_dict", "model"), ("student", "teacher"), ("net", "net_ema"):
        with pytest.raises(UserError, match=f"'{first}' and '{second}'"):
            weights_in({first: layers(), second: layers(2.0)}, tmp_path)
    with patch("mmseg_volo.weights.finding.print_log") as log:
        got = weights_in(dict(state_dict=layers(), state_dict_ema=layers(2.0)), tmp_path)
    torch.testing.assert_close(got, layers())
    assert "state_dict_ema" in log.call_args.args[0]


@pytest.mark.parametrize(
    "text",
    [
        "import os; os.mkdir('made')",
        "a = dict(b=__import__('os').mkdir('made'))",
        "a = f\"{open('made', 'w')}\"",
        "_base_ = ['marker.py']",
        "custom_imports = dict(imports=['marker'])",
    ],
)
def test_text_that_a_stock_resume_would_run_is_dropped(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    hub = dict(runtime_info=dict(cfg=text))
    torch.save(dict(meta=dict(config=text, cfg=text), message_hub=hub), "a.pth")
    assert CheckpointLoader.load_checkpoint("a.pth") == dict(
        meta={}, message_hub=dict(runtime_info={})
    )
    assert not Path("made").exists()


def test_our_own_config_text_survives(tmp_path):
    values = dict(a=[float("inf"), -1e-3, (1,)], b={"{{x}}": "道'\"\n", 3: None})
    text = PlainConfig(values | dict(custom_imports=dict(imports=["mmseg_volo"]))).pretty_text
    torch.save(dict(meta=dict(cfg=text)), tmp_path / "a.pth")
    assert read_checkpoint(tmp_path / "a.pth")["meta"]["cfg"] == text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model", dict(_delete_=True, type="os.mkdir", path="made")),
        ("model.backbone.type", "marker"),
        ("model.backbone.type", "marker.VOLO"),
        ("model._scope_", "marker"),
        ("model.decode_head.loss_decode.class_weight", "marker.pkl"),
        ("visualizer", dict(_delete_=True, type="os.mkdir", path="made")),
        ("test_dataloader.collate_fn", "marker.collate"),
        ("test_dataloader.dataset.pipeline.1", dict(type="RandomResize", resize_type="marker")),
        ("test_pipeline.1.type", "marker"),
    ],
)
def test_an_inferencer_builds_only_registered_classes(tmp_path, monkeypatch, key, value):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("marker.py").write_text("open('made', 'w').close()")
    Path("marker.pkl").write_bytes(pickle.dumps(MakesFolder("made")))
    config = PlainConfig(Config.fromfile(config_path("demo")).to_dict())
    config.merge_from_dict({key: value})
    torch.save(dict(state_dict={}, meta=dict(cfg=config.pretty_text)), "a.pth")
    with pytest.raises(UserError, match=f"refused for {key.split('.')[0]}"):
        MMSegInferencer(None, "a.pth", device="cpu")
    assert not Path("made").exists()


def test_registered_classes_may_be_named_in_full_and_no_first_weights_are_fetched():
    config = Config.fromfile(config_path("volo_upernet_ade20k")).to_dict()
    config["model"]["data_preprocessor"]["type"] = "mmseg.SegDataPreProcessor"
    config["model"]["decode_head"].update(_scope_="mmseg", act_cfg=dict(type=torch.nn.GELU))
    checkpoint = dict(meta=dict(cfg=PlainConfig(config).pretty_text))
    model = config_for_inference(checkpoint, "a.pth")["model"]
    assert model["decode_head"]["act_cfg"]["type"] == "torch.nn.modules.activation.GELU"
    assert "init_cfg" not in model["backbone"]


def test_a_damaged_download_is_fetched_again(tmp_path, served):
    torch.save(layers(), tmp_path / "a.pth")
    read_checkpoint(f"{served}/a.pth")
    (cached,) = (tmp_path / "cache").rglob("*a.pth")
    cached.write_bytes(cached.read_bytes()[:100])
    torch.testing.assert_close(read_checkpoint(f"{served}/a.pth"), layers())


def test_the_hub_s_damaged_file_is_fetched_again_and_named_rather_than_its_link(tmp_path):
    (blob := tmp_path / "blob").write_text("not a checkpoint")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    url = "https://huggingface.co/some/model/resolve/main/model.safetensors"
    with patch("huggingface_hub.hf_hub_download", return_value=str(link)) as fetch:
        with pytest.raises(UserError, match=f"Delete {blob.resolve()} "):
            read_checkpoint(url)
        assert [call.kwargs["force_download"] for call in fetch.call_args_list] == [False, True]
        safetensors.torch.save_file(layers(), blob)
        torch.testing.assert_close(read_checkpoint(url), layers())


@pytest.mark.parametrize(
    ("base", "backbone"),
    [
        ("mmseg::_base_/models/pspnet_r50-d8.py", "ResNetV1c"),
        ("mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py", "ResNetV1c"),
        ("mmseg_volo::demo.py", "TransNeXt"),
        ("mmseg_volo::_base_/models/volo_upernet.py", "VOLO"),
    ],
)
def test_an_installed_config_can_be_inherited(tmp_path, base, backbone):
    (tmp_path / "mine.py").write_text(f"_base_ = [{base!r}]")
    assert Config.fromfile(tmp_path / "mine.py").model.backbone.type == backbone


def test_a_flipped_bit_is_noticed(tmp_path):
    torch.save(dict(weight=torch.zeros(10_000)), path := tmp_path / "a.pth")
    content = bytearray(path.read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"a\.pth is damaged"):
        read_checkpoint(path)


def test_a_failed_download_names_from_scratch(shapes, served, tmp_path, capsys):
    option = f"model.backbone.init_cfg.checkpoint={served}/absent.pth"
    words = (
        "train",
        "quickstart",
        "--data-root",
        shapes,
        "--work-dir",
        tmp_path,
        "--cfg-options",
        option,
    )
    assert "--from-scratch" in refusal(capsys, *words)


def test_the_stock_apis_agree_with_ours(trained, shapes):
    image, checkpoint = str(next((shapes / "images/val").iterdir())), str(trained / "iter_20.pth")
    want = Predictor("demo", checkpoint)(image)
    model = init_model(config_path("demo"), checkpoint, "cpu")
    assert np.array_equal(inference_model(model, image).pred_sem_seg.data[0], want)
    for config in str(trained / "config.py"), None:
        inferencer = MMSegInferencer(config, checkpoint, device="cpu")
        assert np.array_equal(inferencer(image)["predictions"], want)
    with pytest.raises(UserError, match="does not fit"):
        init_model(config_path("transnext_micro_segformer_ade20k"), checkpoint, "cpu")


@pytest.mark.parametrize("order", ["mmseg.apis, mmseg_volo", "mmseg_volo, mmseg.apis"])
def test_either_import_order(order):
    code = f"import {order}, mmengine; print(mmengine.MODELS.get('VOLO').__name__)"
    assert finish(start("python", "-c", code, cwd=ROOT.parent)).split()[-1] == "VOLO"
