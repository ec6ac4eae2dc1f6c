"""The only patches to other packages. (`_mmseg_volo_startup` supplies the missing `mmcv._ext`.)"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from mmengine.runner.checkpoint import CheckpointLoader

from mmseg_volo.weights import read_checkpoint


# MMEngine's file loader rejects MMEngine's own checkpoints under torch's `weights_only` default,
# and its URL loader unpickles anything. `init_model` and the inferencers go through both.
@CheckpointLoader.register_scheme(prefixes=("", "http://", "https://"), force=True)
def load_from_guarded(filename: str, map_location: Any = None) -> dict:
    return read_checkpoint(filename, map_location)


@contextmanager
def launching_on_cpus() -> Iterator[None]:
    """MMEngine's launchers select a GPU for each rank, whatever the backend."""
    with patch("torch.cuda.set_device"):
        yield
