"""`export`: one window's model as ONNX, checked before it is kept."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import logit
from torch import Tensor

from mmseg_volo.deploy.trained import Trained
from mmseg_volo.deploy.window import WindowModel
from mmseg_volo.heads.mask2former.head import class_scores
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import replacing
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.predict.onnx_file import QUERY_OUTPUTS, OnnxFile, fingerprint
from mmseg_volo_lite.predict.onnx_network import open_session

MAX_PIXELS = 2048 * 1024
_TOLERANCE = 1e-3  # of the logits' norm; rounding gives about 1e-6
# A graph for any size is recorded on the first of these, and must also be right on the others.
_OTHER_SIZES = ((131, 97), (45, 70), (64, 128), (32, 35))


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


def _noise(scheme: Scheme, count: int, size: Sequence[int]) -> Tensor:
    """(count, bands, H, W) values that are spread like those of the model's images."""
    images = scheme.image_format
    noise = torch.randn(count, *size, images.bands, generator=torch.Generator().manual_seed(0))
    return (noise * torch.tensor(images.std) + torch.tensor(images.mean)).permute(0, 3, 1, 2)


def _full_size(window: WindowModel, image: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """What the output `logits` must be."""
    segmentor, padded_size = window.segmentor, window.network_input(image).shape[2:]
    if window.has_queries:
        logits = class_scores(outputs[0], outputs[1], padded_size)
    else:
        corners = segmentor.align_corners
        logits = F.interpolate(outputs[0], padded_size, mode="bilinear", align_corners=corners)
    if segmentor.out_channels == 1:
        logits[:, 0] = logit(segmentor.decode_head.threshold)
    return logits[..., : image.shape[2], : image.shape[3]]


def _distance(session: Any, window: WindowModel, image: Tensor) -> float:
    """How far the session's outputs are from PyTorch's, relative to their norm, at worst."""
    outputs, distances = window(image), []
    by_name = dict(zip(QUERY_OUTPUTS if window.has_queries else ["scores"], outputs))
    names = [output.name for output in session.get_outputs()]
    for name, got in zip(names, session.run(names, {"image": image.contiguous().numpy()})):
        want = by_name[name] if name in by_name else _full_size(window, image, outputs)
        if got.shape != want.shape:
            return np.inf
        distances.append((torch.from_numpy(got) - want).norm() / want.norm())
    return torch.stack(distances).max().item()


def _any_size_model(window: WindowModel, scheme: Scheme, size: tuple[int, ...]) -> Any:
    """The model, if it can be written so that it agrees with PyTorch at all sizes. Else None."""
    from mmseg_volo.deploy.graph.model import onnx_model

    probes = [*(_noise(scheme, 2, other) for other in _OTHER_SIZES), _noise(scheme, 1, size)]
    try:
        model = onnx_model(window, scheme, size, probes[0], any_size=True)
        session = open_session(OnnxFile(model.SerializeToString()).for_any_size(), "cpu")
        agrees = all(_distance(session, window, probe) < _TOLERANCE for probe in probes)
    except Exception:  # a foreign network, the exporter and the runtime each refuse in their way
        return None
    return model if agrees else None


@torch.no_grad()
def export(trained: Trained, out: Path, size: Sequence[int] | None = None) -> tuple[tuple, float]:
    """Write `out`. Returns the input's shape, and ONNX Runtime's relative distance from PyTorch."""
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise UserError("Export needs the ONNX packages: pip install onnx onnxruntime onnxscript")
    from mmseg_volo.deploy.graph.model import onnx_model

    if out.exists() and not _is_our_export(out):
        raise UserError(f"--out {out} exists and is no export of ours. Name another file.")
    scheme, size = trained.scheme(), _window_size(trained.cfg, size)
    window = WindowModel(trained.model("cpu")).eval().requires_grad_(False)
    probe = _noise(scheme, 2, size)
    model = _any_size_model(window, scheme, size)
    any_size = model is not None
    if not any_size:
        model = onnx_model(window, scheme, size, probe, any_size=False)

    for key, text in fingerprint(model.graph.SerializeToString(), any_size).items():
        model.metadata_props.add(key=key, value=text)
    model.metadata_props.add(key="spec", value=trained.spec_json())
    described = dict(classes=scheme.classes, palette=scheme.palette, label_values=scheme.values)
    for key, value in described.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = model.SerializeToString()

    distance = _distance(open_session(content, "cpu"), window, probe[:1])
    if not distance < _TOLERANCE:
        raise UserError(
            f"ONNX Runtime's logits differ from PyTorch's by {distance:.1e}, so {out} was not "
            "written. Try another --size, or other versions of the ONNX packages."
        )
    with replacing(out) as file:
        file.write(content)
    return (scheme.image_format.bands, *size), distance
