"""Layers that the backbones and heads share. All take channels-last maps."""

from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import get_world_size
from torch import Tensor, nn

from mmseg_volo.ops.backend import exporting, needs_grad
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.ops.linear import as_operand, linear
from mmseg_volo.ops.recompute import cheap, remake_as


def init_normal(tensor: Tensor, std: float = 0.02) -> Tensor:
    """The published code truncates at +-2, a hundred deviations out, which is a plain normal."""
    return nn.init.normal_(tensor, std=std)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        init_normal(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return cheap(super().forward, x.to(self.weight.dtype))


class BranchNorm(LayerNorm):
    """Feeds matrix products alone, so under autocast it rounds once for all of them."""

    def forward(self, x: Tensor) -> Tensor:
        return as_operand(super().forward(x))


class Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return to_pixels(super().forward(to_planes(x)))


def running_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The scale and shift that a BatchNorm applies outside training."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def can_fold(norm: nn.modules.batchnorm._BatchNorm) -> bool:
    """Whether `running_affine` may go into the weights before it."""
    return (
        norm.affine and norm.track_running_stats and not (norm.training or torch.is_grad_enabled())
    )


def batch_norm_relu(x: Tensor, norm: nn.modules.batchnorm._BatchNorm) -> Tensor:
    """`ReLU(norm(x))`. Without autograd it overwrites `x`."""
    mean, variance, weight, bias = norm.running_mean, norm.running_var, norm.weight, norm.bias
    if mean is None or variance is None or weight is None or exporting():
        return to_pixels(norm(to_planes(x))).relu()
    shared = isinstance(norm, nn.SyncBatchNorm) and get_world_size() > 1
    if norm.training and shared:
        return to_pixels(norm(to_planes(x)).relu_())
    # One value per channel has no variance: a batch of one, pooled to 1x1, takes the running one.
    if norm.training and x.shape[:3].numel() > 1:

        def again(x: Tensor) -> Tensor:
            return F.batch_norm(x, None, None, weight, bias, True, eps=norm.eps).relu_()

        return to_pixels(remake_as(norm(to_planes(x)).relu_(), again, to_planes(x)))
    scale, shift = running_affine(norm)
    if needs_grad(x, weight):
        return cheap(lambda *terms: torch.addcmul(*terms).relu_(), shift, x, scale)
    return torch.addcmul(shift, x, scale, out=x).relu_()
