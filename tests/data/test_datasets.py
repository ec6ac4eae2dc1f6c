import json
import shutil

import numpy as np
import pytest
from mmengine.registry import init_default_scope
from PIL import Image

from mmseg_volo.data.building import build_dataset
from mmseg_volo.recipes.loading import load_config
from mmseg_volo_lite.errors import UserError
from tests.running import metrics, refusal, run


@pytest.fixture
def root(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


def change(path, how, **options):
    Image.fromarray(how(np.array(Image.open(path)))).save(path, **options)


FAULTS = {
    "value 7": lambda mask, image: change(mask, lambda x: x + 7),
    "colours": lambda mask, image: change(mask, lambda x: np.dstack([x, x, x + 1])),
    "value 256": lambda mask, image: change(mask, lambda x: x.astype(np.uint16) + 256),
    "JPEG": lambda mask, image: change(mask, lambda x: x, format="JPEG"),
    "same size": lambda mask, image: change(mask, lambda x: x[1:]),
    "uint16": lambda mask, image: change(image, lambda x: x[..., 0].astype(np.uint16)),
    "no mask": lambda mask, image: mask.unlink(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_training_names_a_faulty_file(fault, root, tmp_path, capsys):
    FAULTS[fault](root / "labels/train/005.png", root / "images/train/005.png")
    options = ("--iters", 3, "--cfg-options", "train_dataloader.num_workers=1")
    message = refusal(
        capsys, "train", "demo", "--data-root", root, "--work-dir", tmp_path, *options
    )
    assert fault in message and "005.png" in message and "Traceback" not in message


def test_check_lists_all_faults_at_once(root, capsys):
    assert run("check", "demo", "--data-root", root) == 0
    for index, make in enumerate(FAULTS.values()):
        make(root / f"labels/train/00{index}.png", root / f"images/train/00{index}.png")
    assert run("check", "demo", "--data-root", root) == 2
    lines = capsys.readouterr().out.splitlines()
    for index, fault in enumerate(FAULTS):
        assert any(f"00{index}.png" in line and fault in line for line in lines)


def test_masks_of_0_and_255_get_no_perfect_score(root, tmp_path, capsys):
    for path in root.glob("labels/*/*"):
        change(path, lambda x: (x > 0) * np.uint8(255))
    assert "0 and 255" in refusal(
        capsys, "train", "demo", "--data-root", root, "--work-dir", tmp_path
    )
    assert run("check", "demo", "--data-root", root) == 2


def test_missing_data_says_where_to_get_it(tmp_path, capsys):
    words = (
        "train",
        "transnext_micro_segformer_ade20k",
        "--data-root",
        tmp_path,
        "--work-dir",
        tmp_path,
    )
    message = refusal(capsys, *words)
    assert "sceneparsing.csail.mit.edu" in message and "annotations/" in message


def test_cityscapes_as_downloaded_agrees_with_the_official_scripts(tmp_path, capsys):
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official
    from cityscapesscripts.helpers.labels import id2label

    random, root = np.random.default_rng(0), tmp_path / "cityscapes"
    for split, frame in ((s, f) for s in ("train", "val", "test") for f in range(2)):
        ids = np.kron(random.integers(0, 34, (8, 16)), np.ones((8, 8))).astype(np.uint8)
        files = dict(leftImg8bit=np.dstack([ids * 7] * 3), gtFine_labelIds=ids, gtFine_color=ids)
        for ending, content in files.items():
            folder = root / ending.split("_")[0] / split / "ulm"
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(folder / f"ulm_00000{frame}_000019_{ending}.png")
    small = ["--cfg-options", "train_cfg.batch_size=2", "model.data_preprocessor.size=(64,64)"]
    small += [
        "train_pipeline.2.crop_size=(64,64)",
        "train_pipeline.2.scale=(128,64)",
        "test_pipeline.1.scale=(128,64)",
    ]
    for name in "volo_segformer_cityscapes", "transnext_micro_segformer_cityscapes":
        work = tmp_path / name
        assert (
            run(
                "train",
                name,
                "--data-root",
                root,
                "--work-dir",
                work,
                "--from-scratch",
                "--iters",
                2,
                *small,
            )
            == 0
        )
    test = ("test", work / "config.py", work)
    assert run(*test, "--out", tmp_path / "val") == 0
    labels = sorted(root.glob("gtFine/val/*/*labelIds.png"))
    official.args.evalInstLevelScore, official.args.JSONOutput, official.args.quiet = (
        False,
        False,
        True,
    )
    official.args.exportFile, official.args.predictionPath = (
        str(tmp_path / "a.json"),
        str(tmp_path / "val"),
    )
    predictions = [official.getPrediction(official.args, str(path)) for path in labels]
    want = official.evaluateImgLists(predictions, [*map(str, labels)], official.args)[
        "averageScoreClasses"
    ]
    assert want > 0
    assert metrics(work / "test")["mIoU"] == pytest.approx(100 * want, abs=1e-9)

    for path in labels:
        change(path, np.vectorize(lambda value: np.uint8(id2label[value].trainId)))
        path.rename(path.with_name(path.name.replace("labelIds", "labelTrainIds")))
    capsys.readouterr()
    assert (
        run("score", tmp_path / "val", root / "gtFine/val", "--dataset", "cityscapes", "--json")
        == 0
    )
    assert json.loads(capsys.readouterr().out)["mIoU"] == pytest.approx(100 * want, abs=1e-9)
    assert (
        run(
            *test,
            "--split",
            "test",
            "--tta",
            "--out",
            tmp_path / "test",
            "--show-dir",
            tmp_path / "show",
        )
        == 0
    )
    assert len(list(tmp_path.glob("test/ulm_*.png"))) == len(list(tmp_path.glob("show/*.jpg"))) == 2


def test_a_wrappers_own_pipeline_is_checked_too(root):
    description = json.loads((root / "dataset.json").read_text())
    description["image_format"] = dict(bands=1, dtype="uint16", mean=[900], std=[200])
    (root / "dataset.json").write_text(json.dumps(description))
    inner = load_config("demo", data_root=root).train_dataloader.dataset
    inner.pipeline = inner.pipeline[:2]
    steps = [dict(type="PhotoMetricDistortion")]
    init_default_scope("mmseg")
    with pytest.raises(UserError, match="is for 8-bit colour"):
        build_dataset(dict(type="MultiImageMixDataset", dataset=inner, pipeline=steps))
