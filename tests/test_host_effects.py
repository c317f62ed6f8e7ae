"""What keeps a step from being replayed as a CUDA graph, as far as a CPU can show it."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import Regression

import raytrain
from raytrain.engine.learning.host_effects import layout, nothing_frozen, task_marks


@pytest.fixture
def task():
    task = Regression()
    task.step, task.calls, task.seen, task.rng = 0, 0, [], np.random.default_rng()
    task.total = torch.zeros(())
    return task


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        (lambda task, model: task.step, r"reads self\.step"),
        (lambda task, model: random.random(), "a generator on the host"),
        (lambda task, model: np.random.rand(), "a generator on the host"),
        (lambda task, model: torch.rand(1), "a generator on the host"),
        (lambda task, model: task.rng.random(), r"draws from self\.rng"),
        (lambda task, model: setattr(task, "calls", task.calls + 1), r"changes self\.calls"),
        (lambda task, model: task.seen.append(1), r"changes self\.seen"),
        (lambda task, model: task.total.add_(1), r"changes self\.total"),
        (lambda task, model: setattr(model, "cache", torch.ones(1)), r"changes model\.cache"),
        (lambda task, model: setattr(model, "momentum", 0.5), r"changes model\.momentum"),
        (
            lambda task, model: setattr(model, "running_var", model.running_var * 2),
            r"changes model\.running_var",
        ),
    ],
)
def test_what_depends_on_the_host_is_refused(task, effect, message):
    model = nn.BatchNorm1d(2)
    with pytest.raises(raytrain.InputError, match=message), nothing_frozen(task, model):
        effect(task, model)
    assert type(task) is Regression


def test_only_what_the_loss_reads_makes_a_recording_stale():
    task, model = type("Scaled", (Regression,), {"scale": 1})(), nn.BatchNorm1d(2)
    with nothing_frozen(task, model) as read:
        model(torch.eye(2) * task.scale)
    before = task_marks(task, read)
    task.calls = 1
    assert task_marks(task, read) == before
    task.scale = 2
    assert task_marks(task, read) != before


def test_a_layout_is_all_but_the_contents_of_tensors():
    usual = layout({"x": torch.zeros(2, 3), "n": 1})
    assert layout({"x": torch.ones(2, 3), "n": 1}) == usual
    assert layout({"x": torch.zeros(2, 4), "n": 1}) != usual
    assert layout({"x": torch.zeros(2, 3), "n": 2}) != usual


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gpus_per_worker": 0}, "one worker on a GPU, not 1 x cpu"), ({"workers": 2}, "one worker")],
)
def test_a_graph_needs_one_gpu(tmp_path, settings, message):
    with pytest.raises(raytrain.InputError, match=message):
        raytrain.fit(Regression(), compile="graph", storage=tmp_path, **{"workers": 0} | settings)
