"""Import every module that registers something with MMEngine."""

from mmseg_volo import backbones, compat, heads, segmentor  # noqa: F401
