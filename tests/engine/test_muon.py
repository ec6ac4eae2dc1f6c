import torch

from mmseg_volo.engine.muon import MuonAdamW
from tests.judging import distance


def test_steps_are_those_of_pytorchs_muon_and_adamw():
    shapes = (48, 8, 3, 3), (48, 8, 3, 3), (96, 40), (64, 1, 3, 3), (48,)
    ours = [torch.randn(shape).mul_(0.02).requires_grad_() for shape in shapes]
    start = [p.detach().clone() for p in ours]
    theirs = [x.view(len(x), -1).clone().requires_grad_() for x in start]
    settings = dict(lr=0.01, weight_decay=3.0)
    optimizers = (
        MuonAdamW(ours, **settings),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[3:], **settings),
    )
    for _ in range(4):
        for own, other in zip(ours, theirs):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, other, first in zip(ours, theirs, start):
        assert distance(own - first, other.view_as(own) - first) < 0.03  # theirs is in bfloat16
