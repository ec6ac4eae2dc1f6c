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
    """(H, W, 3): the image with its mask's colours half on top."""
    colours = scheme.paint(mask)
    return cv2.addWeighted(rgb, 0.5, colours, 0.5, 0, colours)


def write_overlay(path: Path, rgb: np.ndarray, mask: np.ndarray, scheme: Scheme, note: str) -> None:
    """Write an (H, W, 3) image under its (H, W) mask as a JPEG, with `note` as its comment."""
    overlay = shrink(overlaid(rgb, mask, scheme), _JPEG_SIDE)
    with replacing(path, durable=False) as file:
        Image.fromarray(overlay).save(file, "JPEG", quality=90, comment=note)


def data_url(rgb: np.ndarray, kind: str) -> str:
    """An (H, W, 3) image as a URL that holds it, in the format `kind`, such as "png"."""
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
