import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raytrain.tasks.motion import masks, noise, scores
from raytrain.tasks.motion.batches import split_results
from raytrain.tasks.motion.clips import Caption, parse_line
from raytrain.tasks.motion.masked import corrupt
from raytrain.tasks.motion.skeletons import BY_FEATURES


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.floats(0, 1))
def test_a_random_subset_has_its_share_and_no_padding(lengths, share):
    mask = masks.length_mask(torch.tensor(lengths), 12)
    assert mask.tolist() == [[i < length for i in range(12)] for length in lengths]
    subset = masks.random_subset(mask, share, least=1)
    assert not (subset & ~mask).any()
    for count, length in zip(subset.sum(1).tolist(), lengths, strict=True):
        assert 1 <= count <= math.floor(share * length) + 1
        assert count >= share * length - 1


def test_masked_positions_get_noise_and_the_mask_token_in_their_shares():
    torch.manual_seed(0)
    mask = masks.length_mask(torch.tensor([10, 40]).repeat(4000), 40)
    chosen, noised, hidden = corrupt(mask)
    assert chosen.any(1).all()
    assert not ((noised | hidden) & ~chosen).any()
    assert not (noised & hidden).any()
    assert chosen.sum() / mask.sum() == pytest.approx(2 / math.pi, abs=0.015)  # the cosine's mean
    assert noised.sum() / chosen.sum() == pytest.approx(0.1, abs=0.003)
    assert hidden.sum() / (chosen & ~noised).sum() == pytest.approx(0.88, abs=0.003)


@pytest.mark.parametrize("path", [noise.straight_path, noise.cosine_path])
def test_an_exact_denoiser_gives_the_datas_distribution(path):
    def estimate(noisy, time):  # the posterior mean, for data from N(3, 0.5^2)
        a, s = path(time)
        return 3 + a * 0.25 / (a**2 * 0.25 + s**2) * (noisy - 3 * a)

    start = torch.linspace(-2, 2, 9)
    assert noise.denoise(estimate, start, 500, path) == pytest.approx(3 + start / 2, abs=0.03)


def test_the_frechet_distance_matches_its_formula():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(50, 4)), rng.normal(size=(40, 4)) @ rng.normal(size=(4, 4)) + 1
    cx, cy = np.cov(x.T), np.cov(y.T)
    root = np.sqrt(np.linalg.eigvals(cx @ cy)).real.sum()
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(cx + cy) - 2 * root
    x, y = torch.tensor(x), torch.tensor(y)
    assert scores.frechet_distance(x, y) == pytest.approx(expected)
    assert scores.frechet_distance(x[:2], x[:2]) == pytest.approx(0, abs=1e-9)
    assert scores.frechet_distance(x[:1], x[:1] + 1) == pytest.approx(4)
    assert math.isnan(scores.frechet_distance(x, y * math.inf))
    assert scores.diversity(torch.tensor([[0.0, 0], [3, 4], [3, 0]])) == pytest.approx(4)


def test_results_are_zeroed_past_their_lengths_and_the_callers_tensors_are_not():
    motion, predicted = torch.ones(2, 3, 1), torch.full((2, 3, 1), math.inf)
    mask, meta = masks.length_mask(torch.tensor([3, 1]), 3), [{"category_id": 7}, {}]
    first, second = split_results(motion, mask, predicted, meta)
    assert (first["category_id"], first["motion_length"], second["pred_motion_length"]) == (7, 3, 1)
    assert second["motion"].flatten().tolist() == [1, 0, 0]
    assert second["pred_motion"].flatten().tolist() == [math.inf, 0, 0]
    own = split_results(motion, mask, predicted, meta, pred_motion_mask=mask.flip(0))[0]
    assert (own["motion_length"], own["pred_motion_mask"].tolist()) == (3, [True, False, False])
    assert motion.all()
    assert predicted.all()
    assert meta == [{"category_id": 7}, {}]


@pytest.mark.parametrize(("features", "count"), [(263, 22), (251, 21), (61, 20)])
def test_joints_follow_the_roots_steps_and_turns(features, count):
    skeleton, motion = BY_FEATURES[features], np.zeros((3, features))
    assert sorted(joint for chain in skeleton.chains for joint in chain[1:]) == [*range(1, count)]
    motion[:, 2:4] = 1, 0.9  # a step forward in each frame
    motion[:, 4:7] = 0.1, 0.5, 0  # joint 1 is to the left
    motion[1, 0] = -math.pi / 4  # and a quarter turn to the left before the second step
    joints = skeleton.joints(motion)
    assert joints.shape == (3, count, 3)
    assert joints[:, 0] == pytest.approx(np.array([[0, 0.9, 0], [0, 0.9, 1], [1, 0.9, 1]]))
    assert joints[2, 1] == pytest.approx([1, 0.5, 0.9])


@pytest.mark.parametrize(
    ("text", "token"),
    [
        ("a man walks.", "a/DET man/NOUN walk/VERB"),
        ("dancer #1 spins", "dancer/NOUN #/SYM 1/NUM spin/VERB"),
        ("take #2", "take/VERB 2/NUM"),
        ("draws a #", "draw/VERB a/DET #/SYM"),
        ("#1 goes left/right", "#/SYM 1/NUM go/VERB"),
        ("sings c# twice", "sing/VERB c#/NOUN twice/ADV"),
        ("untagged #3", ""),
    ],
)
def test_a_caption_may_hold_the_separator(text, token):
    assert parse_line(f"{text}#{token}#nan#2.5") == (Caption(text, token), 0, 2.5)
