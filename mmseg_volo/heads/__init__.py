from mmseg_volo.heads.decoders import FusedFCNHead, FusedSegformerHead, FusedUPerHead
from mmseg_volo.heads.detail import DetailHead
from mmseg_volo.heads.dice import CrossEntropyDiceLoss
from mmseg_volo.heads.neck import PyramidNeck

__all__ = [
    "CrossEntropyDiceLoss",
    "DetailHead",
    "FusedFCNHead",
    "FusedSegformerHead",
    "FusedUPerHead",
    "PyramidNeck",
]
