"""A head that decides each pixel by itself, so that a line one pixel wide survives."""

from collections.abc import Sequence
from typing import Any, Self

import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.heads import fused
from mmseg_volo.heads.loss import FusedLossHead
from mmseg_volo.layers.convs import ConvStage, conv_unit
from mmseg_volo.layers.forms import Blueprint, fused_as
from mmseg_volo_lite.errors import UserError

_WIDTHS = {2: 1, 4: 1, 8: 2, 16: 3, 32: 4}  # by stride, in units of the head's `channels`


class MapsOfImage(tuple):
    """A backbone's maps, with the (B, bands, H, W) `image` that they were made from."""

    image: Tensor

    @classmethod
    def of(cls, maps: Sequence[Tensor], image: Tensor) -> Self:
        both = cls(maps)
        both.image = image
        return both


class Refinement(nn.Module):
    """Adds a coarse map, enlarged, to a finer one, and mixes each pixel with its neighbours."""

    def __init__(self, coarse: int, fine: int, width: int, **cfgs: Any) -> None:
        super().__init__()
        self.from_coarse = nn.Conv2d(coarse, width, 1, bias=False)
        self.from_fine = None if fine == width else nn.Conv2d(fine, width, 1, bias=False)
        self.mix = conv_unit(width, width, **cfgs)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        enlarged = F.interpolate(self.from_coarse(coarse), fine.shape[2:], mode="bilinear")
        return self.mix(enlarged + (self.from_fine(fine) if self.from_fine else fine))


@MODELS.register_module()
class DetailHead(FusedLossHead):
    """From a backbone's maps, level by level up to stride 2, then to logits at the image's size.

    The levels that are finer than the backbone's are made from the image, by two convolutions each.

    Args:
        in_channels, strides: of the maps that `in_index` picks, each half the size of the last.
        channels: the width at stride 2.
        bands: of the image.
        options: those of MMSegmentation's heads.
    """

    stem_name = "details.0.halve.conv.weight"

    def __init__(
        self,
        in_channels: Sequence[int],
        strides: Sequence[int] = (4, 8, 16, 32),
        channels: int = 32,
        bands: int = 3,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, channels, input_transform="multiple_select", **options)
        finer = [stride for stride in _WIDTHS if stride < strides[0]]
        levels = [*finer, *strides]
        if levels != list(_WIDTHS)[: len(levels)] or len(strides) != len(in_channels):
            raise UserError(
                f"DetailHead's strides={strides} must double from one of its in_channels to the "
                "next, and lie between 2 and 32."
            )
        if len(levels) < 2:
            raise UserError("DetailHead needs a map that is coarser than stride 2.")
        if self.align_corners:
            raise UserError("DetailHead takes no align_corners=True.")
        cfgs = dict(conv_cfg=self.conv_cfg, norm_cfg=self.norm_cfg, act_cfg=self.act_cfg)
        self.bands, self.details, widths = bands, nn.ModuleList(), [bands]
        for stride in finer:
            width, side = channels * _WIDTHS[stride], 4 if stride == 2 else 3
            self.details.append(ConvStage(widths[-1], width, depth=1, side=side, **cfgs))
            widths.append(width)
        *fine_widths, coarse = *widths[1:], *in_channels
        self.refinements = nn.ModuleList()  # from the coarsest level up
        for stride, fine in reversed(list(zip(levels, fine_widths))):
            self.refinements.append(Refinement(coarse, fine, channels * _WIDTHS[stride], **cfgs))
            coarse = channels * _WIDTHS[stride]
        self.conv_seg = nn.Conv2d(coarse, 4 * self.out_channels, 1)  # for 2x2 pixels each
        self.blueprint = Blueprint(self, DetailHead, unused=["loss_decode"])

    def even_image(self, inputs: Sequence[Tensor]) -> Tensor:
        """The image of these maps, padded to even sides."""
        if not isinstance(inputs, MapsOfImage):
            raise UserError("DetailHead needs the image. Set model.type='FusedEncoderDecoder'.")
        height, width = inputs.image.shape[2:]
        return F.pad(inputs.image, (0, width % 2, 0, height % 2))

    def cropped(self, logits: Tensor, inputs: MapsOfImage) -> Tensor:
        """Without the row and the column that `even_image` may have added."""
        height, width = inputs.image.shape[2:]
        return logits[..., :height, :width]

    @fused_as(fused.detail_head, when=fused.covers_detail_head)
    def forward(self, inputs: MapsOfImage) -> Tensor:
        """(B, classes, H, W) logits."""
        x, levels = self.even_image(inputs), []
        for stage in self.details:
            levels.append(x := stage(x))
        levels += self._transform_inputs(inputs)
        x = levels.pop()
        for refine, fine in zip(self.refinements, reversed(levels)):
            x = refine(x, fine)
        return self.cropped(F.pixel_shuffle(self.cls_seg(x), 2), inputs)
