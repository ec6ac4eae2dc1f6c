"""Any of timm's networks that has a feature pyramid."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor

from mmseg_volo.ops.conv import to_planes
from mmseg_volo.weights import DownloadError, load_weights, read_checkpoint, tensors_of
from mmseg_volo_lite.errors import UserError

ON_THE_HUB = "timm:"  # and a name with its tag, as a checkpoint


def import_timm(user: str) -> Any:
    """The package, which is not among our requirements."""
    if not find_spec("timm"):
        raise UserError(f"{user} is none of our backbones. For timm's, run `pip install timm`.")
    import timm

    return timm


@MODELS.register_module()
class TimmPyramid(BaseModule):
    """Unlike MMSegmentation's `TIMMBackbone`, it downloads nothing when it is merely built.

    Args:
        arch: timm's name, without the tag of its weights.
        out_indices: which of its maps. Layers past the last are not trained.
        init_cfg: a `checkpoint`, which is a file, a URL, or "timm:" and a name with its tag.
        options: for timm's `create_model`, such as `drop_path_rate`.
    """

    _is_init: bool

    def __init__(
        self,
        arch: str,
        out_indices: Sequence[int],
        in_channels: int = 3,
        with_cp: bool = False,
        init_cfg: dict | None = None,
        **options: Any,
    ) -> None:
        super().__init__(init_cfg)
        if init_cfg and (
            not isinstance(init_cfg, dict) or set(init_cfg) - {"type"} != {"checkpoint"}
        ):
            raise UserError("TimmPyramid's init_cfg takes only a checkpoint.")
        self.arch, self.in_channels = arch, in_channels
        self.options = dict(options, out_indices=tuple(out_indices), in_chans=in_channels)
        self.network = self._create(arch)
        if torch.is_grad_enabled():
            self._freeze_unused()
        self.stem_name = next(name for name, p in self.named_parameters() if p.ndim == 4)
        if with_cp:
            self.network.set_grad_checkpointing()

    def _freeze_unused(self) -> None:
        """Some families keep layers past the last map. Ranks must not wait for their gradients."""
        weights = list(self.parameters())
        was_training = self.training
        maps = self.eval()(weights[0].new_zeros(1, self.in_channels, 64, 64))
        self.train(was_training)
        gradients = torch.autograd.grad([x.sum() for x in maps], weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients):
            weight.requires_grad_(gradient is not None)

    def _create(self, name: str, **weights: Any) -> Any:
        return import_timm(name).create_model(name, features_only=True, **self.options, **weights)

    def _pretrained(self, source: str) -> Any:
        if source.startswith(ON_THE_HUB):
            try:
                return self._create(source.removeprefix(ON_THE_HUB), pretrained=True)
            except Exception as error:  # each HTTP client has exceptions of its own
                reason = str(error).strip().partition("\n")[0]
                raise DownloadError(f"Could not download {source}: {reason}") from error
        own = dict(state_dict=tensors_of(read_checkpoint(source), source))
        whole = import_timm(self.arch).create_model(self.arch).state_dict()
        # For a pyramid, timm would pass over the tensors that a file lacks.
        if missing := [n for n in whole if n not in own["state_dict"] and "num_batches" not in n]:
            raise UserError(
                f"{source} is no checkpoint of timm's {self.arch}: it lacks {missing[0]}."
            )
        return self._create(self.arch, pretrained=True, pretrained_cfg_overlay=own)

    def init_weights(self) -> None:
        """Load `init_cfg`'s checkpoint. timm fits the first layer to the number of bands."""
        if self.init_cfg and not self._is_init:
            source = self.init_cfg["checkpoint"]
            load_weights(self.network, self._pretrained(source).state_dict(), source)
            self._is_init = True

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """(B, in_channels, H, W) to one (B, C, h, w) map for each of `out_indices`."""
        maps = self.network(image.contiguous(memory_format=torch.channels_last))
        is_channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
        return tuple(map(to_planes, maps) if is_channels_last else maps)
