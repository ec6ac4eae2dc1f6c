"""The head: queries that each name a class and draw a mask."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.dist import get_rank
from mmengine.model import BaseModule, caffe2_xavier_init
from mmengine.registry import MODELS
from mmseg.utils import SampleList
from torch import Tensor, nn

from mmseg_volo.heads.mask2former import fused
from mmseg_volo.heads.mask2former.divisors import Divisors, shared
from mmseg_volo.heads.mask2former.loss import MatchedLoss
from mmseg_volo.heads.mask2former.pixel_decoder import PixelDecoder, init_matrices
from mmseg_volo.heads.mask2former.positions import SinePositions
from mmseg_volo.heads.mask2former.query_decoder import QueryDecoder, unless_all
from mmseg_volo.heads.mask2former.settings import Settings, check_count, check_follow, without
from mmseg_volo.heads.mask2former.targets import Predictions, Targets, classes_in
from mmseg_volo.layers.forms import Blueprint, fused_as, is_observed
from mmseg_volo.ops.backend import at_least_float32
from mmseg_volo_lite.errors import UserError

_DIVISORS = "mask2former_divisors"  # in a sample's metainfo


def _may_skip_forward(head: Any) -> bool:
    is_ours = type(head).forward is FusedMask2FormerHead.forward and not is_observed(head)
    return is_ours and fused.covers(head)


@MODELS.register_module()
class FusedMask2FormerHead(BaseModule):
    """MMSegmentation's `Mask2FormerHead`, with its arguments and two more.

    Args:
        ignored_as_background: as published, ignored and padded pixels lie outside every mask.
            Otherwise the loss leaves them out.
        images_per_mean: the class loss is a weighted mean over this many images at a time. By
            default those are one device's.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        feat_channels: int,
        out_channels: int,
        pixel_decoder: Settings,
        transformer_decoder: Settings,
        num_queries: int = 100,
        num_transformer_feat_level: int = 3,
        enforce_decoder_input_project: bool = False,
        positional_encoding: Settings = {"num_feats": 128, "normalize": True},
        loss_cls: Settings = {"loss_weight": 2.0},
        loss_mask: Settings = {"loss_weight": 5.0, "use_sigmoid": True},
        loss_dice: Settings = {"loss_weight": 5.0, "naive_dice": True, "eps": 1.0},
        train_cfg: Settings | None = None,
        align_corners: bool = False,
        ignore_index: int = 255,
        strides: Sequence[int] = (),  # the stock head does not read them either
        init_cfg: Any = None,
        ignored_as_background: bool = True,
        images_per_mean: int | None = None,
    ) -> None:
        super().__init__(init_cfg)
        check_count("num_classes", num_classes, least=2)
        check_count("num_queries", num_queries)
        if images_per_mean is not None:
            check_count("images_per_mean", images_per_mean)
        if ignored_as_background not in (True, False):
            raise UserError(
                f"ignored_as_background={ignored_as_background!r} must be True or False."
            )
        self.num_classes = self.out_channels = num_classes
        self.in_channels, self.num_queries = list(in_channels), num_queries
        self.align_corners, self.ignore_index = align_corners, ignore_index
        self.ignored_as_background, self.images_per_mean = ignored_as_background, images_per_mean

        kind = dict(type="MSDeformAttnPixelDecoder", init_cfg=None)
        settings = without("pixel_decoder", pixel_decoder, **kind)
        self.pixel_decoder = PixelDecoder(in_channels, feat_channels, out_channels, **settings)
        settings = without("transformer_decoder", transformer_decoder, init_cfg=None)
        self.transformer_decoder = QueryDecoder(**settings)
        self.positions = SinePositions(**positional_encoding)
        self._check_sizes(feat_channels, num_transformer_feat_level)

        width = feat_channels
        self.decoder_input_projs = nn.ModuleList(
            nn.Conv2d(width, width, 1) if enforce_decoder_input_project else nn.Identity()
            for _ in range(num_transformer_feat_level)
        )
        self.query_embed = nn.Embedding(num_queries, width)
        self.query_feat = nn.Embedding(num_queries, width)
        self.level_embed = nn.Embedding(num_transformer_feat_level, width)
        self.cls_embed = nn.Linear(width, num_classes + 1)
        hidden = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.mask_embed = nn.Sequential(*hidden, nn.Linear(width, out_channels))
        losses = loss_cls, loss_mask, loss_dice
        self._criterion = MatchedLoss(num_classes, *losses, train_cfg) if train_cfg else None
        self.blueprint = Blueprint(self, FusedMask2FormerHead)

    def _check_sizes(self, width: int, levels: int) -> None:
        first, last = self.pixel_decoder.encoder.layers[0], self.transformer_decoder.layers[0]
        encoder, decoder = "pixel_decoder.encoder.layer_cfg", "transformer_decoder.layer_cfg"
        own_levels = {f"{encoder}.self_attn_cfg.num_levels": (self.pixel_decoder.levels, levels)}
        check_follow("num_transformer_feat_level", levels, own_levels)
        layers = {
            f"{encoder}.self_attn_cfg": first.self_attn,
            f"{encoder}.ffn_cfg": first.ffn,
            f"{decoder}.self_attn_cfg": last.self_attn,
            f"{decoder}.cross_attn_cfg": last.cross_attn,
            f"{decoder}.ffn_cfg": last.ffn,
        }
        widths = {f"{key}.embed_dims": (layer.embed_dims, width) for key, layer in layers.items()}
        for owner, waves in ("pixel_decoder.", self.pixel_decoder.positions), ("", self.positions):
            widths[f"{owner}positional_encoding.num_feats"] = waves.num_feats, width // 2
        check_follow("feat_channels", width, widths)

    def init_weights(self) -> None:
        """The stock start values, and then any `init_cfg`."""
        if self._is_init:
            return
        for conv in self.decoder_input_projs:
            caffe2_xavier_init(conv)
        self.pixel_decoder.reset_parameters()
        init_matrices(self.transformer_decoder)
        super().init_weights()

    def forward(
        self, maps: Sequence[Tensor], batch_data_samples: SampleList | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Before the first layer and after each: class logits, and mask logits.

        Those are (B, queries, classes + 1), and (B, queries, h, w) at the finest map's size.
        """
        features, levels = self.pixel_decoder(self._checked(maps))
        classes, masks = [], []

        def answer(x: Tensor) -> None:
            x = self.transformer_decoder.post_norm(x)
            classes.append(self.cls_embed(x))
            masks.append(torch.einsum("bqc,bchw->bqhw", self.mask_embed(x), features))

        memories = [
            (project(level).flatten(2).mT + code, self.positions(*level.shape[2:], code))
            for level, project, code in zip(
                levels, self.decoder_input_projs, self.level_embed.weight
            )
        ]
        x = self.query_feat.weight.expand(features.shape[0], -1, -1)
        answer(x)
        for index, layer in enumerate(self.transformer_decoder.layers):
            level = index % len(levels)
            small = F.interpolate(masks[-1].detach(), levels[level].shape[2:], mode="bilinear")
            x = layer(
                x, self.query_embed.weight, *memories[level], unless_all(small.flatten(2) < 0)
            )
            answer(x)
        return classes, masks

    def _checked(self, maps: Sequence[Tensor]) -> Sequence[Tensor]:
        if (widths := [x.shape[1] for x in maps]) != self.in_channels:
            raise UserError(f"The head's in_channels={self.in_channels} must be {widths}.")
        return maps

    @fused_as(fused.last_prediction, when=_may_skip_forward)
    def _last_prediction(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        classes, masks = self(maps, None)
        return classes[-1], masks[-1]

    @fused_as(fused.predictions, when=_may_skip_forward)
    def _predictions(self, maps: Sequence[Tensor]) -> Predictions:
        classes, masks = self(maps, None)
        by_image = torch.cat(masks, 1).movedim(1, 3).unbind()
        return Predictions(
            torch.stack(classes, 1), lambda image, picks: by_image[image][..., picks]
        )

    def queries(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The answer: (B, queries, h, w) mask logits, and (B, queries, classes) probabilities."""
        classes, masks = self._last_prediction(self._checked(maps))
        return masks, at_least_float32(classes).softmax(2)[..., :-1]

    def predict(
        self, maps: Sequence[Tensor], batch_img_metas: list[dict], test_cfg: Any = None
    ) -> Tensor:
        """(B, classes, H, W) scores: each query's mask, weighted by its classes' probabilities."""
        meta = batch_img_metas[0]
        is_window = isinstance(meta["img_shape"], torch.Size)  # as `slide_inference` marks one
        size = meta["img_shape"] if is_window else meta.get("pad_shape") or meta["img_shape"]
        return class_scores(*self.queries(maps), size)

    @property
    def criterion(self) -> MatchedLoss:
        """The loss. Only a head with a `train_cfg` has one."""
        if not self._criterion:
            raise UserError("Training needs the Mask2Former head's train_cfg, with its assigner.")
        return self._criterion

    def _classes_in(self, samples: SampleList) -> list[list[int]]:
        return [classes_in(x.gt_sem_seg.data, self.ignore_index, self.num_classes) for x in samples]

    def _divisors(self, classes: list[list[int]], places: Sequence[int] | None) -> list[Divisors]:
        own = [
            self.criterion.divisors(of_image, self.num_queries)
            if of_image or self.ignored_as_background
            else Divisors(0, 0)  # all of it is left out
            for of_image in classes
        ]
        size, rank = self.images_per_mean, get_rank()
        if places is not None and size:  # a group may span ranks
            return shared(own, [place // size for place in places[: len(own)]])
        counted = len(own) if places is None else min(len(places), len(own))
        return shared(own, [(rank, image // (size or counted)) for image in range(counted)])

    def begin_step(self, samples: SampleList, places: Sequence[int]) -> None:
        """Let samples that are trained on in several passes give the loss of one whole batch.

        Args:
            samples: all of this rank's, for one step.
            places: theirs in the batch of all ranks.
        """
        for sample, divisors in zip(samples, self._divisors(self._classes_in(samples), places)):
            sample.set_metainfo({_DIVISORS: divisors})

    def loss(
        self, maps: Sequence[Tensor], batch_data_samples: SampleList, train_cfg: Any = None
    ) -> dict[str, Tensor]:
        """`loss_cls`, `loss_mask` and `loss_dice`, and the earlier layers' as `d0.loss_cls`."""
        classes = self._classes_in(batch_data_samples)
        divisors = [sample.get(_DIVISORS) for sample in batch_data_samples]
        if None in divisors:
            divisors = self._divisors(classes, None)
        left_out = None if self.ignored_as_background else self.ignore_index
        targets = [
            Targets(sample.gt_sem_seg.data, own, left_out)
            for sample, own in zip(batch_data_samples, classes)
        ]
        return self.criterion(self._predictions(self._checked(maps)), targets, divisors)


def class_scores(masks: Tensor, classes: Tensor, size: Sequence[int]) -> Tensor:
    """From the two results of `queries`, (B, classes, *size)."""
    masks = F.interpolate(at_least_float32(masks), tuple(size), mode="bilinear")
    return torch.einsum("bqc,bqhw->bchw", classes, masks.sigmoid())
