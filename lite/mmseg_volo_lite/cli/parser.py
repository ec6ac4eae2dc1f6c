"""The commands and their flags."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "config": dict(metavar="CONFIG", help="a config file, or a name that `configs` lists"),
    "model": dict(
        metavar="MODEL",
        help="a work dir (its best), a checkpoint or an .onnx file; or CONFIG CHECKPOINT",
    ),
    "checkpoint": dict(
        nargs="?", metavar="CHECKPOINT", help="after a CONFIG: a file, URL or work dir"
    ),
    "--data-root": dict(type=Path, metavar="D", help="the data set's folder"),
    "--work-dir": dict(type=Path, metavar="W", help="where results go (default: work_dirs/CONFIG)"),
    "--amp": dict(action="store_true", help="compute in half precision"),
    "--compile": dict(action="store_true", help="compile the backbone with torch.compile"),
    "--tta": dict(action="store_true", help="average over scales and flips, as the papers do"),
    "--cfg-options": dict(
        nargs="+", action="extend", default=[], metavar="K=V", help="change the config"
    ),
    "--launcher": dict(
        choices=["none", "pytorch", "slurm", "mpi"], default="none", help="what started the ranks"
    ),
}
_RUN_FLAGS = ("--data-root", "--work-dir", "--amp", "--compile", "--cfg-options", "--launcher")


def _build_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command."""
    parser = argparse.ArgumentParser(
        "mmseg-volo", description="Semantic segmentation with VOLO and TransNeXt."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, purpose: str, *shared: str) -> argparse.ArgumentParser:
        """`module` has a function of the command's name. Those in `commands` need PyTorch."""
        own = commands.add_parser(name, help=purpose, description=purpose)
        own.set_defaults(command=name, module=module)
        for argument in shared:
            own.add_argument(argument, **_ARGUMENTS[argument])
        own.add_argument("--traceback", action="store_true", help="show where an error was raised")
        if "--launcher" in shared:  # `torch.distributed.launch` passes it
            own.add_argument(
                "--local_rank", "--local-rank", type=int, default=0, help=argparse.SUPPRESS
            )
        return own

    add = command("train", "commands.runs", "train a model", "config", *_RUN_FLAGS).add_argument
    add("--iters", type=int, metavar="N", help="optimiser steps; rescales the schedule")
    add("--minutes", type=float, metavar="M", help="for quickstart: how long the command takes")
    add("--backbone", metavar="NAME", help="for quickstart: one of ours, or a timm model")
    add("--from-scratch", action="store_true", help="start without pretrained weights")
    add("--resume", action="store_true", help="continue the work dir's run, if it holds one")

    add = command(
        "test", "predicting", "score a model", "model", "checkpoint", *_RUN_FLAGS, "--tta"
    ).add_argument
    add(
        "--split",
        choices=["train", "val", "test"],
        default="val",
        help="`train` finds bad labels; `test` has no labels, so use --out",
    )
    add("--out", type=Path, metavar="O", help="write the masks here")
    add("--show-dir", type=Path, metavar="S", help="write overlays here")
    add("--show", action="store_true", help="display each overlay")
    add("--wait-time", type=float, default=2, metavar="SECONDS", help="for --show (default: 2)")

    add = command("score", "data", "score saved masks against labels").add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a folder of masks, or one mask")
    add("labels", type=Path, metavar="LABELS", help="label files with the same names, or one")
    add("--dataset", required=True, help="ade20k, cityscapes, or a prepared data set's folder")
    add(
        "--label-form",
        choices=["prepared", "source"],
        help="whether LABELS are numbered as `prepare` writes them, or like the masks given to it",
    )
    add("--work-dir", type=Path, metavar="W", help="gets per_image.csv (default: this folder)")
    add("--json", action="store_true", help="print what metrics.json would hold")

    prepare = command("prepare", "data", "make a data set from your images and labels")
    add = prepare.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of images, or one scene")
    add(
        "labels",
        type=Path,
        metavar="LABELS",
        help="masks, annotations or a map's polygons: a folder or a file",
    )
    add("--out", type=Path, required=True, metavar="D", help="a new folder for the data set")
    add(
        "--classes",
        type=Path,
        metavar="FILE",
        help="class names, with values or colours if need be",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="VALUE",
        help="a mask value, R,G,B, class name, `transparent` or `unlisted`; can be repeated",
    )
    add("--field", metavar="NAME", help="of a vector file, which holds the class")
    add(
        "--unlabelled",
        choices=["background", "ignore"],
        help="pixels under no shape, or with a mask's no-data value; `ignore` is for sparse labels",
    )
    add("--unannotated", choices=["empty", "skip"], help="images that have no annotation")
    add = prepare.add_mutually_exclusive_group().add_argument
    add("--val", type=Path, nargs=2, metavar=("IMAGES", "LABELS"), help="the validation set")
    add(
        "--val-fraction", type=float, default=0.2, metavar="F", help="share held out (default: 0.2)"
    )

    add = command("stack", "data", "join bands that are kept in separate files").add_argument
    add("folder", type=Path, metavar="FOLDER", help="files such as scene_B02.tif and scene_B03.tif")
    add(
        "--bands", nargs="+", required=True, metavar="BAND", help="their names, in the order wanted"
    )
    add("--out", type=Path, required=True, metavar="O", help="a new folder for the images")

    command(
        "check",
        "commands.models",
        "list every fault in a data set",
        "config",
        "--data-root",
        "--cfg-options",
    )

    shared = ("model", "--cfg-options")
    add = command(
        "predict", "predicting", "write masks and overlays", *shared, "--tta", "--amp"
    ).add_argument
    add("inputs", nargs="+", metavar="INPUT", help="images, videos, folders and globs")
    add(
        "--scale",
        choices=["keep", "fit"],
        help="keep: objects are as large as in training; fit: the view is as wide as in training",
    )
    add(
        "--confidence",
        action="store_true",
        help="also write the best class's probability, and list the least sure images",
    )
    add(
        "--format",
        choices=["labelme", "coco", "cvat", "yolo", "geojson"],
        help="also write shapes for this tool, to be corrected there",
    )
    add("--out", type=Path, required=True, metavar="O", help="gets masks/ and overlays/")

    add = command(
        "export", "commands.models", "write the model as ONNX", *shared, "checkpoint"
    ).add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="the .onnx file")
    add(
        "--size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="the input size (default: the crop size)",
    )

    command("configs", "commands.models", "list the shipped configs")
    return parser, commands.choices


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Flags may stand between a command's other arguments."""
    parser, commands = _build_parsers()
    if words and words[0] in commands:
        return commands[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)
