"""Ranking in both directions from one pass over the scores, which are never all held."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

TIE = 1e-6
"""Scores this close are equal: the same sum, at another place in a block, rounds differently."""
_STRIP = 256


class Ranking(NamedTuple):
    """A row for each query."""

    ranks: Tensor
    """1 + the wrong answers that are not below the best right one. Infinite if there is none."""
    scores: Tensor
    matches: Tensor
    """The numbers of the best answers, right or wrong, whose `scores` those are."""


def wording(text: str) -> str:
    """What two captions share if they say the same."""
    return " ".join(text.lower().split())


def rank(
    score: Callable[[list[str]], Tensor],
    texts: Sequence[str],
    owners: Sequence[int],
    depth: int,
    gather: Callable[[list[Any]], list[Any]] = list,
    worker: int = 0,
) -> tuple[Ranking, Ranking]:
    """The texts' ranking of the images, and the images' of the texts, with `depth` matches each.

    `score` gives a row over all images for each of a few texts, and `owners` says whose caption
    each text is. An image's rank is infinite beyond `depth`. Every worker calls this.
    """
    owned = defaultdict(list)
    for text, owner in zip(texts, owners, strict=True):
        owned[wording(text)].append(owner)
    right_images = {said: np.array(images) for said, images in owned.items()}

    # Like lengths go together, so that little is padded. The strips are the same for any number
    # of workers, and dealt in turn they cost each about the same.
    order = torch.tensor(sorted(range(len(texts)), key=lambda number: -len(texts[number])))
    strips, workers = order.split(_STRIP), len(gather([worker]))
    own, columns = strips[worker::workers], None
    rows: list[Tensor] = []
    for done, numbers in enumerate(own):
        strip = [texts[number] for number in numbers.tolist()]
        scores = score(strip).float()
        right = np.zeros(scores.shape, bool)
        for row, text in zip(right, strip, strict=True):
            row[right_images[wording(text)]] = True
        mask, numbers = (t.to(scores.device) for t in (torch.from_numpy(right), numbers))

        images = torch.arange(scores.shape[1], device=scores.device)
        found = numbers, *_Leaders.of(scores, mask, images).ranking(depth)
        # One allocation: small lasting ones between the strips' would keep those from being reused.
        rows = rows or [t.new_empty(sum(map(len, own)), *t.shape[1:]) for t in found]
        for whole, part in zip(rows, found, strict=True):
            whole[done * _STRIP : (done + 1) * _STRIP] = part
        column = _Leaders.of(scores.T, mask.T, numbers)
        columns = _Leaders.joined([column] if columns is None else [columns, column], depth)

    share = [([t.cpu() for t in rows], [t.cpu() for t in columns])] if columns else []
    all_rows, all_columns = zip(*gather(share), strict=True)
    numbers, *of_texts = map(torch.cat, zip(*all_rows, strict=True))
    of_images = _Leaders.joined(all_columns, depth).ranking(depth)
    known = of_images.ranks.where(of_images.ranks <= depth, torch.inf)
    return Ranking(*(t[numbers.argsort()] for t in of_texts)), of_images._replace(ranks=known)


class _Leaders(NamedTuple):
    """For each query, the scores of right answers, of wrong ones, and of any, with its number."""

    right: Tensor
    wrong: Tensor
    scores: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, scores: Tensor, right: Tensor, numbers: Tensor) -> "_Leaders":
        # A score that is no finite number counts against the model, wherever it stands.
        finite = scores.isfinite()
        low, high = scores.where(finite, -torch.inf), scores.where(finite, torch.inf)
        wrong = high.masked_fill(right, -torch.inf)
        return cls(low.where(right, -torch.inf), wrong, low, numbers.expand_as(scores))

    @classmethod
    def joined(cls, parts: Sequence[Sequence[Tensor]], depth: int) -> "_Leaders":
        """Of the same queries' several sets of answers, what can matter to the first `depth`."""
        whole = cls(*(torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True)))
        wrong = whole.wrong.topk(min(depth, whole.wrong.shape[1]), sorted=False).values
        return cls(whole.right.amax(dim=1, keepdim=True), wrong, *whole.best(depth))

    def best(self, depth: int) -> tuple[Tensor, Tensor]:
        scores, places = self.scores.topk(min(depth, self.scores.shape[1]))
        return scores, self.numbers.gather(1, places)

    def ranking(self, depth: int) -> Ranking:
        right = self.right.amax(dim=1)
        bar = right - TIE * right.abs().clamp(min=1)
        ranks = 1.0 + (self.wrong >= bar[:, None]).sum(dim=1)
        return Ranking(ranks.where(right.isfinite(), torch.inf), *self.best(depth))
