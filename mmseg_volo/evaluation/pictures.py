"""Masks as pictures for people."""

import base64
import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmseg_volo.data.scheme import Scheme
from mmseg_volo.files import PREDICTED, replacing

_JPEG_SIDE = 65_500  # the format's limit


def shrink(picture: np.ndarray, side: int, how: int = cv2.INTER_AREA) -> np.ndarray:
    """To at most `side` pixels each way."""
    if (factor := side / max(picture.shape[:2])) >= 1:
        return picture
    size = [max(round(length * factor), 1) for length in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=how)


def write_overlay(path: Path, rgb: np.ndarray, mask: np.ndarray, scheme: Scheme) -> None:
    colours = scheme.paint(mask)
    overlay = shrink(cv2.addWeighted(rgb, 0.5, colours, 0.5, 0, colours), _JPEG_SIDE)
    with replacing(path, durable=False) as file:
        Image.fromarray(overlay).save(file, "JPEG", quality=90, comment=PREDICTED)


def data_url(rgb: np.ndarray, kind: str) -> str:
    content = io.BytesIO()
    Image.fromarray(rgb).save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
