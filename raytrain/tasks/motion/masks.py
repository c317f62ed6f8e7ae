"""Masks over padded sequences. True marks a position that counts. None of them waits for a GPU."""

import math

import torch
from torch import Tensor


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """[B, size], true at each row's first `lengths` positions."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def cosine_schedule(time: Tensor) -> Tensor:
    """The share that is masked, from 1 at time 0 to 0 at time 1."""
    return torch.cos(time * (math.pi / 2)).clamp(min=0)


def random_ranks(mask: Tensor) -> Tensor:
    """Numbers each row's true positions from 0 in a random order, and the others after them."""
    scores = torch.rand(mask.shape, device=mask.device).masked_fill(~mask, 2)
    return scores.argsort(-1).argsort(-1)


def random_subset(mask: Tensor, share: Tensor | float, least: int = 0) -> Tensor:
    """`share` of each row's true positions, and `least` of them at least.

    The count is rounded up or down by chance, so that short rows too get `share` on average.
    """
    exact = mask.sum(-1) * share
    counts = (exact + torch.rand(exact.shape, device=mask.device)).floor().clamp(min=least)
    return mask & (random_ranks(mask) < counts[..., None])
