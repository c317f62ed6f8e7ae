"""Scoring every text against every image, a block at a time."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

# A block's words, and its regions. A CPU wants a block in its cache, and a GPU few launches.
_CPU_BLOCK, _GPU_BLOCK = (512, 1024), (8192, 4096)
_TEXTS = 256
_LEAST_SAFE_TEMPERATURE = 0.05  # below it, unshifted weights or their gradients overflow


class Interaction(nn.Module):
    """Write `score` for one block. Only one block's activations are then held at a time."""

    block = 32, 32
    """The most texts and images that `score` gets."""

    def score(self, words: Tensor, mask: Tensor, regions: Tensor) -> Tensor:
        """[texts, images], from words [texts, S, E], their mask and regions [images, R, E]."""
        raise NotImplementedError

    def forward(self, words: Tensor, mask: Tensor, regions: Tensor) -> Tensor:
        texts, images = self.block
        columns = regions.split(images)
        score: Any = self.score
        if torch.is_grad_enabled():
            score = partial(checkpoint, score, use_reentrant=False)
        return torch.cat(
            [
                torch.cat([score(*row, column) for column in columns], dim=1)
                for row in zip(words.split(texts), mask.split(texts), strict=True)
            ]
        )


class WordToRegion(nn.Module):
    """Each word attends to an image's regions, and scores its cosine with what it attended to.

    A text's score is the mean over its words. The attended vectors are never formed: with weights
    a, similarities s and the regions' Gram matrix G, that cosine is a·s / sqrt(a·Ga).
    """

    def __init__(self, temperature: float = 0.11) -> None:
        super().__init__()
        self.temperature = temperature
        self._scale = math.log2(math.e) / temperature  # exp2 is quicker than exp

    def forward(self, words: Tensor, mask: Tensor, regions: Tensor) -> Tensor:
        regions = F.normalize(regions, dim=-1)
        grams = regions @ regions.mT
        rows = zip(words.split(_TEXTS), mask.split(_TEXTS), strict=True)
        return torch.cat([self._rows(*row, regions, grams) for row in rows])

    def _rows(self, words: Tensor, mask: Tensor, regions: Tensor, grams: Tensor) -> Tensor:
        # Leaving out the padding means reading the mask, for which a training step on a GPU
        # would have to wait.
        packed = words.is_cpu or not self.training
        kept = mask.flatten().nonzero()[:, 0] if packed else slice(None)
        queries = F.normalize(words.flatten(0, 1)[kept], dim=-1) * self._scale
        count = len(queries)
        queries = F.pad(queries, (0, 0, 0, -count % 64))  # oneDNN keeps a kernel for every shape

        most_words, most_regions = _CPU_BLOCK if words.is_cpu else _GPU_BLOCK
        blocks = partial(_InBlocks.apply, self._cosines, max(1, most_regions // regions.shape[1]))
        found = torch.cat([blocks(part, regions, grams) for part in queries.split(most_words)], 1)

        cosines = found.new_zeros(len(regions), mask.numel())
        cosines[:, kept] = found[:, :count]
        total = cosines.view(len(regions), *mask.shape).where(mask, 0).sum(dim=-1)
        return (total / mask.sum(dim=-1).clamp(min=1)).T

    def _cosines(self, queries: Tensor, regions: Tensor, grams: Tensor) -> Tensor:
        """[images, words]. A cosine ignores its vector's length, so weights need not add to 1."""
        logits = _products(regions.flatten(0, 1), queries).unflatten(0, regions.shape[:2])
        sharp = self.temperature < _LEAST_SAFE_TEMPERATURE
        weights = (logits - logits.detach().amax(dim=1, keepdim=True) if sharp else logits).exp2()
        squared_lengths = ((grams @ weights) * weights).sum(dim=1).clamp(min=1e-20)
        return ((weights * logits).sum(dim=1) * squared_lengths.rsqrt() / self._scale).clamp(-1, 1)


class _InBlocks(torch.autograd.Function):
    """`cosines` of a few images at a time, computed again in the backward pass.

    A torch checkpoint for each block would leave small objects between the freed blocks, and
    glibc could then reuse none of them: gigabytes, at a batch of 1,024.
    """

    @staticmethod
    def forward(ctx: Any, cosines: Callable[..., Tensor], count: int, *inputs: Tensor) -> Tensor:
        queries, regions, grams = inputs
        kind = queries.device.type
        ctx.save_for_backward(*inputs)
        ctx.cosines, ctx.blocks = (
            cosines,
            [slice(n, n + count) for n in range(0, len(grams), count)],
        )
        lowered = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ctx.precision = nullcontext
        if lowered:
            dtype = torch.get_autocast_dtype(kind)
            ctx.precision = partial(torch.autocast, kind, dtype, cache_enabled=False)
        found = queries.new_empty(len(regions), len(queries), dtype=torch.float32)
        for block in ctx.blocks:
            found[block] = cosines(queries, regions[block], grams[block])
        return found

    @staticmethod
    def backward(ctx: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        for block in ctx.blocks:
            parts = slice(None), block, block
            leaves = [t[p].detach().requires_grad_() for t, p in zip(inputs, parts, strict=True)]
            with torch.enable_grad(), ctx.precision():
                found = ctx.cosines(*leaves)
            gradients = torch.autograd.grad(found, leaves, pull[block])
            for total, part, gradient in zip(totals, parts, gradients, strict=True):
                total[part].add_(gradient)
        return None, None, *totals


def _products(rows: Tensor, columns: Tensor) -> Tensor:
    """`rows @ columns.T`, which is most of an evaluation's work."""
    plain = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not columns.numel()
    fits = rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if fits and not plain:
        # On AMD's processors, oneDNN is twice as fast as the MKL that torch would use.
        return F.linear(rows.to_mkldnn(), columns).to_dense()
    return F.linear(rows, columns)
