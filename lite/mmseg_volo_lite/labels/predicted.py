"""Reading back the masks that `predict` wrote."""

from pathlib import Path

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import decode
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme


def read_prediction(path: Path, scheme: Scheme) -> tuple[np.ndarray, np.ndarray | None]:
    """(H, W) numbers, as in the data set's label files, and where the image had no data."""
    decoded = decode(path)
    if not decoded.class_values:
        return scheme.numbers_in(decoded, path), None
    if len(decoded.class_values) != len(scheme.values):
        raise UserError(f"{path} has {len(decoded.class_values)} classes. Check --dataset.")
    stored, numbers = decoded.pixels[..., 0], np.full(decoded.pixels.shape[:2], IGNORED, np.uint8)
    for value, number in zip(decoded.class_values, scheme.values):
        numbers[stored == value] = number
    return numbers, stored == decoded.no_data


def read_classes(path: Path, scheme: Scheme) -> np.ndarray:
    """(H, W) uint8 indices into the scheme's classes, and `IGNORED` where there is no data."""
    table = np.full(256, IGNORED, np.uint8)
    table[list(scheme.values)] = range(len(scheme.values))
    return cv2.LUT(read_prediction(path, scheme)[0], table)
