"""The commands that need no model."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.scheme import public_scheme, stored_scheme
from mmseg_volo_lite.work_dir import PER_IMAGE, check_writable


def score(args: Namespace) -> None:
    from mmseg_volo_lite.scoring.per_image import write_ranking
    from mmseg_volo_lite.scoring.score import score

    root = None
    if args.dataset.lower() in ("ade20k", "cityscapes"):
        scheme = public_scheme(args.dataset.lower())
    elif Path(args.dataset).is_dir():
        root = Path(args.dataset)
        scheme = stored_scheme(root)
    else:
        raise UserError(
            f"--dataset {args.dataset} must be ade20k, cityscapes or a data set's folder."
        )
    confusion = score(args.predictions, args.labels, scheme, form=args.label_form, root=root)
    print(json.dumps(confusion.metrics(), indent=1) if args.json else confusion)
    try:
        check_writable(folder := args.work_dir or Path(), PER_IMAGE)
        write_ranking(folder / PER_IMAGE, confusion)
    except UserError as fault:
        if args.work_dir:
            raise
        print(fault, file=sys.stderr)  # the scores stand, wherever the command was run
    else:
        if not args.json:  # a script may read both streams as one
            print(f"Wrote {folder / PER_IMAGE}.")


def prepare(args: Namespace) -> None:
    from mmseg_volo_lite.prepare.dataset import prepare

    print(
        prepare(
            args.images,
            args.labels,
            args.out,
            classes=args.classes,
            ignore=args.ignore,
            field=args.field,
            unlabelled=args.unlabelled,
            unannotated=args.unannotated,
            val=args.val,
            val_fraction=args.val_fraction,
        )
    )


def stack(args: Namespace) -> None:
    from mmseg_volo_lite.images.stacking import stack

    count = stack(args.folder, args.bands, args.out)
    print(f"Wrote {count} images with the bands {', '.join(args.bands)} to {args.out}.")
