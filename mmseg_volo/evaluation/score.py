"""`score`: saved masks against label files."""

from pathlib import Path

import numpy as np

from mmseg_volo.data.pairing import check_same_size, images_in, label_files, pair_up
from mmseg_volo.data.scheme import IGNORED, Scheme, only_0_and_255, read_numbers
from mmseg_volo.errors import UserError, listing
from mmseg_volo.evaluation.confusion import Confusion, count_pairs
from mmseg_volo.parallel import all_of


def score(predictions: Path, labels: Path, scheme: Scheme) -> Confusion:
    """Both folders use the data set's own numbering. Spare predictions are passed over."""
    if (predictions / "masks").is_dir() and (predictions / "overlays").is_dir():
        predictions /= "masks"  # as `predict` leaves them
    pairing = pair_up(label_files(labels), images_in(predictions), (labels, predictions))
    if pairing.lone_images:
        missing = [
            f"{path} has no prediction of its name in {predictions}."
            for path in pairing.lone_images
        ]
        raise UserError(listing(missing, 5, "\n"))

    def count(pair: tuple[Path, Path]) -> tuple[np.ndarray, int]:
        label_path, path = pair
        truth, predicted = read_numbers(label_path), read_numbers(path)
        check_same_size(label_path, truth.shape, path, predicted.shape)
        counts, own = count_pairs(truth, predicted), scheme.of_labels(label_path)
        own.check_values(label_path, counts.sum(1), own.ignored)
        scheme.check_values(path, counts.sum(0), scheme.ignored)
        labelled = counts[list(own.values)]
        scheme.check_values(path, labelled.sum(0), ())  # "ignore" is no answer for a labelled pixel
        return labelled[:, list(scheme.values)], counts[IGNORED].sum()

    confusion, pixels = Confusion(scheme.classes), np.zeros(256, int)
    for counts, ignored in all_of(count, pairing.pairs, "scoring"):
        confusion.counts += counts
        pixels[IGNORED] += ignored
    if not confusion.counts.any():
        raise UserError(f"The masks in {labels} have no labelled pixel, so there is no score.")
    pixels[: len(scheme.classes)] = confusion.counts.sum(1)
    if scheme.ignores_all_objects(pixels):
        raise UserError(only_0_and_255(pairing.pairs[0][0]))
    return confusion
