"""The whole graph: from `image` to `logits`, and to what the stitcher takes."""

from itertools import islice
from typing import Any

import onnx
import torch
from mmseg.models import EncoderDecoder
from onnx import helper
from scipy.special import logit
from torch import Tensor

from mmseg_volo.backbones.convnet import ConvNet
from mmseg_volo.backbones.transnext import TransNeXt
from mmseg_volo.backbones.volo import VOLO
from mmseg_volo.deploy.graph import detail, heads, transnext, volo
from mmseg_volo.deploy.graph.builder import OPSET, Graph, Value, concatenate
from mmseg_volo.deploy.graph.layers import size_of, to_planes
from mmseg_volo.deploy.graph.recorded import Part, record
from mmseg_volo.deploy.graph.resizing import resize_and_crop
from mmseg_volo.deploy.window import WindowModel
from mmseg_volo.heads.decoders import FusedSegformerHead, FusedUPerHead
from mmseg_volo.heads.detail import DetailHead
from mmseg_volo.heads.fused import covers_detail_head, covers_segformer_head, covers_uper_head
from mmseg_volo.heads.neck import PyramidNeck
from mmseg_volo.layers.forms import is_observed
from mmseg_volo.models.segmentor import FusedEncoderDecoder
from mmseg_volo_lite.images.decoding import Decoded
from mmseg_volo_lite.images.reading import GAP
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.predict.onnx_file import QUERY_OUTPUTS

_IR_VERSION = 9  # the oldest that has `OPSET`
_STAGES: dict[type, Any] = {
    VOLO: volo.stages,
    TransNeXt: transnext.stages,
    ConvNet: detail.convnet_stages,
}


def _normalised(image: Value, preprocessor: Any, scheme: Scheme) -> Value:
    images = scheme.image_format
    if images.dtype != "uint8":
        is_marked = image.op("Equal", float(Decoded.no_data))
        is_data = (image.op("Abs") < GAP) & is_marked.op("Not")
        image = is_data.op("Where", image, torch.tensor(images.mean).float()[:, None, None])
    if images.bands == 3 and not preprocessor.channel_conversion:
        image = image.take([2, 1, 0], 1)  # this model was fed BGR
    if hasattr(preprocessor, "mean"):
        image = (image - preprocessor.mean) / preprocessor.std
    return image


def _padded(image: Value, multiple: int, least: int) -> Value:
    """`FusedEncoderDecoder.pad`."""
    if multiple == 1 and not least:
        return image
    below, right = (
        ((side + (multiple - 1)) // multiple * multiple).op("Max", least) - side
        for side in size_of(image)
    )
    return image.op("Pad", image.join(0, 0, 0, 0, 0, 0, below, right))


def _parts(segmentor: Any) -> list[Part]:
    """The networks that the segmentor runs in turn. One with steps of its own is a single part."""
    if type(segmentor) not in (EncoderDecoder, FusedEncoderDecoder):
        return [Part(segmentor, takes_image=True)]
    rest = [segmentor.neck] if segmentor.with_neck else []
    return [
        Part(segmentor.backbone, takes_image=True),
        *(Part(network, takes_image=False) for network in [*rest, segmentor.decode_head]),
    ]


def _written(network: Any, maps: list[Value]) -> list[Value] | None:
    """The outputs of one of our networks. None for any other, or one that was changed."""
    kind = type(network)
    if kind not in (*_STAGES, PyramidNeck, DetailHead, FusedUPerHead, FusedSegformerHead):
        return None
    if is_observed(network) or not network.blueprint.matches(network):
        return None
    if kind in _STAGES:
        stages = _STAGES[kind](network, maps[0])
        needed = list(islice(stages, max(network.out_indices) + 1))
        return [to_planes(needed[index]) for index in network.out_indices]
    if kind is PyramidNeck:
        return volo.pyramid_neck(network, maps)
    if not heads.has_usual_layers(network):
        return None
    if kind is DetailHead:
        return (
            detail.detail_head(network, maps[:-1], maps[-1])
            if covers_detail_head(network)
            else None
        )
    if kind is FusedUPerHead:
        return heads.uper_head(network, maps) if covers_uper_head(network) else None
    return heads.segformer_head(network, maps) if covers_segformer_head(network) else None


def _outputs(window: WindowModel, padded: Value, example: Tensor, any_size: bool) -> list[Value]:
    """`WindowModel.forward`."""
    maps, examples = [padded], [window.network_input(example)]
    image = examples[0]
    for part in _parts(window.segmentor):
        if isinstance(part.network, DetailHead):
            maps, examples = [*maps, padded], [*examples, image]
        maps = _written(part.network, maps) or record(part, maps, examples, any_size)
        examples = part(examples)
    if window.has_queries or examples[0].shape[1] > 1:
        return maps
    return [concatenate([maps[0].op("Shape").op("ConstantOfShape"), *maps], 1)]


def _weighted_masks(masks: Value, classes: Value, image: Value, padded: Value) -> Value:
    """`class_scores`, without the padding."""
    shares = resize_and_crop(masks, size_of(padded), size_of(image), False).op("Sigmoid")
    return (classes.permute(0, 2, 1) @ shares.reshape(0, 0, -1)).reshape(0, 0, *size_of(image))


def _logits(scores: Value, image: Value, padded: Value, segmentor: Any) -> Value:
    if segmentor.out_channels == 1:  # one sigmoid: the first class wins below its threshold
        shifts = torch.tensor([logit(segmentor.decode_head.threshold), 0.0])
        scores = scores + shifts[:, None, None]
    if type(segmentor.decode_head) is DetailHead:  # its scores have the padded window's size
        height, width = size_of(image)
        return scores.narrow(2, 0, height).narrow(3, 0, width)
    return resize_and_crop(scores, size_of(padded), size_of(image), segmentor.align_corners)


def _declared(name: str, *shape: int | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def _matrices_first(weights: list[onnx.TensorProto]) -> list[onnx.TensorProto]:
    """ONNX Runtime frees each matrix once repacked. If they lie together, the room is reused."""
    return sorted(weights, key=lambda weight: len(weight.dims) != 2 or len(weight.raw_data) < 2**14)


@torch.no_grad()
def onnx_model(
    window: WindowModel, scheme: Scheme, size: tuple[int, ...], example: Tensor, any_size: bool
) -> onnx.ModelProto:
    """The model, with an input that is declared to be of `size`.

    Args:
        example: (N, bands, H, W) pixel values, on which networks that are not ours are recorded.
        any_size: whether those must suit sizes other than the example's.
    """
    graph, segmentor = Graph(), window.segmentor
    image = Value(graph, "image")
    padded = _padded(_normalised(image, segmentor.data_preprocessor, scheme), *window.padding)
    small, classes = _outputs(window, padded, example, any_size), len(scheme.classes)
    shapes: dict[str, tuple] = dict(scores=(classes, None, None))
    if window.has_queries:
        queries = segmentor.decode_head.num_queries
        shapes = dict(zip(QUERY_OUTPUTS, [(queries, None, None), (queries, classes)]))
    for value, name in zip(small, shapes, strict=True):
        graph.rename(value, name)
    graph.prefix = "logits/"  # so that a loader that needs only the others can leave these out
    if window.has_queries:
        graph.rename(_weighted_masks(small[0], small[1], image, padded), "logits")
    else:
        graph.rename(_logits(small[0], image, padded, segmentor), "logits")

    inputs = [_declared("image", scheme.image_format.bands, *size)]
    outputs = [_declared("logits", classes, *size)]
    outputs += [_declared(name, *shape) for name, shape in shapes.items()]
    return helper.make_model(
        helper.make_graph(graph.nodes, "window", inputs, outputs, _matrices_first(graph.weights)),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="mmseg-volo",
    )
