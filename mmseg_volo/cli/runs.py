"""`train` and `test`."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from torch import distributed

from mmseg_volo.cli.parser import parse_options
from mmseg_volo.config import load_config
from mmseg_volo.engine.progress import say
from mmseg_volo.engine.runner import SegRunner
from mmseg_volo.errors import UserError, listing
from mmseg_volo.trained import Trained
from mmseg_volo.work_dir import checkpoints_in


def _apply_flags(cfg: Config, args: Namespace) -> None:
    os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    config = Path(cfg.filename)
    default = cfg.get("work_dir") or Path("work_dirs", config.stem)
    if config.name == "config.py" and checkpoints_in(config.parent):
        default = config.parent  # wherever the run has been moved to
    cfg.work_dir = str(Path(args.work_dir or default).absolute())
    cfg.launcher = args.launcher
    for flag in "amp", "compile", "resume":
        if getattr(args, flag, False):
            cfg[flag] = cfg.get(flag) or True


def _leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.barrier()  # rank 0 may still be writing
        distributed.destroy_process_group()


def train(args: Namespace) -> None:
    options = parse_options(args.cfg_options)
    cfg = load_config(
        args.config,
        data_root=args.data_root,
        iters=args.iters,
        from_scratch=args.from_scratch,
        options=options,
    )
    _apply_flags(cfg, args)
    SegRunner.from_cfg(cfg).train()
    _leave_process_group()


def _check_same_data(trained: Trained, loop: Any) -> None:
    stored, own = trained.stored_scheme, loop.scheme
    if stored and stored.classes != own.classes:
        raise UserError(
            f"{trained.source} was trained on the classes {listing(stored.classes)}, but the data "
            f"set has {listing(own.classes)}. Check --data-root."
        )
    if stored and str(stored.image_format) != str(own.image_format):
        raise UserError(
            f"{trained.source} takes images with {stored.image_format}, but the data set's have "
            f"{own.image_format}. Check --data-root."
        )


def test(args: Namespace) -> None:
    if args.split == "test" and not (args.out or args.show_dir):
        raise UserError("--split test has no labels to score. Give --out, to write its masks.")
    options = parse_options(args.cfg_options)
    trained = Trained.read(
        args.config,
        args.checkpoint,
        data_root=args.data_root,
        tta=args.tta,
        test_split=args.split == "test",
        options=options,
    )
    cfg = trained.cfg
    cfg.update(amp=options.get("amp"), compile=options.get("compile"))  # not as training had them
    _apply_flags(cfg, args)
    cfg.load_from = trained.source
    cfg.test_cfg.update(
        out=args.out, show_dir=args.show_dir, show=args.wait_time if args.show else None
    )
    runner = SegRunner.from_cfg(cfg)
    _check_same_data(trained, runner.test_loop)
    runner.load_tensors(trained.tensors, trained.source)
    say(f"Testing {trained.source} on {len(runner.test_loop.images)} images.")
    del trained
    runner.test()
    _leave_process_group()
