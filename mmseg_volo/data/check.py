"""`check`: every fault in a data set, in one pass."""

from pathlib import Path

import numpy as np

from mmseg_volo.data.images import read_image
from mmseg_volo.data.pairing import check_same_size, no_image, no_mask, pair_folders
from mmseg_volo.data.scheme import IGNORED, Scheme, count_values
from mmseg_volo.errors import UserError
from mmseg_volo.parallel import each


def check_folders(images: Path, masks: Path, scheme: Scheme) -> tuple[list[str], np.ndarray, int]:
    """The faults, the pixels of each label, and the number of images."""
    try:
        pairing = pair_folders(images, masks)
    except UserError as fault:
        return [str(fault)], np.zeros(256, int), 0

    def inspect(pair: tuple[Path, Path | None]) -> tuple[list[str], np.ndarray | int]:
        (image, mask), faults, size = pair, [], None
        counts: np.ndarray | int = 0
        try:
            size = read_image(image, scheme.image_format).shape
        except UserError as fault:
            faults.append(str(fault))
        if mask is None:
            return [*faults, no_mask(image, masks)], counts
        try:
            labels = scheme.read_labels(mask)
            counts = count_values(labels)
            check_same_size(image, size or labels.shape, mask, labels.shape)
        except UserError as fault:
            faults.append(str(fault))
        return faults, counts

    pairs = [*pairing.pairs, *((image, None) for image in pairing.lone_images)]
    faults, pixels, example = [], np.zeros(256, int), None
    for (_, mask), result in zip(pairs, each(inspect, pairs, "checking")):
        assert not isinstance(result, UserError)
        faults += result[0]
        pixels += result[1]
        example = example or (mask if pixels[IGNORED] else None)
    try:
        scheme.check_not_binary(pixels, example)
    except UserError as fault:
        faults.append(str(fault))
    return faults + [no_image(mask, images) for mask in pairing.lone_masks], pixels, len(pairs)
