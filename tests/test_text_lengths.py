"""Cutting a step by length, and sharing it out over ranks."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Regression, Tokens, assert_close, plain_torch

from raytrain import Config, InputError
from raytrain.engine.data.by_length import CPU_PASS_COST, cheapest_cuts
from raytrain.engine.data.sampler import Sampler, largest_micro_batch

lengths_lists = st.lists(st.integers(0, 300), min_size=1, max_size=9)


def shares(lengths, workers, device="cpu", **settings):
    task = Regression()
    task.device = torch.device(device)
    sampler = Sampler(task, range(len(lengths)), 0, np.array(lengths, float))
    config = Config(steps=1, batch_size=len(lengths), **settings)
    return config, [list(sampler.pieces(config, 0, rank, workers)) for rank in range(workers)]


@given(lengths_lists)
def test_no_other_cuts_are_cheaper(lengths):
    lengths = np.array(sorted(lengths, reverse=True), float)

    def cost(cuts):
        parts = np.split(lengths, cuts)
        if cuts and min(map(len, parts)) < 2:
            return np.inf
        return sum(len(part) * part[0] + max(CPU_PASS_COST, lengths.mean()) for part in parts)

    places = range(1, len(lengths))
    every = (list(c) for n in range(len(lengths)) for c in itertools.combinations(places, n))
    assert cost(cheapest_cuts(lengths)) == pytest.approx(min(map(cost, every)))


@given(lengths_lists, st.integers(1, 4), st.none() | st.integers(1, 4))
def test_every_example_is_in_one_piece(lengths, workers, micro):
    config, ranks = shares(lengths, workers, micro_batch_size=micro)
    pieces = sorted((piece for own in ranks for piece in own), key=lambda piece: piece.number)
    assert sorted(i for piece in pieces for i in piece.indices) == list(range(len(lengths)))
    assert len({piece.number for piece in pieces}) == len(pieces)
    assert all(len(piece.indices) <= largest_micro_batch(config, workers) for piece in pieces)
    assert all([piece.left for piece in own] == list(range(len(own)))[::-1] for own in ranks)
    assert [bool(own) for own in ranks] == [rank < len(pieces) for rank in range(workers)]
    if micro:
        (alone,) = shares(lengths, 1, micro_batch_size=micro)[1]
        assert [(p.number, *p.indices) for p in pieces] == [(p.number, *p.indices) for p in alone]


@pytest.mark.parametrize("micro", [None, 2])
def test_ranks_get_like_loads(micro):
    lengths = np.array([400, 400, 300, 300, 200, 200, 100, 100])
    _, ranks = shares(lengths, 2, micro_batch_size=micro)
    assert [sum(lengths[piece.indices].sum() for piece in own) for own in ranks] == [1000, 1000]


def test_only_a_cpu_takes_further_passes_and_only_for_a_loss_that_splits():
    lengths = [500, 500, *[5] * 6]
    counts = [
        len(shares(lengths, 1, **options)[1][0])
        for options in ({}, {"device": "cuda"}, {"check_split": False})
    ]
    assert counts == [2, 1, 1]


class Uneven(Tokens):
    def lengths(self, dataset):
        return dataset.tensors[2].sum(1) * 100


def test_cutting_changes_no_result_even_where_a_piece_has_no_weight(fit):
    run = fit(Uneven(), steps=4, batch_size=14, lr=0.02)
    assert_close(run.weights("last"), plain_torch(Tokens(), 4, 14, 0.02)[0])


def test_a_loss_that_cutting_would_change_is_refused(fit):
    class Unweighted(Uneven):
        def loss(self, model, batch):
            return (model(batch[0]) - batch[1]).square().sum()

    with pytest.raises(InputError, match="one by one"):
        fit(Unweighted(), steps=1, batch_size=8, gpus_per_worker=0)
