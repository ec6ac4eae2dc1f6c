"""The manual's small Mask2Former, and inputs for it."""

import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

import mmseg_volo  # noqa: F401
from tests.running import examples

(TEXT,) = examples("mask2former.md")
_RAND = torch.rand


def segmentor(**head):
    """In the names of the head's settings, `__` stands for a dot."""
    cfg = Config.fromstring(TEXT, ".py")
    head = dict(num_classes=5) | head
    cfg.merge_from_dict({f"model.decode_head.{k.replace('__', '.')}": x for k, x in head.items()})
    init_default_scope("mmseg")
    model = MODELS.build(cfg.model)
    model.init_weights()
    with torch.no_grad():  # as built, offsets are whole cells and all queries are alike
        for name, weight in model.decode_head.named_parameters():
            weight += 0.05 * torch.randn_like(weight)
            weight *= 0.2 if name.endswith(("out_proj.weight", "ffn.layers.1.weight")) else 1
    return model


def pyramid(count=2, size=(17, 22)):
    sides = [[-(-side // 2**level) for side in size] for level in range(4)]
    return [torch.randn(count, 24 * 2**level, *own) for level, own in enumerate(sides)]


def samples(*classes, size=(66, 85)):
    """One for each list of classes, which lie in patches."""
    made = []
    for own in classes:
        fields = F.interpolate(torch.randn(1, len(own), 6, 6), size, mode="bicubic")
        made.append(SegDataSample(gt_sem_seg=PixelData(data=torch.tensor(own)[fields.argmax(1)])))
    return made


def same_points(*shape, **how):
    """Stands in for `torch.rand`: each draw of P points gives the same ones."""
    points = _RAND(shape[-2:], generator=torch.Generator().manual_seed(shape[-2]))
    return points.expand(shape).to(**how, copy=True).contiguous()
