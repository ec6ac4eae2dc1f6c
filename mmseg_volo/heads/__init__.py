from mmseg_volo.heads.decoders import FusedFCNHead, FusedSegformerHead, FusedUPerHead
from mmseg_volo.heads.detail import DetailHead
from mmseg_volo.heads.dice import CrossEntropyDiceLoss
from mmseg_volo.heads.mask2former.head import FusedMask2FormerHead
from mmseg_volo.heads.neck import PyramidNeck

__all__ = [
    "CrossEntropyDiceLoss",
    "DetailHead",
    "FusedFCNHead",
    "FusedMask2FormerHead",
    "FusedSegformerHead",
    "FusedUPerHead",
    "PyramidNeck",
]
