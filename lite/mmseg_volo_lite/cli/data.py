"""The commands that need no model."""

import json
from argparse import Namespace
from pathlib import Path

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.scheme import public_scheme, stored_scheme


def score(args: Namespace) -> None:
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


def prepare(args: Namespace) -> None:
    from mmseg_volo_lite.prepare.dataset import prepare

    print(
        prepare(
            args.images,
            args.masks,
            args.out,
            classes=args.classes,
            ignore=args.ignore,
            val=args.val,
            val_fraction=args.val_fraction,
        )
    )
