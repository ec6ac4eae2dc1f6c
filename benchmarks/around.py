"""Everything around the model, beside stock MMSegmentation, on generated files."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from mmseg.evaluation import IoUMetric
from mmseg.registry import DATASETS, MODELS
from PIL import Image

from benchmarks.baseline import build, stock_model_config
from benchmarks.timing import Row, take_turns
from mmseg_volo.engine.metric import ExactIoUMetric
from mmseg_volo.recipes.loading import load_config
from mmseg_volo_lite.cli import main
from mmseg_volo_lite.labels.scheme import public_scheme
from mmseg_volo_lite.scoring.score import score

# Each data set's size, stock class, and the names of an image and its labels.
LAYOUTS = {
    "ade20k": (
        (512, 683),
        "ADE20KDataset",
        "images/validation/{}.jpg",
        "annotations/validation/{}.png",
    ),
    "cityscapes": (
        (1024, 2048),
        "CityscapesDataset",
        "leftImg8bit/val/a/{}_leftImg8bit.png",
        "gtFine/val/a/{}_gtFine_labelTrainIds.png",
    ),
}


def write_files(root: Path, data: str, count: int) -> None:
    """Blotchy scenes, with enough noise that they compress like photographs."""
    (height, width), _, *names = LAYOUTS[data]
    for index in range(count):
        random = np.random.default_rng(index)
        field = cv2.resize(random.random((6, 9, 4)), (width, height), interpolation=cv2.INTER_CUBIC)
        image = (255 * field[..., :3] + random.normal(0, 1, (height, width, 3))).clip(0, 255)
        for name, content in zip(names, (image, (12 * field[..., 3]).clip(0, 17) + 1)):
            (path := root / name.format(f"a_{index:06}_000019")).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(content.astype(np.uint8)).save(path)


def _stock_pipeline(ours: list[dict]) -> list[dict]:
    crop = ours[2]
    return [
        *ours[:2],
        dict(
            type="RandomResize",
            scale=crop["scale"],
            ratio_range=crop["ratio_range"],
            keep_ratio=True,
        ),
        dict(type="RandomCrop", crop_size=crop["crop_size"], cat_max_ratio=crop["cat_max_ratio"]),
        dict(type="RandomFlip", prob=crop["flip_prob"]),
        dict(type="PhotoMetricDistortion"),
        ours[-1],
    ]


def _read_all(dataset: Any) -> None:
    np.random.seed(0)
    for index in range(32):
        dataset[index % len(dataset)]


def pipeline() -> Iterator[Row]:
    init_default_scope("mmseg")
    threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1), cv2.setNumThreads(0)  # as in a loader's worker
    for data, (size, stock_type, *_) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as root:
            write_files(Path(root), data, 4)
            cfg = load_config(f"volo_upernet_{data}", data_root=Path(root))
            ours = dict(cfg.val_dataloader.dataset, pipeline=cfg.train_pipeline)
            stock = dict(ours, type=stock_type, pipeline=_stock_pipeline(cfg.train_pipeline))
            times = take_turns(*(partial(_read_all, DATASETS.build(d)) for d in (stock, ours)))
        yield Row(
            f"training sample from a {size[1]}x{size[0]} file",
            1000 * times[0] / 32,
            1000 * times[1] / 32,
            "ms",
        )
    torch.set_num_threads(threads[0]), cv2.setNumThreads(threads[1])


def _measure(metric: Any, pairs: Any) -> None:
    metric.dataset_meta = public_scheme("ade20k").to_meta()
    for labels, mask in pairs:
        metric.process({}, [dict(gt_sem_seg=dict(data=labels), pred_sem_seg=dict(data=mask))])


def _pairs_in(folder: Path) -> Iterator[list[torch.Tensor]]:
    for path in sorted(folder.iterdir()):
        yield [torch.from_numpy(np.asarray(Image.open(path)).astype(np.int64))[None] for _ in "ab"]


def scoring() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root), "ade20k", 100)
        folder = Path(root, "annotations/validation")
        pairs = list(_pairs_in(folder))
        stock, ours = take_turns(
            lambda: _measure(IoUMetric(), pairs), lambda: _measure(ExactIoUMetric(), pairs)
        )
        yield Row("metric, 100 masks in memory", stock, ours)
        stock, ours = take_turns(
            lambda: _measure(IoUMetric(), _pairs_in(folder)),
            lambda: score(folder, folder, public_scheme("ade20k")),
        )
        yield Row("score, 100 pairs of files", stock, ours)


def whole_runs() -> Iterator[Row]:
    name = "volo_upernet_ade20k"
    with tempfile.TemporaryDirectory() as folder:
        write_files(root := Path(folder), "ade20k", 4)
        torch.save(dict(state_dict=build(name).state_dict()), checkpoint := root / "weights.pth")
        cfg = load_config(name, data_root=root, from_scratch=True)
        loader = dict(cfg.test_dataloader, sampler=dict(type="DefaultSampler", shuffle=False))
        loader["dataset"] = dict(loader["dataset"], type="ADE20KDataset")
        stock_cfg = dict(
            model=stock_model_config(cfg.model),
            default_scope="mmseg",
            log_level="ERROR",
            load_from=str(checkpoint),
            test_dataloader=loader,
            test_cfg=dict(),
            test_evaluator=dict(type="IoUMetric"),
            work_dir=folder,
        )
        words = ["test", name, str(checkpoint), "--data-root", folder, "--work-dir", folder]
        stock, ours = take_turns(
            lambda: Runner.from_cfg(stock_cfg).test(), lambda: main(words), rounds=1, warm_up=0
        )
        yield Row(f"test on 4 images {name}", stock, ours)
    stock, ours = take_turns(*(partial(MODELS.build, c) for c in (stock_cfg["model"], cfg.model)))
    yield Row(f"building {name}", stock, ours)
    starts = ([sys.executable, "-c", f"import {module}"] for module in ("mmseg.apis", "mmseg_volo"))
    stock, ours = take_turns(*(partial(subprocess.run, command, check=True) for command in starts))
    yield Row("start-up (imports)", stock, ours)
