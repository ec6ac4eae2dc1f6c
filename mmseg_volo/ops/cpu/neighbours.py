"""Sums and dot products over each pixel's 3x3 neighbours, as sparse products.

One pass each, where shifted slices take nine. Maps are (B, H, W, heads, D), and the numbers for the
nine neighbours (9, B, H, W, heads). All arithmetic is in float32.
"""

import warnings
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


@lru_cache(maxsize=6)
def _pattern(shape: torch.Size) -> tuple[Tensor, Tensor]:
    """For `_rows` of a (B, H, W, heads) map: where each row's neighbours start, and their rows."""
    count = shape.numel()
    with torch.inference_mode(False):
        own = torch.arange(count, dtype=torch.int32, device="cpu").view(shape)
        padded = F.pad(own, (0, 0, 1, 1, 1, 1), value=count)
        neighbours = padded.unfold(1, 3, 1).unfold(2, 3, 1).flatten()
        return torch.arange(0, 9 * count + 1, 9, dtype=torch.int32, device="cpu"), neighbours


def _rows(x: Tensor) -> Tensor:
    """One row for each pixel and head, and a last row of zeros for all that lies outside."""
    rows = x.new_empty(x.shape[:4].numel() + 1, x.shape[4], dtype=torch.float32)
    rows[:-1].view(x.shape).copy_(x)
    rows[-1] = 0
    return rows


def chosen_dots(left: Tensor, right: Tensor, starts: Tensor, chosen: Tensor) -> Tensor:
    """Row i of `left` times each row of `right` in `chosen[starts[i] : starts[i + 1]]`."""
    with torch.autocast("cpu", enabled=False):
        zeros, size = left.new_zeros(len(chosen)), (len(left), len(right))
        wanted = torch.sparse_csr_tensor(starts, chosen, zeros, size, check_invariants=False)
        return torch.sparse.sampled_addmm(wanted, left, right.t(), beta=0, out=wanted).values()


def neighbour_dots(x: Tensor, others: Tensor) -> Tensor:
    """Each pixel of `x` times its neighbours in `others`."""
    starts, neighbours = _pattern(x.shape[:4])
    dots = chosen_dots(x.float().flatten(0, 3), _rows(others), starts, neighbours)
    return dots.view(*x.shape[:4], 9).movedim(4, 0)


def neighbour_sums(weights: Tensor, x: Tensor) -> Tensor:
    """Each pixel's neighbours in `x`, summed with these weights."""
    starts, neighbours = _pattern(x.shape[:4])
    flat = weights.detach().movedim(0, 4).float().flatten()
    sums = F.embedding_bag(neighbours, _rows(x), starts[:-1], mode="sum", per_sample_weights=flat)
    return sums.view(x.shape)
