"""`predict` and `test`, which take an exported file without PyTorch."""

import re
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from mmseg_volo_lite.allocator import importing_for_good
from mmseg_volo_lite.errors import UserError, import_full_package, listing
from mmseg_volo_lite.predict.predictor import Predictor, is_exported
from mmseg_volo_lite.tables import table_text
from mmseg_volo_lite.work_dir import checkpoints_in

_UNSURE_SHOWN = 20
_SHIPPED_NAME = re.compile(r"demo|quickstart|(volo|transnext)_\w+")


def _import_for_checkpoint(module: str, args: Namespace) -> ModuleType:
    with importing_for_good():
        return import_full_package(module, f"The checkpoint {args.checkpoint or args.model}")


def _options(words: list[str]) -> dict[str, Any] | None:
    if not words:
        return None
    return import_full_package("recipes.options", "--cfg-options").parse_options(words)


def _is_config(word: str) -> bool:
    """Whether the first argument of `predict` is a config, by its file or by a shipped name."""
    path = Path(word)
    if path.is_dir():
        return not checkpoints_in(path) and bool(_SHIPPED_NAME.fullmatch(word))
    return path.suffix in (".py", ".json", ".yaml", ".yml") or (
        not path.exists() and bool(_SHIPPED_NAME.fullmatch(word))
    )


def predict(args: Namespace) -> None:
    """Write what can be written, and then raise if any input got no mask."""
    args.checkpoint = args.inputs.pop(0) if _is_config(args.model) else None
    if not args.inputs:
        raise UserError(f"{args.model} is a config, so give a checkpoint and then the images.")
    if not is_exported(args.checkpoint or args.model):
        _import_for_checkpoint("deploy.backend", args)
    settings = dict(
        scale=args.scale, tta=args.tta, amp=args.amp, options=_options(args.cfg_options)
    )
    predictor = Predictor(args.model, args.checkpoint, **settings)
    done, faults = predictor.write(
        args.inputs, args.out, confidence=args.confidence, format=args.format
    )
    if done:
        inputs = "1 input" if done == 1 else f"{done} inputs"
        folders = [args.out / name for name in ("masks", args.format) if name]
        print(f"Wrote {listing(folders)} and {args.out / 'overlays'} for {inputs}.")
    if len(predictor.mean_confidence) > 1:
        unsure = sorted(predictor.mean_confidence.items(), key=lambda both: both[1])[:_UNSURE_SHOWN]
        rows = [(image, f"{confidence:.2%}") for image, confidence in unsure]
        print(table_text(("least confident: label these next", "mean confidence"), rows, "<>"))
    if faults:
        print("\n".join(faults), file=sys.stderr)
        raise UserError("Some inputs got no mask. They are listed above.")


def _test_exported(args: Namespace) -> None:
    from mmseg_volo_lite.scoring.testing import score_on_folder

    flags = ("amp", "compile", "cfg_options", "show", "show_dir")
    unused = ["--" + name.replace("_", "-") for name in flags if getattr(args, name)]
    if args.split == "test":
        unused.append("--split test")
    if args.checkpoint:
        unused.append("config or checkpoint")
    if unused:
        exported = args.checkpoint or args.model
        raise UserError(f"{exported} is an exported file, so `test` takes no {unused[0]} with it.")
    if not args.data_root:
        raise UserError(f"{args.model} does not know where its data lie. Give --data-root.")
    work_dir = args.work_dir or Path("work_dirs", Path(args.model).stem)
    print(
        score_on_folder(Path(args.model), args.tta, args.data_root, args.split, work_dir, args.out)
    )


def test(args: Namespace) -> None:
    """Score an exported file here, or a checkpoint in the full package."""
    if is_exported(args.checkpoint or args.model):
        return _test_exported(args)
    return _import_for_checkpoint("commands.runs", args).test(args)
