"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any

_ARGUMENTS: dict[str, dict[str, Any]] = {
    "config": dict(metavar="CONFIG", help="a config file, or a name that `configs` lists"),
    "checkpoint": dict(
        metavar="CHECKPOINT", help="a file, a URL, or a work dir (its best, else its last)"
    ),
    "--data-root": dict(type=Path, metavar="D", help="the data set's folder"),
    "--work-dir": dict(type=Path, metavar="W", help="where results go (default: work_dirs/CONFIG)"),
    "--amp": dict(action="store_true", help="compute in half precision"),
    "--compile": dict(action="store_true", help="compile the backbone with torch.compile"),
    "--tta": dict(action="store_true", help="average over scales and flips, as the papers do"),
    "--cfg-options": dict(
        nargs="+",
        action="extend",
        default=[],
        metavar="K=V",
        help="change the config; applied last",
    ),
    "--launcher": dict(
        choices=["none", "pytorch", "slurm", "mpi"], default="none", help="what started the ranks"
    ),
}
_WITH_TORCH = "mmseg_volo.commands"
_RUN_FLAGS = ("--data-root", "--work-dir", "--amp", "--compile", "--cfg-options", "--launcher")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mmseg-volo", description="Semantic segmentation with VOLO and TransNeXt."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: str, purpose: str, *shared: str) -> argparse.ArgumentParser:
        own = commands.add_parser(run.split(":")[1], help=purpose, description=purpose)
        own.set_defaults(run=run)
        for name in shared:
            own.add_argument(name, **_ARGUMENTS[name])
        own.add_argument("--traceback", action="store_true", help="show where an error was raised")
        if "--launcher" in shared:  # `torch.distributed.launch` passes it
            own.add_argument(
                "--local_rank", "--local-rank", type=int, default=0, help=argparse.SUPPRESS
            )
        return own

    add = command(f"{_WITH_TORCH}.runs:train", "train a model", "config", *_RUN_FLAGS).add_argument
    add("--iters", type=int, metavar="N", help="optimiser steps; rescales the schedule")
    add("--from-scratch", action="store_true", help="start without pretrained weights")
    add("--resume", action="store_true", help="continue the work dir's run, if it holds one")

    add = command(
        f"{_WITH_TORCH}.runs:test",
        "score a checkpoint",
        "config",
        "checkpoint",
        *_RUN_FLAGS,
        "--tta",
    ).add_argument
    add("--split", choices=["val", "test"], default="val", help="`test` has no labels: use --out")
    add("--out", type=Path, metavar="O", help="write the masks here")
    add("--show-dir", type=Path, metavar="S", help="write overlays here")
    add("--show", action="store_true", help="display each overlay")
    add("--wait-time", type=float, default=2, metavar="SECONDS", help="for --show (default: 2)")

    add = command(f"{__package__}.data:score", "score saved masks against labels").add_argument
    add("predictions", type=Path, metavar="PREDICTIONS", help="a folder of masks")
    add("labels", type=Path, metavar="LABELS", help="a folder of label files with the same names")
    add("--dataset", required=True, help="ade20k, cityscapes, or a prepared data set's folder")
    add(
        "--label-form",
        choices=["prepared", "source"],
        help="whether LABELS are numbered as `prepare` writes them, or like the masks given to it",
    )
    add("--json", action="store_true", help="print what metrics.json would hold")

    prepare = command(f"{__package__}.data:prepare", "make a data set from your images and masks")
    add = prepare.add_argument
    add("images", type=Path, metavar="IMAGES", help="a folder of images")
    add("masks", type=Path, metavar="MASKS", help="a folder of masks with matching names")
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
    add = prepare.add_mutually_exclusive_group().add_argument
    add("--val", type=Path, nargs=2, metavar=("IMAGES", "MASKS"), help="the validation set")
    add(
        "--val-fraction", type=float, default=0.2, metavar="F", help="share held out (default: 0.2)"
    )

    command(
        f"{_WITH_TORCH}.models:check",
        "list every fault in a data set",
        "config",
        "--data-root",
        "--cfg-options",
    )

    shared = ("config", "checkpoint", "--cfg-options")
    add = command(
        f"{_WITH_TORCH}.models:predict", "write masks and overlays", *shared, "--tta", "--amp"
    ).add_argument
    add("inputs", nargs="+", metavar="INPUT", help="image files, folders and globs")
    add("--out", type=Path, required=True, metavar="O", help="gets masks/ and overlays/")

    add = command(f"{_WITH_TORCH}.models:export", "write the model as ONNX", *shared).add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="the .onnx file")
    add(
        "--size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="the input size (default: the crop size)",
    )

    command(f"{_WITH_TORCH}.models:configs", "list the shipped configs")
    return parser
