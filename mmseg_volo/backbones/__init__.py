from mmseg_volo.backbones.transnext import TransNeXt
from mmseg_volo.backbones.volo import VOLO

__all__ = ["VOLO", "TransNeXt"]
