"""What `Predictor` needs of a model, and the backend for exported files."""

import json
from pathlib import Path
from typing import Protocol

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.predict.arithmetic import Arithmetic, Array
from mmseg_volo_lite.predict.spec import Spec
from mmseg_volo_lite.predict.stitching import Band


class Backend(Protocol):
    """A backend only runs windows and does arithmetic, on its own device."""

    spec: Spec
    arithmetic: Arithmetic

    def run(self, windows: list[np.ndarray]) -> Array:
        """From (H, W, bands) pixel values, in the files' band order, to (N, h, w, classes).

        A head with queries gives a list of `Queries` instead.
        """

    def run_own_way(self, image: Path | np.ndarray, with_probabilities: bool) -> Band:
        """The whole answer, in NumPy, of a model whose spec has an `obstacle`."""


class OnnxBackend:
    def __init__(self, path: Path, device: str | None, tta: bool) -> None:
        from mmseg_volo_lite.predict.onnx_network import OnnxNetwork

        self._network, self.arithmetic = OnnxNetwork(path, device), Arithmetic()
        try:
            stored = json.loads(self._network.metadata["spec"])
        except ValueError as error:
            raise UserError(f"The spec in {path} is not valid JSON. Export it again.") from error
        self.spec = Spec.from_dict(stored, path)
        if self.spec.obstacle:
            raise UserError(
                f"{path} holds the network alone, but this model also needs {self.spec.obstacle}. "
                "Predict with its checkpoint."
            )
        if tta and not self.spec.ratios:
            raise UserError(
                f"{path} has no test-time views: its config has no `tta.ratios`, or --tta changes "
                "its network or pipeline. Use --tta with the checkpoint."
            )

    def run(self, windows: list[np.ndarray]) -> Array:
        return self._network.scores(np.stack(windows))

    def run_own_way(self, image: Path | np.ndarray, with_probabilities: bool) -> Band:
        raise AssertionError("a file with an obstacle is refused when it is loaded")
