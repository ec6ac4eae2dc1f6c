from mmseg_volo.backbones.convnet import ConvNet
from mmseg_volo.backbones.timm_pyramid import TimmPyramid
from mmseg_volo.backbones.transnext import TransNeXt
from mmseg_volo.backbones.volo import VOLO

__all__ = ["VOLO", "ConvNet", "TimmPyramid", "TransNeXt"]
