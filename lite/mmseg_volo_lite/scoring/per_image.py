"""`per_image.csv`: the images by how much their labels and their predictions disagree."""

from pathlib import Path

import numpy as np

from mmseg_volo_lite.files import below_common_folder
from mmseg_volo_lite.scoring.confusion import Confusion
from mmseg_volo_lite.tables import table_text, write_csv

_SPECK = 0.2  # of a class's usual area: errors far smaller than that say little about the labels
_SHOWN = 10


def _mean_of_known(values: np.ndarray) -> np.ndarray:
    is_known = ~np.isnan(values)
    return np.where(is_known, values, 0).sum(1) / is_known.sum(1)


def _cell(value: float) -> float | str:
    return "" if np.isnan(value) else round(float(value), 2)


def write_ranking(path: Path, confusion: Confusion) -> str:
    """Write all images, the worst first. Returns a table of the worst.

    An image's disagreement is the mean, over the classes, of 100 - IoU, except that the union is
    padded by a fifth of the class's usual area. So a speck does not rank an empty image first.
    """
    images = list({own.image: own for own in confusion.images if own.labelled.any()}.values())
    right, labelled, predicted = (
        np.array([own[part] for own in images], float) for part in (1, 2, 3)
    )
    union = labelled + predicted - right
    usual = labelled.sum(1, keepdims=True) * labelled.sum(0) / labelled.sum()
    with np.errstate(invalid="ignore"):
        by_class = dict(
            IoU=100 * right / union,
            Dice=200 * right / (labelled + predicted),
            Precision=100 * right / predicted,
            Recall=100 * right / labelled,
        )
        disagreement = _mean_of_known(100 * (union - right) / (union + _SPECK * usual))
        means = {f"m{name}": _mean_of_known(values) for name, values in by_class.items()}
    occurring = np.flatnonzero(union.any(0))
    columns = dict(disagreement=disagreement, **means)
    for number in occurring:
        columns |= {
            f"{name} {confusion.classes[number]}": values[:, number]
            for name, values in by_class.items()
        }
    names = below_common_folder([Path(own.image) for own in images])
    order = sorted(range(len(images)), key=lambda place: (-disagreement[place], names[place]))
    rows = [[str(names[place]), *(_cell(x[place]) for x in columns.values())] for place in order]
    write_csv(path, ["image", *columns], rows)
    shown = [(row[0], f"{row[1]:.1f}", f"{row[2]:.1f}") for row in rows[:_SHOWN]]
    return table_text(("image", "disagreement", "mIoU"), shown, "<>>")
