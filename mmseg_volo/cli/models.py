"""The commands that read a config but start no run."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmseg_volo.catalogue import PUBLISHED, config_names, config_path
from mmseg_volo.cli.parser import parse_options
from mmseg_volo.config import datasets_in, load_config
from mmseg_volo.data.check import check_folders
from mmseg_volo.data.datasets import folders_of, scheme_of
from mmseg_volo.data.scheme import IGNORED
from mmseg_volo.errors import UserError
from mmseg_volo.predict import Predictor
from mmseg_volo.tables import table_text
from mmseg_volo.trained import Trained


def check(args: Namespace) -> None:
    cfg = load_config(
        args.config, data_root=args.data_root, options=parse_options(args.cfg_options)
    )
    faults: list[str] = []
    columns, seen = {}, []
    for split, dataset in datasets_in(cfg):
        scheme = scheme_of(dataset)
        folders: list[Path] = folders_of(dataset)
        if folders not in seen and len(folders) == 2:
            seen.append(folders)
            found, pixels, images = check_folders(folders[0], folders[1], scheme)
            faults += found
            columns[f"{split} ({images} images)"] = pixels / max(pixels.sum(), 1)
    shares = np.array(list(columns.values())).T
    named = [*enumerate(scheme.classes), (IGNORED, "(ignored)")]
    rows = [(name, *(f"{share:.2%}" for share in shares[label])) for label, name in named]
    print(table_text(("class", *columns), rows, "<" + ">" * len(columns)))
    print("\n".join(faults) or "No faults.")
    if faults:
        raise UserError(f"Faults found: {len(faults)}, listed above.")


def predict(args: Namespace) -> None:
    options = parse_options(args.cfg_options)
    predictor = Predictor(args.config, args.checkpoint, tta=args.tta, amp=args.amp, options=options)
    done, faults = predictor.write(args.inputs, args.out)
    if done:
        print(
            f"Wrote {done} masks to {args.out / 'masks'}, and overlays to {args.out / 'overlays'}."
        )
    if faults:
        print("\n".join(faults), file=sys.stderr)
        raise UserError(f"Inputs that got no mask: {len(faults)}, listed above.")


def export(args: Namespace) -> None:
    from mmseg_volo.export import export

    trained = Trained.read(args.config, args.checkpoint, options=parse_options(args.cfg_options))
    shape, distance = export(trained, args.out, args.size)
    print(
        f"Wrote {args.out}, which takes images of shape (N, {', '.join(map(str, shape))}). "
        f"ONNX Runtime's logits are within {distance:.1e} of PyTorch's."
    )


def configs(args: Namespace) -> None:
    init_default_scope("mmseg")
    rows = []
    for name in config_names():
        with torch.device("meta"):  # shapes only
            model = MODELS.build(Config.fromfile(config_path(name)).model)
        parameters = sum(tensor.numel() for tensor in model.parameters())
        published = (figure or "-" for figure in PUBLISHED.get(name, (None, None)))
        rows.append((name, f"{parameters / 1e6:.1f}M", *published))
    print(table_text(("config", "parameters", "published mIoU", "multi-scale"), rows, "<>>>"))
