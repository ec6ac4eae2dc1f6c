"""The fused forms of the neck and the heads. Inside, all maps are (B, H, W, C)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmseg.models.decode_heads import SegformerHead, UPerHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor, nn

from mmseg_volo.layers.forms import BATCH_NORMS
from mmseg_volo.layers.fused import (
    batch_norm_relu,
    can_fold,
    conv_norm_relu,
    conv_stage,
    convolve,
    folded,
    layer_norm,
)
from mmseg_volo.ops.conv import add_to, conv3x3, conv3x3_of_pyramid, to_pixels, to_planes
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.linear import float32_linear, linear
from mmseg_volo.ops.recompute import cheap, keep_less
from mmseg_volo.ops.resample import average_pool, resize, sum_of_resized


def ends_in_batch_norm_relu(module: ConvModule) -> bool:
    """Whether these two follow its convolution."""
    relu = module.with_activation and type(module.activate) is nn.ReLU
    return relu and type(module.norm) in BATCH_NORMS


def finish(module: ConvModule, x: Tensor) -> Tensor:
    """All that `module` does after its convolution's product."""
    if module.conv.bias is not None:
        x = x + module.conv.bias
    if ends_in_batch_norm_relu(module):
        return batch_norm_relu(x, module.norm)
    planes = module.norm(to_planes(x)) if module.with_norm else to_planes(x).clone()
    return to_pixels(module.activate(planes) if module.with_activation else planes)


def _is_foldable(module: ConvModule) -> bool:
    return ends_in_batch_norm_relu(module) and not module.with_bias and can_fold(module.norm)


def pointwise(module: ConvModule, x: Tensor) -> Tensor:
    """A 1x1 `module`."""
    weight = module.conv.weight.flatten(1)
    if _is_foldable(module):
        return linear(x, *folded(weight, module.norm)).relu_()
    return finish(module, cheap(linear, x, weight))


def _apply(module: ConvModule, convolve: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
    """`module`'s result, if `convolve(weight, bias)` does its convolution's work."""
    # Folding a large weight pays only if the result is kept.
    if _is_foldable(module) and at_rest(module.conv.weight):
        return convolve(*folded(module.conv.weight, module.norm)).relu_()
    return finish(module, convolve(module.conv.weight, None))


def _merge(module: ConvModule, maps: list[Tensor], align_corners: bool) -> Tensor:
    """A 3x3 `module` on these maps, resized to the first one's size and concatenated."""
    return _apply(
        module, lambda weight, bias: conv3x3_of_pyramid(maps, weight, align_corners, bias)
    )


def _uper_features(head: UPerHead, maps: list[Tensor]) -> Tensor:
    def add_resized(fine: Tensor, coarse: Tensor) -> Tensor:
        term = resize(coarse, fine.shape[1:3], head.align_corners)
        return fine + term if term is coarse else add_to(term, fine)

    *finer, coarsest = maps
    pooled = [
        pointwise(conv, average_pool(coarsest, (pool.output_size, pool.output_size)))
        for pool, conv in head.psp_modules
    ]
    above = _merge(head.bottleneck, [coarsest, *pooled], head.psp_modules.align_corners)
    levels = [above]
    for x, lateral, conv in reversed([*zip(finer, head.lateral_convs, head.fpn_convs)]):
        above = cheap(add_resized, pointwise(lateral, x), above)
        levels.insert(0, _apply(conv, partial(conv3x3, above)))
    return _merge(head.fpn_bottleneck, levels, head.align_corners)


def _segformer_features(head: SegformerHead, maps: list[Tensor]) -> Tensor:
    """Each map meets its slice of `fusion_conv` before it is upsampled."""
    levels = [pointwise(conv, x) for conv, x in zip(head.convs, maps)]

    def fuse(weight: Tensor, bias: Tensor | None) -> Tensor:
        first, *others = weight.flatten(1).chunk(len(levels), 1)
        total = linear(levels[0], first, bias)
        if not others:
            return total
        coarse = [linear(x, part) for x, part in zip(levels[1:], others)]
        return add_to(total, sum_of_resized(coarse, total.shape[1:3], head.align_corners))

    return _apply(head.fusion_conv, fuse)


def _dropped(head: BaseDecodeHead, x: Tensor) -> Tensor:
    if head.dropout is None or not head.dropout.training:
        return x
    kept = head.dropout(x.new_ones(x.shape[0], x.shape[3], 1, 1))
    return cheap(torch.mul, x, to_pixels(kept))


def _logits(head: BaseDecodeHead, features: Callable[..., Tensor], maps: list[Tensor]) -> Tensor:
    x = _dropped(head, features(head, maps))
    weight, bias = head.conv_seg.weight.flatten(1), head.conv_seg.bias
    # Unrounded logits make up for the rounding that UperNet's fast convolutions add.
    if features is _uper_features and x.dtype != weight.dtype and at_rest(weight):
        return to_planes(float32_linear(x, weight, bias))
    return to_planes(linear(x, weight, bias))


def _selected(head: BaseDecodeHead, inputs: Sequence[Tensor]) -> list[Tensor]:
    return [to_pixels(x) for x in head._transform_inputs(inputs)]


def covers_uper_head(head: UPerHead) -> bool:
    """Whether it has ordinary convolutions, and pools to squares."""
    squares = all(isinstance(scale, int) for scale in head.psp_modules.pool_scales)
    return head.conv_cfg is None and squares


def uper_head(head: UPerHead, inputs: Sequence[Tensor]) -> Tensor:
    """`UPerHead.forward`."""
    return keep_less(_logits, head, _uper_features, _selected(head, inputs))


def covers_segformer_head(head: SegformerHead) -> bool:
    """Whether it resizes bilinearly."""
    return head.interpolate_mode == "bilinear"


def segformer_head(head: SegformerHead, inputs: Sequence[Tensor]) -> Tensor:
    """`SegformerHead.forward`."""
    return keep_less(_logits, head, _segformer_features, _selected(head, inputs))


def covers_detail_head(head: Any) -> bool:
    """Whether it has ordinary convolutions, BatchNorm and ReLU."""
    return head.conv_cfg is None and ends_in_batch_norm_relu(head.refinements[0].mix)


def detail_head(head: Any, inputs: Any) -> Tensor:
    """`DetailHead.forward`."""
    x = to_pixels(head.even_image(inputs))
    levels: list[Tensor] = []
    for stage in head.details:
        levels.append(x := conv_stage(stage, x))
    levels += _selected(head, inputs)
    x = levels.pop()
    for step, fine in zip(head.refinements, reversed(levels)):
        enlarged = resize(convolve(x, step.from_coarse), fine.shape[1:3])
        total = add_to(enlarged, convolve(fine, step.from_fine) if step.from_fine else fine)
        x = conv_norm_relu(total, step.mix.conv, step.mix.norm)
    logits = F.pixel_shuffle(to_planes(convolve(_dropped(head, x), head.conv_seg)), 2)
    return head.cropped(logits, inputs)


def _by_output_pixel(weight: Tensor) -> Tensor:
    """A transposed convolution's (in, out, 2, 2) weight as a linear layer's, (4 * out, in)."""
    return weight.permute(2, 3, 1, 0).clone(memory_format=torch.contiguous_format).flatten(0, 2)


def _neck_level(neck: Any, level: int, x: Tensor) -> Tensor:
    x = layer_norm(to_pixels(x), neck.norms[level])
    if level < 2:
        # The 2x2 outputs of each pixel do not overlap, so this is a linear layer.
        upsample = neck.upsamples[level]
        cells = linear(x, prepared(_by_output_pixel, upsample.weight), upsample.bias.repeat(4))
        x = cells.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return F.max_pool2d(to_planes(x), 2) if level == 3 else to_planes(x)


def pyramid_neck(neck: nn.Module, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`PyramidNeck.forward`."""
    return tuple(keep_less(_neck_level, neck, level, x) for level, x in enumerate(maps))
