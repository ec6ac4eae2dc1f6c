"""The head's fused form. Inside, maps are (B, H, W, C).

A mask is the product of a query's kernel and the features, and resizing commutes with that. So the
features are resized once for each level, and only the masks that are asked for are made.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

from mmseg_volo.heads.fused import finish, pointwise
from mmseg_volo.heads.mask2former.query_decoder import unless_all
from mmseg_volo.heads.mask2former.targets import Predictions
from mmseg_volo.layers.fused import convolve, layer_norm, project
from mmseg_volo.ops.attention import stock_attention
from mmseg_volo.ops.backend import eager_on_cpu, needs_grad, tracing, tuned_for_cpu
from mmseg_volo.ops.conv import add_to, conv3x3, to_pixels, to_planes
from mmseg_volo.ops.cpu.memory import PIECE
from mmseg_volo.ops.deformable import Sizes
from mmseg_volo.ops.linear import as_operand, linear, linear_plus, linear_relu, product, weighed
from mmseg_volo.ops.recompute import cheap, keep_less
from mmseg_volo.ops.resample import resize


def _is_usual_mlp(ffn: Any) -> bool:
    has_one_relu = ffn.num_fcs == 2 and type(ffn.layers[0][1]) is nn.ReLU
    return has_one_relu and ffn.add_identity and type(ffn.gamma2) is nn.Identity


def _is_usual_attention(layer: nn.MultiheadAttention) -> bool:
    has_extra_keys = layer.bias_k is not None or layer.add_zero_attn
    is_packed = layer.in_proj_weight is not None and layer.in_proj_bias is not None
    return is_packed and not has_extra_keys and not (layer.training and layer.dropout)


def covers(head: Any) -> bool:
    """Whether it drops nothing at random, and has the published kinds of layer."""
    for module in head.modules():
        if module.training and (getattr(module, "p", 0) or getattr(module, "drop_prob", 0)):
            return False
        if isinstance(module, nn.MultiheadAttention) and not _is_usual_attention(module):
            return False
    layers = *head.pixel_decoder.encoder.layers, *head.transformer_decoder.layers
    norms = head.transformer_decoder.post_norm, *(norm for x in layers for norm in x.norms)
    has_layer_norms = all(type(norm) is nn.LayerNorm and norm.elementwise_affine for norm in norms)
    return has_layer_norms and all(_is_usual_mlp(layer.ffn) for layer in layers)


def _added(x: Tensor, branch: Tensor, layer: nn.Linear, norm: nn.LayerNorm) -> Tensor:
    """`norm(x + layer(branch))`."""
    return layer_norm(linear_plus(branch, layer.weight, layer.bias, x), norm)


def _mlp(x: Tensor, ffn: Any, norm: nn.LayerNorm) -> Tensor:
    first, second = ffn.layers[0][0], ffn.layers[1]

    def of_cells(part: Tensor) -> Tensor:
        return _added(part, linear_relu(part, first.weight, first.bias), second, norm)

    rows = max(PIECE // first.out_features, 1)
    if not eager_on_cpu(x) or x.shape[:2].numel() <= 2 * rows:
        return of_cells(x)
    # In pieces, so that the wide hidden layer stays in cache.
    return torch.cat([of_cells(part) for part in x.flatten(0, 1).split(rows)]).view(x.shape)


def _encoder_layer(layer: Any, x: Tensor, positions: Tensor, sizes: Sizes) -> Tensor:
    attention, query = layer.self_attn, cheap(torch.add, x, positions)
    offsets = project(query, attention.sampling_offsets)
    logits = project(query, attention.attention_weights)
    mixed = attention.attend(project(x, attention.value_proj), offsets, logits, sizes)
    return _mlp(_added(x, mixed, attention.output_proj, layer.norms[0]), layer.ffn, layer.norms[1])


def _smoothed(module: ConvModule, x: Tensor) -> Tensor:
    return finish(module, conv3x3(x, module.conv.weight))


def _decode_pixels(decoder: Any, maps: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """`PixelDecoder.forward`, short of its last convolution."""
    levels = [pointwise(conv, x) for conv, x in zip(decoder.input_convs, reversed(maps))]
    sizes = tuple((x.shape[1], x.shape[2]) for x in levels)
    cells, positions = torch.cat([x.flatten(1, 2) for x in levels], 1), decoder.positions_in(sizes)
    for layer in decoder.encoder.layers:
        cells = _encoder_layer(layer, cells, positions, sizes)
    parts = cells.split([height * width for height, width in sizes], 1)
    levels = [part.unflatten(1, size) for part, size in zip(parts, sizes)]
    x = levels[-1]
    for fine, lateral, smooth in reversed(
        [*zip(maps, decoder.lateral_convs, decoder.output_convs)]
    ):
        x = _smoothed(smooth, add_to(pointwise(lateral, fine), resize(x, fine.shape[1:3])))
    return x, levels


def _attend(layer: nn.MultiheadAttention, *inputs: Tensor, seen: Tensor | None = None) -> Tensor:
    """From its queries, keys and values, all of `layer` but the last projection."""
    projections = zip(inputs, layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3))
    query, key, value = (linear(*own).unflatten(2, (layer.num_heads, -1)) for own in projections)
    return stock_attention(query, key, value, seen).flatten(2)


def _decoder_layer(
    layer: Any, x: Tensor, query_pos: Tensor, keys: Tensor, cells: Tensor, blocked: Tensor
) -> Tensor:
    across, among = layer.cross_attn.attn, layer.self_attn.attn
    mixed = _attend(across, x + query_pos, keys, cells, seen=~blocked[:, None])
    x = _added(x, mixed, across.out_proj, layer.norms[0])
    placed = x + query_pos
    x = _added(x, _attend(among, placed, placed, x), among.out_proj, layer.norms[1])
    return _mlp(x, layer.ffn, layer.norms[2])


class _Answer(NamedTuple):
    """What the queries say after one layer. Each is (B, queries, ...)."""

    classes: Tensor
    kernels: Tensor  # with `biases`, a linear layer from the features to the masks
    biases: Tensor


def _answer(head: Any, x: Tensor) -> _Answer:
    x = embedding = layer_norm(x, head.transformer_decoder.post_norm)
    for layer in head.mask_embed[0], head.mask_embed[2]:
        embedding = linear_relu(embedding, layer.weight, layer.bias)
    embedding, last = project(embedding, head.mask_embed[4]), head.pixel_decoder.mask_feature
    kernels = linear(embedding, last.weight.flatten(1).t())
    return _Answer(project(x, head.cls_embed), kernels, (embedding * last.bias).sum(2, True))


def _decode(head: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, list[_Answer]]:
    features, levels = _decode_pixels(head.pixel_decoder, [to_pixels(x) for x in inputs])
    memories = []
    for level, conv, code in zip(levels, head.decoder_input_projs, head.level_embed.weight):
        size = level.shape[1:3]
        projected = convolve(level, conv) if isinstance(conv, nn.Conv2d) else level
        cells = projected.flatten(1, 2) + code
        small = as_operand(resize(features.detach(), size).flatten(1, 2))
        memories.append((cheap(torch.add, cells, head.positions(*size, code)), cells, small))
    x = head.query_feat.weight.expand(features.shape[0], -1, -1)
    answers = [_answer(head, x)]
    for index, layer in enumerate(head.transformer_decoder.layers):
        keys, cells, small = memories[index % len(memories)]
        _, kernels, biases = answers[-1]
        blocked = unless_all(product(kernels.detach(), small.mT) < -biases)
        x = _decoder_layer(layer, x, head.query_embed.weight, keys, cells, blocked)
        answers.append(_answer(head, x))
    return as_operand(features), answers


def _masks(features: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """One image's (h, w, masks)."""
    if tuned_for_cpu(features) and not needs_grad(features, kernels):
        return weighed(features, kernels, biases[:, 0])  # `linear` would keep the kernels, packed
    return linear(features, kernels, biases[:, 0].to(kernels.dtype))


def last_prediction(head: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`FusedMask2FormerHead._last_prediction`."""
    features, (*_, (classes, kernels, biases)) = keep_less(_decode, head, inputs)
    if tracing():  # the number of images is free
        return classes, torch.einsum("bqc,bhwc->bqhw", kernels, features) + biases[..., None]
    return classes, to_planes(torch.stack([*map(_masks, features, kernels, biases)]))


def predictions(head: Any, inputs: Sequence[Tensor]) -> Predictions:
    """`FusedMask2FormerHead._predictions`."""
    features, answers = keep_less(_decode, head, inputs)
    classes, kernels, biases = (torch.stack(part, 1) for part in zip(*answers))
    # Taken apart once: the gradient of each `features[image]` would be as large as all.
    by_image = features.unbind()

    def masks_of(image: int, picks: Tensor) -> Tensor:
        return _masks(by_image[image], *(x[image].flatten(0, 1)[picks] for x in (kernels, biases)))

    return Predictions(classes, masks_of)
