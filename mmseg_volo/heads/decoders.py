"""The stock heads with the same tensors and numbers, and less work."""

from collections.abc import Sequence
from typing import Any

from mmcv.cnn import ConvModule
from mmengine.registry import MODELS
from mmseg.models.decode_heads import FCNHead, SegformerHead, UPerHead
from torch import Tensor, nn

from mmseg_volo.heads import fused
from mmseg_volo.heads.loss import FusedLossHead
from mmseg_volo.layers.forms import BATCH_NORMS, Blueprint, fused_as
from mmseg_volo.layers.fused import spans_ranks


def _activate_out_of_place(head: nn.Module) -> None:
    """An in-place activation would overwrite what a hook on the norm before it has kept."""
    for module in head.modules():
        if isinstance(module, ConvModule) and module.with_activation:
            for activation in module.activate.modules():
                if hasattr(activation, "inplace"):
                    activation.inplace = False


@MODELS.register_module()
class FusedUPerHead(FusedLossHead, UPerHead):
    """`UPerHead`. It also trains on a batch of one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _activate_out_of_place(self)
        self.blueprint = Blueprint(self, FusedUPerHead, unused=["loss_decode"])

    @fused_as(fused.uper_head, when=fused.covers_uper_head)
    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return super().forward(inputs)

    def psp_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        # One image pooled to 1x1 has no variance, so its norm takes the running one.
        lone_norms = self._norms_of_one_value() if inputs[-1].shape[0] == 1 else []
        for norm in lone_norms:
            norm.eval()
        try:
            return super().psp_forward(inputs)
        finally:
            for norm in lone_norms:
                norm.train()

    def _norms_of_one_value(self) -> list[nn.Module]:
        return [
            layer
            for scale, branch in zip(self.psp_modules.pool_scales, self.psp_modules)
            for layer in branch.modules()
            if scale == 1
            and isinstance(layer, BATCH_NORMS)
            and layer.training
            and not spans_ranks(layer)
        ]


@MODELS.register_module()
class FusedSegformerHead(FusedLossHead, SegformerHead):
    """`SegformerHead` with the fused loss: (B, C, h, w) maps to logits at the finest one's size."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _activate_out_of_place(self)
        self.blueprint = Blueprint(self, FusedSegformerHead, unused=["loss_decode"])

    @fused_as(fused.segformer_head, when=fused.covers_segformer_head)
    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return super().forward(inputs)


@MODELS.register_module()
class FusedFCNHead(FusedLossHead, FCNHead):
    """`FCNHead` with the fused loss, for use as the auxiliary head."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _activate_out_of_place(self)
