"""Import every module that registers something with MMEngine."""

# ruff: noqa: F401
from mmseg_volo import backbones, compat, heads, segmentor
from mmseg_volo.data import datasets, transforms
from mmseg_volo.engine import checkpoints, guard, muon, optim, progress, runner
from mmseg_volo.evaluation import metric
