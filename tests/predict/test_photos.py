import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from mmcv.image import imrescale
from mmengine.dataset import Compose
from PIL import Image

from benchmarks.baseline import build
from mmseg_volo import Predictor
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.recipes.loading import load_config
from mmseg_volo_lite.predict.stitching import decided
from mmseg_volo_lite.prepare.shapes import draw_scene
from tests.running import finish, metrics, refusal, run, start


def test_predict_keeps_going_and_overwrites_nothing(trained, tmp_path, capsys):
    names = ["a/x.png", "b/x.png", "b/x.JPG", "b/y[1].v2.png"]
    for seed, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_scene(seed)[0][: 20 + seed]).save(tmp_path / "in" / name)
    (tmp_path / "in/a/broken.png").write_bytes(b"not a picture")
    inputs = (tmp_path / "in/a", tmp_path / "in/b/*", tmp_path / "absent.png")
    message = refusal(
        capsys, "predict", "demo", trained, *inputs, "--out", tmp_path / "out", "--scale", "keep"
    )
    assert "broken.png" in message and "absent.png" in message
    masks = {Image.open(path).height: path for path in tmp_path.glob("out/masks/**/*.png")}
    assert sorted(masks) == [20, 21, 22, 23] and masks[23].name == "y[1].v2.png"
    assert len(list(tmp_path.glob("out/overlays/**/*.jpg"))) == 4
    assert np.array_equal(
        Predictor(trained, scale="keep")(draw_scene(3)[0][:23]), Image.open(masks[23])
    )


def test_predictions_replace_predictions_but_never_labels(trained, shapes, tmp_path, capsys):
    predict = ("predict", "demo", trained, shapes / "images/val", "--out")
    assert run(*predict, tmp_path / "out") == run(*predict, tmp_path / "out") == 0
    labels = shutil.copytree(shapes / "labels/val", tmp_path / "masks")
    assert "011.png" in refusal(capsys, *predict, tmp_path)
    assert "011.png" in refusal(capsys, "test", trained / "config.py", trained, "--out", labels)
    assert (labels / "011.png").read_bytes() == (shapes / "labels/val/011.png").read_bytes()


def test_tta_is_the_paper_s_loop_over_scales_and_flips():
    name, scale = "transnext_micro_upernet_ade20k", {"test_pipeline.1.scale": (256, 64)}
    cfg = load_config(name, tta=True, options=scale)
    paper = {"model.backbone.img_size": 800, "model.test_cfg.mode": "whole"}
    assert (cfg.model.backbone.img_size, cfg.model.test_cfg.mode) == tuple(paper.values())
    # The plain bias at 800 is 300 MB for each block, so a smaller one stands in for it.
    ours, stock = (
        build(name, stock=s, options=paper | {"model.backbone.img_size": 96}).eval()
        for s in (False, True)
    )
    image, want = draw_scene(0)[0][:70, :101].copy(), []
    with torch.no_grad():
        for ratio in 0.5, 0.75, 1.0, 1.25, 1.5, 1.75:
            resized = torch.from_numpy(
                imrescale(image, (int(256 * ratio), int(64 * ratio)))
            ).permute(2, 0, 1)
            for axes in (), (-1,):
                x = stock.data_preprocessor(dict(inputs=[resized.flip(axes)]))["inputs"]
                logits = stock.inference(x, [dict(ori_shape=x.shape[2:], img_shape=x.shape[2:])])
                want.append(F.interpolate(logits, (70, 101), mode="bilinear").softmax(1).flip(axes))
        item = Compose(cfg.test_dataloader.dataset.pipeline[-1:])(
            dict(img=image, ori_shape=(70, 101))
        )
        views = (dict(inputs=[x], data_samples=[sample]) for x, sample in zip(*item.values()))
        fields = [ours.test_step(view)[0].seg_logits.field for view in views]
        got = torch.cat([band.probabilities for band in decided(fields, with_probabilities=True)])
    torch.testing.assert_close(got.permute(2, 0, 1), torch.cat(want).mean(0), atol=1e-5, rtol=1e-3)


def run_onnx(path, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return session.run(["logits"], dict(image=images.transpose(0, 3, 1, 2).astype(np.float32)))[
        0
    ], session


def test_five_bands_from_files_to_onnx(trained, tmp_path, monkeypatch):
    """The labels depend on band 5 alone. The run fine-tunes a three-band, four-class checkpoint."""
    monkeypatch.chdir(tmp_path)
    for folder in "images", "masks":
        (tmp_path / folder).mkdir()
    for seed in range(8):
        labels = draw_scene(seed)[1] > 0
        bands = np.random.default_rng(seed).integers(0, 400, (128, 128, 5), np.uint16)
        bands[..., 4] += labels * np.uint16(3000)
        tifffile.imwrite(
            f"images/{seed}.tif", bands, planarconfig="contig", photometric="minisblack"
        )
        Image.fromarray(labels).save(f"masks/{seed}.png")
    assert run("prepare", "images", "masks", "--out", "data") == 0
    assert (
        run(
            "train",
            "demo",
            "--data-root",
            "data",
            "--work-dir",
            "run",
            "--iters",
            40,
            "--cfg-options",
            f"load_from={trained}",
        )
        == 0
    )
    assert metrics(tmp_path / "run")["mIoU"] > 80
    photos = load_config("run/config.py", trained_on=Trained.read("demo", trained).scheme()).model
    assert (photos.backbone.get("in_channels", 3), photos.data_preprocessor.mean[0]) == (3, 123.675)
    shutil.rmtree("data")  # the checkpoint knows the scaling
    mask = Predictor("demo", "run")("images/7.tif")
    assert (mask == labels).mean() > 0.93
    assert run("export", "run/config.py", "run", "--out", "model.onnx") == 0
    for image in bands, bands[:70, :99], np.tile(bands, (2, 2, 1))[:200]:
        for tta in False, True:
            want, got = (Predictor(model, tta=tta)(image) for model in ("run", "model.onnx"))
            assert (got == want).mean() > 0.999
    logits, session = run_onnx("model.onnx", bands[None])
    assert (logits[0].argmax(0) == mask).mean() > 0.999
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["0", "1"]
    with pytest.raises(Exception, match="invalid dimensions"):
        run_onnx("model.onnx", bands[None, :96])


def test_volo_upernet_exports_at_a_size_that_it_pads(tmp_path):
    torch.save(
        dict(state_dict=build("volo_upernet_ade20k").state_dict()), checkpoint := tmp_path / "a.pth"
    )
    assert (
        run(
            "export",
            "volo_upernet_ade20k",
            checkpoint,
            "--out",
            tmp_path / "a.onnx",
            "--size",
            70,
            90,
        )
        == 0
    )
    image = draw_scene(0)[0][:70, :90]
    want = Predictor(
        "volo_upernet_ade20k", checkpoint, options={"test_pipeline.1.scale": (90, 70)}
    )(image)
    assert (run_onnx(tmp_path / "a.onnx", image[None])[0][0].argmax(0) == want).mean() > 0.999


def test_names_stay_text_under_the_c_locale(shapes, tmp_path):
    names = ["地面 'a'", '<script>alert("x")</script>', "{{$HOME}}", "a\\b"]
    source = shutil.copytree(shapes, tmp_path / "图 \"片' {{fileDirname}}")
    (source / "classes.txt").write_text("\n".join(names), "utf-8")
    for words in (
        ("prepare", "images/train", "labels/train", "--classes", "classes.txt", "--out", "数据"),
        ("train", "demo", "--data-root", "数据", "--work-dir", "运行", "--iters", 2),
    ):
        finish(start("mmseg-volo", *words, cwd=source, env=dict(LC_ALL="C")))
    work = source / "运行"
    assert list(metrics(work)["IoU"]) == names
    assert load_config(work / "config.py").train_dataloader.dataset.data_root == str(
        source / "数据"
    )
    report = (work / "report.html").read_text("utf-8")
    assert "<script" not in report and "&lt;script&gt;" in report and "地面" in report


def test_another_image_of_the_same_name_keeps_its_mask(trained, tmp_path, capsys):
    for seed, day in enumerate(["day1", "day2"]):
        (tmp_path / day).mkdir()
        Image.fromarray(draw_scene(seed)[0]).save(tmp_path / day / "IMG_0001.png")
    predict = ("predict", "demo", trained, "--out", tmp_path / "out")
    assert run(*predict, tmp_path / "day1") == 0
    first = (tmp_path / "out/masks/IMG_0001.png").read_bytes()
    assert "another image" in refusal(capsys, *predict, tmp_path / "day2")
    assert (tmp_path / "out/masks/IMG_0001.png").read_bytes() == first
    assert run(*predict, (tmp_path / "day1").rename(tmp_path / "moved")) == 0
    assert "no export" in refusal(capsys, "export", "demo", trained, "--out", trained / "config.py")


def test_one_output_channel_is_padded_like_any_other():
    head = {"model.decode_head.num_classes": 2, "model.decode_head.out_channels": 1}
    head["model.decode_head.loss_decode.use_sigmoid"] = True
    model, image = build("volo_segformer_ade20k", options=head).eval(), torch.randn(1, 3, 45, 70)
    with torch.no_grad():
        padded = F.interpolate(model(F.pad(image, (0, 10, 0, 3))), (48, 80), mode="bilinear")
        want = padded[..., :45, :70]
        torch.testing.assert_close(model.predict(image)[0].seg_logits.data, want[0].sigmoid())
        torch.testing.assert_close(model.encode_decode(image, [dict(img_shape=(45, 70))]), want)
