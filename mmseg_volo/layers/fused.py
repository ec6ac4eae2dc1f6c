"""How fused forms apply a layer's tensors to a channels-last map, (B, H, W, C)."""

from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmseg_volo.ops.backend import exporting, needs_grad
from mmseg_volo.ops.conv import add_to, conv_at_rest, to_pixels, to_planes
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.linear import linear
from mmseg_volo.ops.recompute import cheap, remake_as


def project(x: Tensor, layer: nn.Linear) -> Tensor:
    """`layer(x)`."""
    return linear(x, layer.weight, layer.bias)


def layer_norm(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    """`norm(x)` in the type of its weights, made again for backward."""
    return cheap(norm.forward, x.to(norm.weight.dtype))


def convolve(x: Tensor, conv: Any) -> Tensor:
    """`conv` on a channels-last map."""
    if at_rest(conv.weight):
        return conv_at_rest(x, conv.weight, conv.bias, conv.stride, conv.padding)
    return to_pixels(conv.forward(to_planes(x)))


def _statistics(norm: Any) -> tuple:
    return norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps


def _affine(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The scale and shift that a BatchNorm applies outside training."""
    scale = weight * (variance + eps).rsqrt()
    return scale, bias - mean * scale


def _fold(weight: Tensor, *statistics: Any) -> tuple[Tensor, Tensor]:
    scale, shift = _affine(*statistics)
    return (weight.movedim(0, -1) * scale).movedim(-1, 0), shift


def folded(weight: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and bias that do the work of an (out, ...) weight and the BatchNorm after it."""
    return prepared(_fold, weight, *_statistics(norm))


def can_fold(norm: nn.modules.batchnorm._BatchNorm) -> bool:
    """Whether it is a fixed scale and shift, which `folded` can take."""
    is_fixed = not norm.training and not torch.is_grad_enabled()
    return is_fixed and norm.affine and norm.track_running_stats


def spans_ranks(norm: nn.Module) -> bool:
    """Whether its batch statistics take in other processes' images."""
    return isinstance(norm, nn.SyncBatchNorm) and get_world_size() > 1


def batch_norm_relu(x: Tensor, norm: nn.modules.batchnorm._BatchNorm) -> Tensor:
    """`ReLU(norm(x))`. Without autograd it overwrites `x`."""
    mean, variance, weight, bias = norm.running_mean, norm.running_var, norm.weight, norm.bias
    if mean is None or variance is None or weight is None or exporting():
        return to_pixels(norm(to_planes(x))).relu()
    if norm.training and spans_ranks(norm):
        return to_pixels(norm(to_planes(x)).relu_())
    # One value per channel has no variance: a batch of one, pooled to 1x1, takes the running one.
    if norm.training and x.shape[:3].numel() > 1:

        def again(x: Tensor) -> Tensor:
            return F.batch_norm(x, None, None, weight, bias, True, eps=norm.eps).relu_()

        return to_pixels(remake_as(norm(to_planes(x)).relu_(), again, to_planes(x)))
    scale, shift = _affine(*_statistics(norm))
    if needs_grad(x, weight):
        return cheap(lambda *terms: torch.addcmul(*terms).relu_(), shift, x, scale)
    return torch.addcmul(shift, x, scale, out=x).relu_()


def conv_norm_relu(x: Tensor, conv: Any, norm: Any) -> Tensor:
    """`ReLU(norm(conv(x)))`, for a convolution without a bias and a BatchNorm."""
    if at_rest(conv.weight) and can_fold(norm):
        return conv_at_rest(x, *folded(conv.weight, norm), conv.stride, conv.padding).relu_()
    return batch_norm_relu(convolve(x, conv), norm)


def conv_stage(stage: Any, x: Tensor) -> Tensor:
    """`ConvStage.forward`, with BatchNorm and ReLU."""
    x = conv_norm_relu(x, stage.halve.conv, stage.halve.norm)
    for block in stage.blocks:
        x = add_to(conv_norm_relu(x, block.conv, block.norm), x)
    return x
