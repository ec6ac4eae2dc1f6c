"""The stock heads with the same tensors and numbers, and less work."""

from collections.abc import Sequence

import torch
from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from mmseg.models.decode_heads import FCNHead, SegformerHead, UPerHead
from torch import Tensor, nn

from mmseg_volo.heads.loss import FusedLossHead
from mmseg_volo.layers import batch_norm_relu, can_fold, running_affine
from mmseg_volo.ops.conv import add_to, conv3x3, conv3x3_of_pyramid, to_pixels, to_planes
from mmseg_volo.ops.linear import linear, linear_relu
from mmseg_volo.ops.recompute import cheap, keep_less
from mmseg_volo.ops.resample import average_pool, resize, sum_of_resized


def _ends_in_batch_norm_relu(module: ConvModule) -> bool:
    relu = module.with_activation and type(module.activate) is nn.ReLU
    return relu and isinstance(module.norm, nn.modules.batchnorm._BatchNorm)


def _finish(module: ConvModule, x: Tensor) -> Tensor:
    """All that `module` does after its convolution's product."""
    if module.conv.bias is not None:
        x = x + module.conv.bias
    if _ends_in_batch_norm_relu(module):
        return batch_norm_relu(x, module.norm)
    planes = module.norm(to_planes(x)) if module.with_norm else to_planes(x).clone()
    return to_pixels(module.activate(planes) if module.with_activation else planes)


def _pointwise(module: ConvModule, x: Tensor) -> Tensor:
    weight = module.conv.weight.flatten(1)
    if _ends_in_batch_norm_relu(module) and not module.with_bias and can_fold(module.norm):
        scale, shift = running_affine(module.norm)
        return linear_relu(x, weight * scale[:, None], shift)
    return _finish(module, cheap(linear, x, weight))


class _PyramidHead(FusedLossHead):
    """Runs `fuse` on channels-last maps, unless `conv_cfg` asks for another kind of convolution."""

    def fuse(self, maps: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def is_fusable(self) -> bool:
        return self.conv_cfg is None

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if not self.is_fusable():
            return super().forward(inputs)
        return keep_less(self._classify, [to_pixels(x) for x in self._transform_inputs(inputs)])

    def _classify(self, maps: list[Tensor]) -> Tensor:
        x = self.fuse(maps)
        if self.training and self.dropout is not None:
            kept = self.dropout(x.new_ones(len(x), x.shape[3], 1, 1))
            x = cheap(torch.mul, x, to_pixels(kept))
        return to_planes(linear(x, self.conv_seg.weight.flatten(1), self.conv_seg.bias))


@MODELS.register_module()
class FusedUPerHead(_PyramidHead, UPerHead):
    """`UPerHead`. It also trains on a batch of one."""

    def fuse(self, maps: list[Tensor]) -> Tensor:
        *finer, coarsest = maps
        pooled = [
            _pointwise(conv, average_pool(coarsest, (scale, scale)))
            for scale, (_, conv) in zip(self.psp_modules.pool_scales, self.psp_modules)
        ]
        above = self._merge(self.bottleneck, [coarsest, *pooled])
        levels = [above]
        for x, lateral, conv in reversed([*zip(finer, self.lateral_convs, self.fpn_convs)]):
            above = cheap(self._add_resized, _pointwise(lateral, x), above)
            levels.insert(0, _finish(conv, conv3x3(above, conv.conv.weight)))
        return self._merge(self.fpn_bottleneck, levels)

    def _add_resized(self, fine: Tensor, coarse: Tensor) -> Tensor:
        term = resize(coarse, fine.shape[1:3], self.align_corners)
        return fine + term if term is coarse else add_to(term, fine)

    def _merge(self, module: ConvModule, maps: list[Tensor]) -> Tensor:
        return _finish(module, conv3x3_of_pyramid(maps, module.conv.weight, self.align_corners))


@MODELS.register_module()
class FusedSegformerHead(_PyramidHead, SegformerHead):
    """`SegformerHead`, with each map meeting its slice of `fusion_conv` before it is upsampled."""

    def is_fusable(self) -> bool:
        return self.interpolate_mode == "bilinear"

    def fuse(self, maps: list[Tensor]) -> Tensor:
        slices = self.fusion_conv.conv.weight.flatten(1).chunk(len(maps), 1)
        total, *rest = (
            linear(_pointwise(conv, x), weight) for x, conv, weight in zip(maps, self.convs, slices)
        )
        if rest:
            total = add_to(total, sum_of_resized(rest, total.shape[1:3], self.align_corners))
        return _finish(self.fusion_conv, total)


@MODELS.register_module()
class FusedFCNHead(FusedLossHead, FCNHead):
    """`FCNHead` with the fused loss, for use as the auxiliary head."""
