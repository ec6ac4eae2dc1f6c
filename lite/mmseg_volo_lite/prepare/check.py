"""`check`: every fault in a data set, in one pass."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.pictures import read_image
from mmseg_volo_lite.labels.pairing import check_same_size, no_image, no_mask, pair_folders
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme, count_values
from mmseg_volo_lite.parallel import each


def check_folders(images: Path, masks: Path, scheme: Scheme) -> tuple[list[str], np.ndarray, int]:
    """The faults, the (256,) pixel counts of the labels, and the number of images."""
    try:
        pairing = pair_folders(images, masks)
    except UserError as fault:
        return [str(fault)], np.zeros(256, int), 0
    unpaired = [(image, None) for image in pairing.lone_images]
    faults, pixels = check_pairs([*pairing.pairs, *unpaired], scheme)
    faults += [no_mask(image, masks) for image in pairing.lone_images]
    faults += [no_image(mask, images) for mask in pairing.lone_masks]
    return faults, pixels, len(pairing.pairs) + len(pairing.lone_images)


def check_pairs(
    pairs: Sequence[tuple[Path, Path | None]], scheme: Scheme
) -> tuple[list[str], np.ndarray]:
    """The faults in these images and masks, and the (256,) pixel counts of the labels."""

    def inspect(pair: tuple[Path, Path | None]) -> tuple[list[str], np.ndarray | int]:
        image, mask = pair
        faults, size = [], None
        counts: np.ndarray | int = 0
        try:
            size = read_image(image, scheme.image_format).shape
        except UserError as fault:
            faults.append(str(fault))
        if mask is None:
            return faults, counts
        try:
            labels = scheme.read_labels(mask)
            counts = count_values(labels)
            check_same_size(image, size or labels.shape, mask, labels.shape)
        except UserError as fault:
            faults.append(str(fault))
        return faults, counts

    faults, pixels, example = [], np.zeros(256, int), None
    for (_, mask), result in zip(pairs, each(inspect, pairs, "checking")):
        assert not isinstance(result, UserError)
        own_faults, counts = result
        faults += own_faults
        pixels += counts
        if example is None and pixels[IGNORED]:
            example = mask
    try:
        scheme.check_not_binary(pixels, example)
    except UserError as fault:
        faults.append(str(fault))
    return faults, pixels
