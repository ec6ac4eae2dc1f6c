"""`train` and `test`."""

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import RUNNERS
from torch import distributed

from mmseg_volo.deploy.trained import Trained
from mmseg_volo.engine.progress import say
from mmseg_volo.engine.runner import OWN_RUN, SegRunner
from mmseg_volo.recipes.draft import PLAN, Draft, describe
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.options import parse_options
from mmseg_volo.recipes.planning import Request, describe_plan, plan_entry
from mmseg_volo.recipes.reading import read_config
from mmseg_volo.recipes.resuming import began_without_plan, stored_recipe
from mmseg_volo_lite.errors import UserError, blaming_config
from mmseg_volo_lite.work_dir import CONFIG, checkpoints_in

# The user has asked for these changes in so many words.
_EXPECTED = ("--amp", "--cfg-options", "--compile", "--from-scratch", "--iters", "--split", "--tta")


def _work_dir(cfg: Config, args: Namespace) -> Path:
    config = Path(cfg.filename)
    default = cfg.get("work_dir") or Path("work_dirs", config.stem)
    is_chosen = any(word.startswith("work_dir=") for word in args.cfg_options)
    belongs_to_a_run = config.name == CONFIG or config in checkpoints_in(config.parent).values()
    if belongs_to_a_run and checkpoints_in(config.parent) and not is_chosen:
        default = config.parent  # wherever the run has been moved to
    return Path(args.work_dir or default).absolute()


def _build_runner(cfg: Config, args: Namespace) -> SegRunner:
    os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    cfg.work_dir = str(_work_dir(cfg, args))
    cfg.launcher = args.launcher
    kind: Any = cfg.get("runner_type", "SegRunner")
    if isinstance(kind, str):
        kind = RUNNERS.get("SegRunner" if kind == "Runner" else kind)
    if not (kind and issubclass(kind, SegRunner)):
        raise UserError(f"runner_type={cfg.runner_type!r} must be a subclass of SegRunner.")
    return kind.from_cfg(cfg)


def _leave_process_group() -> None:
    if distributed.is_initialized():
        distributed.barrier()  # rank 0 may still be writing
        distributed.destroy_process_group()


def _worth_saying(adjustments: list[dict]) -> list[dict]:
    """Those that may surprise. One that is alike for training, validation and test comes once."""
    distinct: dict[tuple[str, ...], dict] = {}
    for adjustment in adjustments:
        if adjustment["by"] not in (*_EXPECTED, PLAN):
            setting = re.sub("^(train|val|test)_", "", adjustment["key"])
            change = (setting, repr(adjustment.get("was")), repr(adjustment.get("now")))
            distinct.setdefault(change, adjustment)
    return list(distinct.values())


def _read_for_training(args: Namespace, options: dict[str, Any]) -> tuple[Draft, Path]:
    """The config, and the work dir that it will have."""
    with blaming_config(f"the config {args.config}"):
        draft = read_config(args.config)
        folder = Path(args.work_dir or options.get("work_dir") or _work_dir(draft.cfg, args))
        if "recipe" in draft.cfg and args.resume and began_without_plan(folder):
            print(f"This run began without a plan, so it goes on with {folder / CONFIG}.")
            draft = read_config(folder / CONFIG)
    return draft, folder


def _request(
    draft: Draft, args: Namespace, options: dict[str, Any], folder: Path
) -> Request | None:
    """What the planner is to know, if the config has a recipe."""
    flags = dict(minutes=args.minutes, backbone=args.backbone)
    parts = {name: value for name, value in flags.items() if value is not None}
    if "recipe" not in draft.cfg:
        if parts:
            raise UserError(
                f"--{next(iter(parts))} is for `quickstart`, which is planned. {args.config} has a "
                "fixed model and schedule: change them with --iters and --cfg-options."
            )
        return None
    parts |= {} if args.iters is None else dict(iters=args.iters)
    parts |= dict(pretrained=False) if args.from_scratch else {}
    parts |= dict(half=True) if args.amp else {}
    start = options.get("load_from") or draft.get("load_from")
    return Request(
        machine=Machine.detected(args.launcher),
        parts=parts,
        resumed=stored_recipe(folder) if args.resume else None,
        fine_tuned=stored_recipe(Path(start)) if start else None,
    )


def train(args: Namespace) -> None:
    """Run the config with the flags applied, after saying which settings were adjusted."""
    options = parse_options(args.cfg_options)
    draft, folder = _read_for_training(args, options)
    request = _request(draft, args, options, folder)
    cfg = load_config(
        draft,
        planned_for=request,
        data_root=args.data_root,
        iters=None if request else args.iters,
        from_scratch=args.from_scratch,
        amp=args.amp,
        compile=args.compile,
        options=options,
    )
    if args.resume:
        cfg.resume = OWN_RUN
    runner = _build_runner(cfg, args)
    runner.started = args.started
    if entry := plan_entry(cfg.adjustments):
        say(describe_plan(entry))
    for adjustment in _worth_saying(cfg.adjustments):
        say(describe(adjustment))
    runner.train()
    _leave_process_group()


def test(args: Namespace) -> None:
    """Score a checkpoint or work dir on the test set, and write masks or overlays if asked."""
    if args.split == "test" and not (args.out or args.show_dir):
        raise UserError("--split test has no labels to score. Give --out, to write its masks.")
    options = parse_options(args.cfg_options)
    trained = Trained.read(
        args.model,
        args.checkpoint,
        data_root=args.data_root,
        tta=args.tta,
        split=args.split,
        amp=args.amp,
        compile=args.compile,
        options=options,
    )
    cfg = trained.cfg
    if not cfg.get("test_dataloader"):
        raise UserError(f"{args.model} has no test_dataloader.")
    cfg.load_from = trained.source
    outputs = dict(out=args.out, show_dir=args.show_dir, show=args.wait_time if args.show else None)
    given = {key: value for key, value in outputs.items() if value is not None}
    cfg.test_cfg = dict(cfg.get("test_cfg") or {}) | given
    runner = _build_runner(cfg, args)
    if trained.stored_scheme:
        runner.test_loop.scheme.check_fits(trained.stored_scheme, trained.source)
    for note in trained.notes():
        say(note)
    say(f"Testing on {len(runner.test_loop.dataset)} images.")
    runner.already_read, runner.split = trained.checkpoint, args.split
    del trained
    runner.test()
    _leave_process_group()
