"""Word-to-region scores and the ranking, against their plain definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from raytrain.tasks.retrieval import Interaction, WordToRegion, interaction, ranking


def attended_scores(words, mask, regions, temperature=0.11):
    """A text at a time, with the attended vectors."""
    regions, rows = F.normalize(regions, dim=-1), []
    for text, kept in zip(F.normalize(words, dim=-1), mask, strict=True):
        attention = (text[kept] @ regions.mT / temperature).softmax(dim=-1)
        rows.append(F.cosine_similarity(attention @ regions, text[kept], dim=-1).mean(dim=1))
    return torch.stack(rows)


def sorted_ranks(scores, right):
    """A full sort of each row, in which a wrong answer goes before a right one that it equals."""
    ranks = []
    for row, truth in zip(scores.tolist(), right.tolist(), strict=True):
        pairs = [(s, ok) for s, ok in zip(row, truth, strict=True) if not (ok and math.isnan(s))]
        order = [
            ok for _, ok in sorted((-math.inf if math.isnan(s) else -s, ok) for s, ok in pairs)
        ]
        ranks.append(order.index(True) + 1 if True in order else math.inf)
    return ranks


def encodings(texts, images, width=8):
    torch.manual_seed(0)
    mask = torch.arange(6) < torch.randint(1, 7, (texts, 1))
    words, regions = torch.randn(texts, 6, width), torch.randn(images, 5, width)
    return words.requires_grad_(), mask, regions.requires_grad_()


class Attending(Interaction):
    block = 4, 3

    def score(self, words, mask, regions):
        return attended_scores(words, mask, regions)


@pytest.mark.parametrize(
    ("module", "temperature"),
    [*((WordToRegion(t), t) for t in (0.11, 0.05, 0.004)), (Attending(), 0.11)],
)
def test_blocks_give_the_plain_scores_and_gradients(monkeypatch, module, temperature):
    monkeypatch.setattr(interaction, "_TEXTS", 4)
    monkeypatch.setattr(interaction, "_CPU_BLOCK", (8, 15))
    words, mask, regions = encodings(9, 7)
    ours = module(words, mask, regions)
    plain = attended_scores(words.double(), mask, regions.double(), temperature).float()
    torch.testing.assert_close(ours, plain)
    pull = torch.randn_like(plain)
    gradients = [torch.autograd.grad(scores, (words, regions), pull) for scores in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        padded = words.masked_fill(~mask[..., None], torch.nan), mask, F.pad(regions, (0, 0, 0, 2))
        if temperature > 0.01:  # empty regions would take all of so sharp an attention
            torch.testing.assert_close(module.eval()(*padded), plain)


def test_the_backward_pass_keeps_no_block():
    words, mask, regions = encodings(256, 256)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scores = WordToRegion()(words, mask, regions)
    assert scores.requires_grad
    assert sum(kept.values()) < 4 * mask.sum() * 256 * 5 / 4  # a quarter of the similarities


@given(st.data(), st.integers(1, 6), st.integers(0, 8), st.integers(1, 12), st.integers(1, 5))
def test_ranks_and_matches_are_those_of_a_full_sort(data, images, extra, depth, strip):
    def draw(values, count):
        return data.draw(st.lists(values, min_size=count, max_size=count))

    owners = data.draw(st.permutations([*range(images), *draw(st.integers(0, images - 1), extra)]))
    texts = draw(st.sampled_from(["a", "A", "bb", "ccc", "d  d", "d d", *"efghi"]), len(owners))
    values = st.sampled_from([-1.0, 0.0, 0.25, 0.5, 0.75, 1.0, math.nan])
    table = {text: draw(values, images) for text in dict.fromkeys(texts)}
    scores, said = torch.tensor([table[t] for t in texts]), [t.lower().split() for t in texts]
    captions = [*zip(said, owners, strict=True)]
    right = torch.tensor([[(text, image) in captions for image in range(images)] for text in said])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_STRIP", strip)
        found = ranking.rank(lambda s: torch.tensor([table[t] for t in s]), texts, owners, depth)

    assert found[0].ranks.tolist() == sorted_ranks(scores, right)
    of_images = [rank if rank <= depth else math.inf for rank in sorted_ranks(scores.T, right.T)]
    assert found[1].ranks.tolist() == of_images
    scores = scores.nan_to_num(-math.inf)
    for one, matrix in zip(found, (scores, scores.T), strict=True):
        assert torch.equal(one.scores, matrix.sort(descending=True).values[:, :depth])
        assert torch.equal(one.scores, matrix.gather(1, one.matches))
        assert all(len(set(row)) == len(row) for row in one.matches.tolist())


@pytest.mark.parametrize("jitter", [0, 1e-7])
@torch.no_grad()
def test_a_collapsed_model_has_no_hits(jitter):
    torch.manual_seed(0)
    word, regions = torch.randn(64), torch.randn(1, 36, 64) + jitter * torch.randn(53, 36, 64)

    def score(texts):
        mask = torch.arange(7) < torch.tensor([[len(text)] for text in texts])
        return WordToRegion()(word.expand(len(texts), 7, 64), mask, regions)

    texts, owners = [str(n**2) for n in range(265)], [n // 5 for n in range(265)]
    of_texts, of_images = ranking.rank(score, texts, owners, 10)
    assert set(of_texts.ranks.tolist()) == {53}
    assert set(of_images.ranks.tolist()) == {math.inf}
