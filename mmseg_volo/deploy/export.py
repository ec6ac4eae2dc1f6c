"""`export`: one window's model as ONNX, checked before it is kept."""

import json
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import logit
from torch import Tensor, nn

from mmseg_volo.deploy.trained import Trained
from mmseg_volo.models.segmentor import FusedEncoderDecoder
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import replacing
from mmseg_volo_lite.images.decoding import Decoded
from mmseg_volo_lite.images.reading import GAP
from mmseg_volo_lite.labels.scheme import Scheme

MAX_PIXELS = 2048 * 1024
_TOLERANCE = 1e-3  # of the logits' norm; rounding gives about 1e-6


class _Window(nn.Module):
    """Pixel values as the files hold them, to logits of the same size."""

    def __init__(self, model: Any, scheme: Scheme) -> None:
        super().__init__()
        self.model, self.image_format = model, scheme.image_format

    def forward(self, image: Tensor) -> Tensor:
        model, preprocessor = self.model, self.model.data_preprocessor
        if self.image_format.dtype != "uint8":
            filler = image.new_tensor(self.image_format.mean)[:, None, None]
            image = image.where((image.abs() < GAP) & (image != Decoded.no_data), filler)
        if image.shape[1] == 3 and not preprocessor.channel_conversion:
            image = image.flip(1)  # this model was fed BGR
        if hasattr(preprocessor, "mean"):
            image = (image - preprocessor.mean) / preprocessor.std
        padded = model.pad(image) if isinstance(model, FusedEncoderDecoder) else image
        logits = F.interpolate(
            model(padded), padded.shape[2:], mode="bilinear", align_corners=model.align_corners
        )
        if logits.shape[1] == 1:  # one sigmoid: the first class wins below its threshold
            logits = torch.cat(
                [torch.full_like(logits, logit(model.decode_head.threshold)), logits], 1
            )
        return logits[..., : image.shape[2], : image.shape[3]]


def _window_size(cfg: Any, size: Sequence[int] | None) -> tuple[int, ...]:
    size = size or (cfg.model.get("test_cfg") or {}).get("crop_size")
    size = size or cfg.model.data_preprocessor.get("size") or (0, 0)
    size = np.broadcast_to(size, 2).tolist()
    if min(size) < 32 or size[0] * size[1] > MAX_PIXELS:
        raise UserError(
            f"--size {size[0]} {size[1]} must have sides of 32 or more, and {MAX_PIXELS:,} pixels "
            "at most. Slide a smaller window over larger images."
        )
    return tuple(size)


def _is_our_export(path: Path) -> bool:
    """The metadata come last in an ONNX file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**20, 0))
        return b"\n\x0clabel_values\x12" in file.read()


def export(trained: Trained, out: Path, size: Sequence[int] | None = None) -> tuple[tuple, float]:
    """Write `out`. Returns the input's shape, and ONNX Runtime's relative distance from PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Export needs the ONNX packages: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    if out.exists() and not _is_our_export(out):
        raise UserError(f"--out {out} exists and is no export of ours. Name another file.")
    scheme = trained.scheme()
    images = scheme.image_format
    shape = (images.bands, *_window_size(trained.cfg, size))
    window = _Window(trained.model("cpu"), scheme).eval().requires_grad_(False)
    noise = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    probe = (
        noise * torch.tensor(images.std)[:, None, None] + torch.tensor(images.mean)[:, None, None]
    )

    for name in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(name).setLevel(logging.ERROR)
    program = torch.onnx.export(
        window,
        (probe[:2],),
        input_names=["image"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),  # height and width stay fixed, so runtimes refuse others
        optimize=False,  # slow, and runtimes do the same when they load the file
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    described = dict(classes=scheme.classes, palette=scheme.palette, label_values=scheme.values)
    program.model.metadata_props.update(
        {k: json.dumps(v, ensure_ascii=False) for k, v in described.items()}
    )
    content = program.model_proto.SerializeToString()

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
    distance = 0.0
    for batch in probe[:2], probe[2:]:
        want = window(batch)
        got = torch.from_numpy(session.run(None, {"image": batch.numpy()})[0])
        distance = max(((got - want).norm() / want.norm()).item(), distance)
        if not distance < _TOLERANCE:
            raise UserError(
                f"ONNX Runtime's logits differ from PyTorch's by {distance:.1e}, so {out} was not "
                "written. Try another --size, or other versions of the ONNX packages."
            )
    with replacing(out) as file:
        file.write(content)
    return shape, distance
