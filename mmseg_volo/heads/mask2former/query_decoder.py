"""The layers through which each query learns what its mask should hold."""

from typing import Any

from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from torch import Tensor, nn

from mmseg_volo.heads.mask2former.pixel_decoder import layer_norms
from mmseg_volo.heads.mask2former.settings import Settings, check_count, without


def unless_all(blocked: Tensor) -> Tensor:
    """Of (B, queries, keys): a query that would see nothing sees everything."""
    return blocked & ~blocked.all(2, keepdim=True)


def _attention(name: str, settings: Settings) -> MultiheadAttention:
    return MultiheadAttention(**without(name, settings, batch_first=True), batch_first=True)


class DecoderLayer(nn.Module):
    """Attention to the cells inside a query's mask, then among the queries, then an MLP."""

    def __init__(
        self,
        self_attn_cfg: Settings = {"embed_dims": 256, "num_heads": 8},
        cross_attn_cfg: Settings = {"embed_dims": 256, "num_heads": 8},
        ffn_cfg: Settings = {},
        norm_cfg: Settings = {"type": "LN"},
    ) -> None:
        super().__init__()
        self.self_attn = _attention("self_attn_cfg", self_attn_cfg)
        self.cross_attn = _attention("cross_attn_cfg", cross_attn_cfg)
        self.ffn = FFN(**ffn_cfg)
        self.norms = layer_norms(norm_cfg, self.self_attn.embed_dims, 3)

    def forward(
        self, x: Tensor, query_pos: Tensor, cells: Tensor, positions: Tensor, blocked: Tensor
    ) -> Tensor:
        """(B, queries, C) read (B, N, C) cells, except where (B, queries, N) is `blocked`."""
        by_head = blocked[:, None].expand(-1, self.cross_attn.num_heads, -1, -1).flatten(0, 1)
        x = self.cross_attn(x, cells, query_pos=query_pos, key_pos=positions, attn_mask=by_head)
        x = self.self_attn(self.norms[0](x), query_pos=query_pos, key_pos=query_pos)
        return self.norms[2](self.ffn(self.norms[1](x)))


class QueryDecoder(nn.Module):
    """MMDetection's `Mask2FormerTransformerDecoder`. The head calls its layers one by one."""

    def __init__(
        self,
        num_layers: int,
        layer_cfg: Settings,
        post_norm_cfg: Settings = {"type": "LN"},
        return_intermediate: bool = True,  # the stock head predicts after each layer either way
    ) -> None:
        super().__init__()
        check_count("transformer_decoder.num_layers", num_layers)
        settings = without("transformer_decoder.layer_cfg", layer_cfg, init_cfg=None)
        self.layers: Any = nn.ModuleList(DecoderLayer(**settings) for _ in range(num_layers))
        first: Any = self.layers[0]
        (self.post_norm,) = layer_norms(post_norm_cfg, first.self_attn.embed_dims, 1)
