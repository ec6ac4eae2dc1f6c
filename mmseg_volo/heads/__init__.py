from mmseg_volo.heads.decoders import FusedFCNHead, FusedSegformerHead, FusedUPerHead
from mmseg_volo.heads.neck import PyramidNeck

__all__ = ["FusedFCNHead", "FusedSegformerHead", "FusedUPerHead", "PyramidNeck"]
