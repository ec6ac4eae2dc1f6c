"""The one place that chooses between a network's plain form and its fused form.

The plain form is the `forward` in the network's file, which calls every layer as a module. The
fused form reads the layers' tensors and gets the same numbers with less work. It runs only while
nothing could tell the two apart.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any, TypeVar, cast

from mmcv.cnn import ConvModule
from mmengine.model.utils import _BatchNormXd
from mmengine.utils.dl_utils.parrots_wrapper import SyncBatchNorm
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from mmseg_volo.ops.backend import inspected, tracing

Method = TypeVar("Method", bound=Callable[..., Any])

# Runners swap these for one another after a model is built.
BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, SyncBatchNorm, _BatchNormXd)
_HEAD_STEPS = ("_forward_feature", "psp_forward", "cls_seg")
_STEPS = ("forward", "_conv_forward", "_transform_inputs", *_HEAD_STEPS)
_ORDINARY_WEIGHTS = (nn.Parameter, Tensor, type(None))


def _conv_geometry(conv: Any) -> tuple:
    return conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups


# The settings that fused forms take for granted. They read all others from the layer.
_ASSUMED: dict[type, Callable[[Any], object]] = {
    nn.Conv2d: lambda conv: (_conv_geometry(conv), conv.padding_mode),
    nn.ConvTranspose2d: lambda conv: (_conv_geometry(conv), conv.output_padding),
    nn.LayerNorm: lambda norm: norm.elementwise_affine,
    nn.GELU: lambda gelu: gelu.approximate,
    nn.AdaptiveAvgPool2d: lambda pool: pool.output_size,
    ConvModule: lambda module: (module.order, module.with_explicit_padding),
}


def everything_is_observed() -> bool:
    """Whether a global hook, a FLOP counter, a tracer or a `torch.func` transform is at work."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or inspected()
    )


def is_observed(module: nn.Module) -> bool:
    """Whether this module itself has a hook, or a method that was replaced on the instance."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or any(name in module.__dict__ for name in _STEPS)
    )


def _outline(layers: list[Any]) -> list[tuple] | None:
    """What kind each of these layers and their descendants is; None if one of them is observed."""
    outline: list[tuple] = []
    real_tensors = not tracing()
    while layers:
        layer = layers.pop()
        if layer is None:
            outline.append(())
            continue
        tensors, children = layer._parameters, layer._modules
        quantised = real_tensors and type(tensors.get("weight")) not in _ORDINARY_WEIGHTS
        if quantised or is_observed(layer):
            return None
        kind = nn.BatchNorm2d if type(layer) in BATCH_NORMS else type(layer)
        settings = _ASSUMED[kind](layer) if kind in _ASSUMED else None
        outline.append((kind, kind.forward, settings, tensors.get("bias") is None, len(children)))
        layers.extend(children.values())
    return outline


class Blueprint:
    """A network's layers as they were built, which is what its fused form was written for.

    Args:
        written_for: our class. A subclass that overrides one of its steps runs the plain form.
        unused: the names of children that `forward` does not call.
    """

    def __init__(self, network: nn.Module, written_for: type, unused: Collection[str] = ()) -> None:
        self.written_for = written_for
        self.steps = [name for name in _HEAD_STEPS if hasattr(written_for, name)]
        self.names = [name for name in network._modules if name not in unused]
        self.outline = self._outline_of(network)

    def _outline_of(self, network: nn.Module) -> list[tuple] | None:
        return _outline([network._modules.get(name) for name in self.names])

    def matches(self, network: nn.Module) -> bool:
        """Whether no step is overridden, and no layer is hooked, wrapped or replaced."""
        for name in self.steps:
            inherited = getattr(type(network), name) is getattr(self.written_for, name)
            if not inherited or name in network.__dict__:
                return False
        return self.outline is not None and self._outline_of(network) == self.outline


def may_fuse(network: Any) -> bool:
    """Whether nothing could tell if the fused form ran. The network must have a `blueprint`."""
    return not everything_is_observed() and network.blueprint.matches(network)


def fused_as(
    fused: Callable[..., Any], *, when: Callable[[Any], bool] | None = None
) -> Callable[[Method], Method]:
    """Run `fused(network, ...)` in place of this method if `may_fuse(network)`.

    Args:
        when: whether the fused form covers the network's own settings.
    """

    def decorate(plain: Method) -> Method:
        @wraps(plain)
        def choose(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
            covered = when is None or when(network)
            form = fused if covered and may_fuse(network) else plain
            return form(network, *args, **kwargs)

        return cast(Method, choose)

    return decorate


def fused_on_request(plain: Method) -> Method:
    """Let a network's fused form call this module with `form=`, a function to run in its place.

    Going through the module keeps `module.compile()` in effect for both forms.
    """

    @wraps(plain)
    def run(module: nn.Module, *args: Any, form: Callable[..., Any] = plain) -> Any:
        return form(module, *args)

    return cast(Method, run)
