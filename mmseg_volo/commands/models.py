"""The commands that read a config but start no run."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmseg_volo.data.building import build_dataset, label_readers
from mmseg_volo.data.datasets import folders_of, is_plain_folders, scheme_of
from mmseg_volo.data.steps import with_ignored
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.recipes.catalogue import PUBLISHED, config_names, config_path
from mmseg_volo.recipes.draft import SPLITS, dataset_keys, value_at
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.options import parse_options
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.scheme import IGNORED
from mmseg_volo_lite.predict.onnx_file import OnnxFile
from mmseg_volo_lite.predict.predictor import is_exported
from mmseg_volo_lite.prepare.check import check_folders, check_pairs
from mmseg_volo_lite.tables import table_text


def _check_dataset(cfg: dict, ignored: set[int]) -> tuple[list[str], np.ndarray, int]:
    """The faults, the pixels of each class, and the number of images."""
    if is_plain_folders(cfg):  # so that images without masks are listed with the other faults
        images, masks = folders_of(cfg)
        return check_folders(images, masks, with_ignored(scheme_of(cfg), ignored))
    dataset = build_dataset(cfg, ignored)
    if not (readers := label_readers(dataset)):
        raise UserError(f"`check` cannot follow the label loader of this {cfg['type']}.")
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    pairs = [(Path(info["img_path"]), Path(info["seg_map_path"])) for info in infos]
    faults, pixels = check_pairs(pairs, readers[0].scheme)
    numbers = [readers[0].label_map.get(number, number) for number in range(256)]
    return faults, np.bincount(numbers, pixels, 256), len(pairs)


def check(args: Namespace) -> None:
    """Print each split's class shares and every fault in its files. Raises if there is one."""
    options = parse_options(args.cfg_options)
    cfg = load_config(args.config, data_root=args.data_root, options=options)
    init_default_scope(cfg.get("default_scope", "mmseg"))
    ignored = {value_at(cfg, "model.decode_head.ignore_index", IGNORED)}
    faults: list[str] = []
    columns: dict[str, np.ndarray] = {}
    seen = []
    for split in SPLITS:
        pixels, images = np.zeros(256), 0
        for dataset in (value_at(cfg, key) for key in dataset_keys(cfg, split)):
            files = {key: value for key, value in dataset.items() if key != "pipeline"}
            if files not in seen and value_at(dataset, "data_prefix.seg_map_path"):
                seen.append(files)
                classes = scheme_of(dataset).classes
                found, own_pixels, own_images = _check_dataset(dataset, ignored)
                faults += found
                pixels += own_pixels
                images += own_images
        if images or (faults and not columns):
            columns[f"{split} ({images} images)"] = pixels / max(pixels.sum(), 1)
    if not seen:
        raise UserError(f"{args.config} has no data set with a data_prefix.seg_map_path.")
    shares = np.array(list(columns.values())).T
    named = [*enumerate(classes), (IGNORED, "(ignored)")]
    rows = [(name, *(f"{share:.2%}" for share in shares[label])) for label, name in named]
    print(table_text(("class", *columns), rows, "<" + ">" * len(columns)))
    print("\n".join(faults) or "No faults.")
    if faults:
        raise UserError(f"Faults found: {len(faults)}, listed above.")


def export(args: Namespace) -> None:
    """Write the ONNX file, and say how close it is to PyTorch and what it cannot do."""
    from mmseg_volo.deploy.export import export

    if is_exported(args.checkpoint or args.model):
        raise UserError(
            f"{args.checkpoint or args.model} is exported already. Give its checkpoint."
        )
    trained = Trained.read(args.model, args.checkpoint, options=parse_options(args.cfg_options))
    shape, distance = export(trained, args.out, args.size)
    print(
        f"Wrote {args.out}, which takes images of shape (N, {', '.join(map(str, shape))}). "
        f"ONNX Runtime's logits are within {distance:.1e} of PyTorch's."
    )
    metadata = OnnxFile(args.out.read_bytes()).metadata
    if obstacle := json.loads(metadata["spec"])["obstacle"]:
        print(f"The model also needs {obstacle}, so `predict` takes only its checkpoint.")
    elif "any_size" not in metadata:
        print("Its network runs at that size alone, so `predict` refuses smaller images.")


def configs(args: Namespace) -> None:
    """Print the shipped configs, with their parameter counts and published scores."""
    init_default_scope("mmseg")
    rows = []
    for name in config_names():
        with torch.device("meta"):  # shapes only
            model = MODELS.build(Config.fromfile(config_path(name)).model)
        parameters = sum(tensor.numel() for tensor in model.parameters())
        published = (figure or "-" for figure in PUBLISHED.get(name, (None, None)))
        rows.append((name, f"{parameters / 1e6:.1f}M", *published))
    print(table_text(("config", "parameters", "published mIoU", "multi-scale"), rows, "<>>>"))
