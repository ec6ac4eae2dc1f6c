"""NumPy's arithmetic for the stitcher, judged by PyTorch's resizing and argmax."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mmseg_volo_lite.predict.arithmetic import Arithmetic
from mmseg_volo_lite.predict.windows import Axis


@pytest.mark.parametrize("classes", [2, 5, 20, 21])
def test_the_best_class_is_the_first_of_the_highest(classes):
    # Whole numbers resize without rounding here, and often tie.
    scores = np.random.default_rng(0).integers(4, size=(7, 8, classes)).astype(np.float32)
    columns = Axis(length=32, window=32, stride=32, padded_window=32, out_length=32)
    want = F.interpolate(torch.from_numpy(scores).mT, 32, mode="linear").numpy().argmax(1)
    assert np.array_equal(Arithmetic().widened_best_class(scores, columns), want)
