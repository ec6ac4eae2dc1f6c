"""Running an exported file in ONNX Runtime."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.parallel import cores
from mmseg_volo_lite.predict.onnx_file import QUERY_OUTPUTS, OnnxFile
from mmseg_volo_lite.predict.queries import Queries

# Unless this is set before it starts, ONNX Runtime reports its use to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_SUFFIX = "ExecutionProvider"
_CPU = "CPU" + _SUFFIX
# Best first. Others run only on request: TensorRT builds for minutes, and Azure's is remote.
_PREFERRED = [name + _SUFFIX for name in ("CUDA", "ROCM", "Dml", "CoreML", "CPU")]


def _provider(device: str | None) -> tuple[str, dict[str, str]]:
    """The name and the options of the provider that `device` means."""
    import onnxruntime

    available = onnxruntime.get_available_providers()
    if device is None:
        return next(name for name in _PREFERRED if name in available), {}
    wanted, _, index = str(device).lower().replace("directml", "dml").partition(":")
    for name in available:
        if name.lower() in (wanted, wanted + _SUFFIX.lower()) and (index.isdigit() or not index):
            return name, {"device_id": index} if index else {}
    choices = ", ".join(name.removesuffix(_SUFFIX).lower() for name in available)
    raise UserError(
        f"This ONNX Runtime has no device {device!r}. Choose from {choices}, or install a build "
        "that has it, such as onnxruntime-gpu for cuda."
    )


def open_session(model: bytes, device: str | None) -> Any:
    """An ONNX Runtime session that logs nothing, and keeps to the cores of this process."""
    import onnxruntime

    name, options = _provider(device)
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # errors are raised too
    settings.intra_op_num_threads = cores()  # by default it pins a thread to every core
    # Idle threads would spin while this process stitches windows and writes files.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [(name, options)] if name == _CPU else [(name, options), (_CPU, {})]
    session = onnxruntime.InferenceSession(model, settings, providers)
    if device is not None and name not in session.get_providers():
        raise UserError(f"ONNX Runtime could not start {name}. Check its drivers, or choose cpu.")
    # The session keeps a copy of the file only to start again on another provider.
    session.disable_fallback()
    session._model_bytes = None
    return session


class OnnxNetwork:
    """The network in a file that `export` wrote.

    Args:
        device: "cpu", "cuda", "cuda:1" or the name of a provider. By default, the best there is.

    Attributes:
        metadata: the file's, with the spec under "spec".
        size: the height and width of the window that it was exported for.
    """

    def __init__(self, path: str | Path, device: str | None = None) -> None:
        if not find_spec("onnxruntime"):
            raise UserError(f"Running {path} needs ONNX Runtime: pip install onnxruntime")
        self._path = path
        try:
            self._load(Path(path).read_bytes(), device)
        except UserError:
            raise
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except Exception as error:  # ONNX Runtime's errors share no narrower class
            raise UserError(f"Cannot load {path}: {error}. Copy or export it again.") from error

    def _load(self, content: bytes, device: str | None) -> None:
        file = OnnxFile(content)
        self.metadata: dict[str, str] = file.metadata
        if "label_values" not in self.metadata:
            raise UserError(f"{self._path} was not written by `mmseg-volo export`. Export a run.")
        if "spec" not in self.metadata:
            raise UserError(
                f"{self._path} is from an earlier version, and does not say how to resize and cut "
                "images. Run `mmseg-volo export` again."
            )
        if file.is_damaged():
            raise UserError(
                f"{self._path} is damaged: its content does not match its checksum. Copy or export "
                "it again. If you changed its weights on purpose, delete the entry `checksum` from "
                "its `metadata_props`."
            )
        _, _, height, width = file.input_shape()
        self.size: tuple[int, int] = (height, width)
        self._takes_any_size = file.takes_any_size()
        if self._takes_any_size:
            content = file.for_any_size()
        del file  # with the bytes as they were read
        self._session = open_session(content, device)
        by_queries = any(output.name in QUERY_OUTPUTS for output in self._session.get_outputs())
        self._outputs = list(QUERY_OUTPUTS) if by_queries else ["scores"]

    def _check_size(self, height: int, width: int) -> None:
        if self._takes_any_size or (height, width) == self.size:
            return
        if "any_size" in self.metadata:
            reason, fix = "it was changed after export", "Use the file as it was exported"
        else:
            reason, fix = "its network cannot be exported for any size", "Predict with the run"
        raise UserError(
            f"{self._path} takes only windows of {self.size[1]}x{self.size[0]}, as {reason}, but "
            f"this one is {width}x{height}. {fix}, or export with --size {height} {width}."
        )

    def scores(self, windows: np.ndarray) -> np.ndarray | list[Queries]:
        """(N, H, W, bands) pixel values to `Queries`, or (N, h, w, classes), at their stride."""
        self._check_size(*windows.shape[1:3])
        image = np.ascontiguousarray(windows.transpose(0, 3, 1, 2), np.float32)
        try:
            scores, *of_queries = self._session.run(self._outputs, {"image": image})
        except Exception as error:  # such as too little memory
            message = f"{self._path} could not run on an input of shape {image.shape}: {error}"
            raise UserError(message) from error
        scores = scores.transpose(0, 2, 3, 1)
        return [*map(Queries, scores, *of_queries)] if of_queries else scores
