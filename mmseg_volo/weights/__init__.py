"""Reading checkpoints without running code from them, and loading them whole or not at all."""

from mmseg_volo.weights.download import DownloadError, is_url
from mmseg_volo.weights.finding import tensors_of
from mmseg_volo.weights.fitting import adapt_stem, check_fit, load_weights
from mmseg_volo.weights.reading import read_checkpoint

__all__ = [
    "DownloadError",
    "adapt_stem",
    "check_fit",
    "is_url",
    "load_weights",
    "read_checkpoint",
    "tensors_of",
]
