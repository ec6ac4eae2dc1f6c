"""Masks as pictures for people."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import replacing
from mmseg_volo_lite.images.decoding import decode
from mmseg_volo_lite.images.reading import ImageFormat, conform, viewable
from mmseg_volo_lite.labels.scheme import Scheme

_JPEG_SIDE = 65_500  # the format's limit
_WRONG, _MISSED = (255, 128, 0), (0, 190, 255)  # as the report's legend names them


def shrink(picture: np.ndarray, side: int, how: int = cv2.INTER_AREA) -> np.ndarray:
    """An (H, W) or (H, W, C) picture at no more than `side` pixels each way, in proportion."""
    if (factor := side / max(picture.shape[:2])) >= 1:
        return picture
    size = [max(round(length * factor), 1) for length in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=how)


def photo_of(path: Path, image_format: ImageFormat, size: Sequence[int]) -> np.ndarray:
    """(*size, 3) RGB. Plain grey stands in for a file that only the user's own loader can read."""
    try:
        rgb = viewable(conform(decode(path), image_format, path)[0], image_format)
    except UserError:
        return np.full((*size, 3), 128, np.uint8)
    if rgb.shape[:2] == tuple(size):
        return rgb
    return cv2.resize(rgb, (size[1], size[0]), interpolation=cv2.INTER_AREA)


def overlaid(rgb: np.ndarray, mask: np.ndarray, scheme: Scheme) -> np.ndarray:
    """(H, W, 3): the image with its mask's colours half on top, except on a background."""
    colours = scheme.paint(mask)
    if scheme.background is not None:
        is_background = mask == scheme.background
        cv2.copyTo(np.ascontiguousarray(rgb), is_background.view(np.uint8), colours)
    return cv2.addWeighted(rgb, 0.5, colours, 0.5, 0, colours)


def errors_shown(
    rgb: np.ndarray, labels: np.ndarray, mask: np.ndarray, scheme: Scheme
) -> np.ndarray:
    """(H, W, 3): the image in dim grey, and in colour where `mask` differs from `labels`."""
    picture = cv2.cvtColor(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY) // 2, cv2.COLOR_GRAY2RGB)
    is_wrong = (labels != mask) & (labels < len(scheme.classes))
    picture[is_wrong] = _WRONG
    if scheme.background is not None:
        picture[is_wrong & (mask == scheme.background)] = _MISSED
    return picture


def write_overlay(path: Path, rgb: np.ndarray, mask: np.ndarray, scheme: Scheme, note: str) -> None:
    """Write an (H, W, 3) image under its (H, W) mask as a JPEG, with `note` as its comment."""
    overlay = shrink(overlaid(rgb, mask, scheme), _JPEG_SIDE)
    with replacing(path, durable=False) as file:
        Image.fromarray(overlay).save(file, "JPEG", quality=90, comment=note)


def data_url(rgb: np.ndarray, kind: str) -> str:
    """An (H, W, 3) image as a URL that holds it, in the format `kind`, such as "png"."""
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, kind, quality=85, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
