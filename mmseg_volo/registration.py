"""Import every module that registers something with MMEngine."""

from mmseg_volo import backbones, compat, heads, segmentor  # noqa: F401
from mmseg_volo.data import datasets, transforms  # noqa: F401
from mmseg_volo.evaluation import metric  # noqa: F401
