"""The exported file, judged by the PyTorch model that it came from."""

import json
import logging
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
import torch.nn.functional as F
from mmengine.registry import init_default_scope
from mmseg.models.decode_heads import FCNHead
from mmseg.registry import MODELS
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

from mmseg_volo.deploy.export import export
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.deploy.window import WindowModel
from mmseg_volo.recipes.loading import load_config
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.predict.onnx_network import OnnxNetwork
from tests.judging import distance
from tests.running import run

SIZE = (70, 90)
SIZES = [SIZE, (1, 1), (20, 47), (33, 32), (128, 128), (203, 77)]
SMALL_VOLO = {
    "model.backbone.arch": "pico",
    "model.neck.in_channels": [64, 128, 128, 128],
    "model.decode_head.in_channels": [64, 128, 128, 128],
    "model.decode_head.channels": 32,
}
SMALL_TRANSNEXT = {
    "model.backbone.arch": "pico",
    "model.decode_head.in_channels": [24, 48, 96, 192],
    "model.decode_head.channels": 32,
}
NO_AUXILIARY = {"model.auxiliary_head": None}
WIDE_ENOUGH_FOR_WINOGRAD = {"model.decode_head.channels": 256}
ONE_CHANNEL = {
    "model.decode_head.out_channels": 1,
    "model.decode_head.threshold": 0.3,
    "model.decode_head.loss_decode.use_sigmoid": True,
}


@MODELS.register_module(force=True)
class SizeBoundHead(FCNHead):
    def forward(self, inputs):
        return super().forward(inputs) * int(inputs[0].shape[2])


def stock_head(kind, **settings):
    head = dict(_delete_=True, type=kind, channels=8, num_classes=4, **settings)
    return {"model.decode_head": head}


def exported(folder, config, options):
    """The file and the PyTorch model, with weights far from their first, often trivial, values."""
    init_default_scope("mmseg")
    weights = MODELS.build(load_config(config, options=options).model).state_dict()
    for name, tensor in weights.items():
        if tensor.is_floating_point():
            noise = torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor)
            tensor += noise * (0.03 if tensor.ndim > 1 else 0.2)
    torch.save(dict(state_dict=weights), folder / "weights.pth")
    trained = Trained.read(config, folder / "weights.pth", options=options)
    export(trained, folder / "model.onnx", SIZE)
    return folder / "model.onnx", WindowModel(trained.model("cpu")).requires_grad_(False)


def pixels(size, count=2):
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8)


def assert_same_scores(network, window, sizes):
    for size in sizes:
        windows = pixels(size)
        want = window(windows.permute(0, 3, 1, 2))[0].permute(0, 2, 3, 1)
        got = torch.from_numpy(network.scores(windows.numpy()))
        assert got.shape == want.shape and distance(got, want) < 1e-4, size


def with_hole(path):
    content = path.read_bytes()
    largest = max((weight.raw_data for weight in onnx.load(path).graph.initializer), key=len)
    return content.replace(largest, bytes(4096) + largest[4096:])


def logits_of(path, image):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"image": image.float().contiguous().numpy()})[0])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("export"), "demo", {})


@pytest.mark.parametrize(
    "config, options",
    [
        ("volo_upernet_ade20k", SMALL_VOLO | NO_AUXILIARY),
        ("volo_segformer_ade20k", SMALL_VOLO | {"model.decode_head.align_corners": True}),
        (
            "transnext_upernet_ade20k",
            SMALL_TRANSNEXT
            | NO_AUXILIARY
            | WIDE_ENOUGH_FOR_WINOGRAD
            | {"model.decode_head.align_corners": True},
        ),
        ("transnext_segformer_ade20k", SMALL_TRANSNEXT | {"model.backbone.img_size": 100}),
        ("demo", {"model.backbone.is_extrapolation": True}),
        ("demo", {"model.data_preprocessor.bgr_to_rgb": False}),
    ],
)
def test_our_networks_run_at_any_size(config, options, tmp_path):
    path, window = exported(tmp_path, config, options)
    assert_same_scores(OnnxNetwork(path, "cpu"), window, SIZES)
    image = pixels(SIZE, 3).permute(0, 3, 1, 2)
    with torch.no_grad():
        normalised = window.network_input(image)[..., : SIZE[0], : SIZE[1]]
        want = window.segmentor.encode_decode(normalised, [dict(img_shape=SIZE)] * 3)
    assert distance(logits_of(path, image), want) < 1e-4


@pytest.mark.parametrize("size", [(64, 96), (37, 41)], ids=str)
def test_logits_are_right_whatever_divides_the_height(demo, size, tmp_path):
    path, window = demo
    export(Trained.read("demo", path.with_name("weights.pth")), tmp_path / "other.onnx", size)
    image = pixels(size).permute(0, 3, 1, 2)
    want = F.interpolate(window(image)[0], size, mode="bilinear")
    assert distance(logits_of(tmp_path / "other.onnx", image), want) < 1e-4
    assert "any_size" in OnnxNetwork(tmp_path / "other.onnx").metadata


def test_quantising_the_weights_spares_winograds_kernels(tmp_path):
    options = SMALL_VOLO | NO_AUXILIARY | WIDE_ENOUGH_FOR_WINOGRAD
    path, _ = exported(tmp_path, "volo_upernet_ade20k", options)
    quantize_dynamic(path, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    weights = onnx.load(tmp_path / "int8.onnx").graph.initializer
    kernels = [weight.data_type for weight in weights if weight.dims == [36, 256, 256]]
    assert kernels == [onnx.TensorProto.FLOAT] * 3
    assert OnnxNetwork(tmp_path / "int8.onnx").size == SIZE


def test_a_stock_network_runs_at_any_size_and_leaves_loggers_alone(tmp_path):
    resnet = dict(_delete_=True, type="ResNet", depth=18, stem_channels=8, base_channels=8)
    resnet |= dict(num_stages=1, strides=[1], dilations=[1], out_indices=[0])
    options = {"model.backbone": resnet} | stock_head("FCNHead", in_channels=8)
    level = logging.getLogger("onnxscript").level
    path, window = exported(tmp_path, "demo", options)
    assert logging.getLogger("onnxscript").level == level
    assert_same_scores(OnnxNetwork(path), window, SIZES)


def test_a_stock_head_that_pools_runs_at_any_size_on_our_backbone(tmp_path):
    options = stock_head("PSPHead", in_channels=192, pool_scales=(1, 3))
    path, window = exported(tmp_path, "demo", options)
    assert_same_scores(OnnxNetwork(path), window, SIZES)


def test_a_network_that_is_bound_to_one_size_refuses_others(tmp_path):
    path, window = exported(tmp_path, "demo", stock_head("SizeBoundHead", in_channels=192))
    network = OnnxNetwork(path)
    assert_same_scores(network, window, [SIZE])
    with pytest.raises(UserError, match=r"90x70.*for any size.*48x64.*--size 64 48"):
        network.scores(pixels((64, 48)).numpy())
    (tmp_path / "damaged.onnx").write_bytes(with_hole(path))
    with pytest.raises(UserError, match="is damaged"):
        OnnxNetwork(tmp_path / "damaged.onnx")


def test_one_channel_of_five_bands_with_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
    random = np.random.default_rng(0)
    for index in range(5):
        bands = random.normal(1000, 100, (64, 64, 5)).astype(np.float32)
        tifffile.imwrite(f"images/{index}.tif", bands, planarconfig="contig")
        Image.fromarray((bands[..., 4] > 1000).astype(np.uint8)).save(f"masks/{index}.png")
    assert run("prepare", "images", "masks", "--out", "data") == 0
    options = ["--cfg-options", *(f"{key}={value}" for key, value in ONE_CHANNEL.items())]
    assert (
        run(
            *["train", "demo", "--data-root", "data", "--work-dir", "run", "--iters", "1"], *options
        )
        == 0
    )
    trained = Trained.read("run/config.py", "run")
    export(trained, tmp_path / "model.onnx", (64, 64))

    filled = torch.from_numpy(bands).permute(2, 0, 1)[None].clone()
    filled[0, :, 10:13] = torch.tensor(trained.scheme().image_format.mean)[:, None, None]
    marked = filled.clone()
    marked[0, :, 10:13] = torch.tensor([np.nan, -9999, 3e38])[:, None]
    window = WindowModel(trained.model("cpu")).requires_grad_(False)
    scores = OnnxNetwork("model.onnx").scores(marked.permute(0, 2, 3, 1).numpy())
    assert distance(torch.from_numpy(scores), window(filled)[0].permute(0, 2, 3, 1)) < 1e-4
    probabilities = logits_of("model.onnx", marked).sigmoid()
    want = F.interpolate(window(filled)[0], (64, 64), mode="bilinear").softmax(1)
    assert distance(probabilities[:, 1], want[:, 1]) < 1e-4
    assert probabilities[:, 0].numpy() == pytest.approx(0.3)


def test_the_file_is_declared_as_documented(demo):
    path, _ = demo
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("image", ["batch", 3, *SIZE])]
    assert [x.name for x in session.get_outputs()] == ["logits", "scores"]
    assert session.get_outputs()[0].shape == ["batch", 4, *SIZE]
    network = OnnxNetwork(path)
    assert network.size == SIZE
    assert network.metadata == session.get_modelmeta().custom_metadata_map
    assert len(json.loads(network.metadata["classes"])) == 4
    with pytest.raises(Exception, match="invalid dimensions"):
        logits_of(path, torch.zeros(1, 3, 64, 64))


def test_other_programs_get_any_size_by_freeing_the_declared_one(demo):
    path, window = demo
    model = onnx.load(path)
    for declared in model.graph.input[0], model.graph.output[0]:
        height, width = declared.type.tensor_type.shape.dim[2:]
        height.dim_param, width.dim_param = "height", "width"
    image = pixels((50, 113)).permute(0, 3, 1, 2)
    want = F.interpolate(window(image)[0], (50, 113), mode="bilinear")
    assert distance(logits_of(model.SerializeToString(), image), want) < 1e-4


def test_a_changed_graph_is_trusted_only_at_its_declared_size(demo, tmp_path):
    path, window = demo
    model = onnx.load(path)
    onnx.save(model, tmp_path / "same.onnx")
    assert_same_scores(OnnxNetwork(tmp_path / "same.onnx"), window, [(40, 40)])
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "changed.onnx")
    network = OnnxNetwork(tmp_path / "changed.onnx")
    assert_same_scores(network, window, [SIZE])
    with pytest.raises(UserError, match="changed after export"):
        network.scores(pixels((40, 40)).numpy())


def without(path, key):
    model = onnx.load(path)
    kept = {entry.key: entry.value for entry in model.metadata_props if entry.key != key}
    onnx.helper.set_model_props(model, kept)
    return model.SerializeToString()


@pytest.mark.parametrize(
    "content, message",
    [
        (lambda path: b"", "no ONNX model"),
        (lambda path: b"<html>Not found</html>", "no ONNX model"),
        (lambda path: path.read_bytes()[:100_000], "cut short"),
        (with_hole, "is damaged.*delete the entry `checksum`"),
        (lambda path: without(path, "checksum").replace(b"Softmax", b"Softmix"), "Cannot load"),
        (lambda path: without(path, "label_values"), "not written by"),
        (lambda path: without(path, "spec"), "export` again"),
    ],
)
def test_a_bad_file_is_named(demo, tmp_path, content, message):
    (tmp_path / "bad.onnx").write_bytes(content(demo[0]))
    with pytest.raises(UserError, match=message) as refusal:
        OnnxNetwork(tmp_path / "bad.onnx")
    assert "bad.onnx" in str(refusal.value)


def test_weights_changed_on_purpose_run_without_the_checksum(demo, tmp_path):
    edited = tmp_path / "edited.onnx"
    edited.write_bytes(with_hole(demo[0]))
    edited.write_bytes(without(edited, "checksum"))
    assert OnnxNetwork(edited).scores(pixels(SIZE).numpy()).shape[-1] == 4


def test_the_runtime_is_told_not_to_report_before_it_is_imported():
    program = (
        "import os, sys, mmseg_volo_lite.predict.onnx_network;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert printed.split() == [b"1", b"False"]


def test_a_missing_file_or_device_is_named(demo, tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*absent.onnx"):
        OnnxNetwork(tmp_path / "absent.onnx")
    with pytest.raises(UserError, match=r"no device 'abacus'. Choose from .*cpu"):
        OnnxNetwork(demo[0], "abacus")
