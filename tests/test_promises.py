"""The five promises, on 0, 1 and 2 workers."""

import os
import time

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from toys import (
    Crash,
    Fragile,
    InOrder,
    Noisy,
    Regression,
    Tokens,
    assert_close,
    assert_equal,
    assert_same_run,
    note,
    notes,
    plain_torch,
    points,
    values,
)

import raytrain

ANY_WORKERS = pytest.mark.parametrize("workers", [0, 1, 2])


@pytest.mark.parametrize(
    ("workers", "micro"), [(0, None), (0, 1), (0, 5), (1, 4), (2, None), (2, 1), (2, 5), (3, 8)]
)
def test_any_split_equals_plain_torch(fit, workers, micro):
    # Some micro-batches of 1 have no token. 5 gives 3 for 2 workers, and 8 leaves one worker idle.
    weights, average, losses = plain_torch(Tokens(), 15, 12, 0.02, warmup=4, clip=0.5, decay=0.9)
    settings = {"steps": 15, "batch_size": 12, "lr": 0.02, "warmup_steps": 4, "clip_norm": 0.5}
    run = fit(Tokens(), workers, micro_batch_size=micro, ema_decay=0.9, log_every=1, **settings)
    assert_close(run.weights("last"), weights)
    assert_close(run.weights("last", ema=0.9), average)
    assert values(run, "train/loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics["train/skipped"] == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_with_a_set_micro_batch_the_noise_is_the_same_too(fit, workers):
    settings = {"steps": 12, "batch_size": 12, "micro_batch_size": 3, "lr": 0.02}
    here, there = fit(Noisy(), **settings), fit(Noisy(), workers, **settings)
    assert_close(there.weights("last"), here.weights("last"))
    assert values(there, "val/loss") == pytest.approx(values(here, "val/loss"), rel=1e-4)


@ANY_WORKERS
def test_an_interruption_changes_nothing(fit, tmp_path, workers):
    # The checkpoint at 7 falls inside a logging window, and what was logged at 10 is lost.
    settings = {"steps": 20, "batch_size": 12, "lr": 0.02, "ema_decay": [0.5, 0.9], "log_every": 5}
    settings |= {"eval_every": 5, "checkpoint_every": 7, "schedule": "cosine", "warmup_steps": 3}
    trigger = tmp_path / "trigger"
    task = Fragile(str(trigger), kill=workers > 0)
    unbroken = fit(task, workers, **settings)

    trigger.write_text("12")
    if workers == 0:
        with pytest.raises(Crash):
            fit(task, name="broken", **settings)
    run = fit(task, workers, name="broken", **settings)  # a killed worker is replaced by itself
    assert not trigger.exists()
    assert "Continuing from step 7" in (tmp_path / "runs/broken/log.txt").read_text()
    assert_same_run(run, unbroken)


class Counted(Regression):
    def __init__(self, count: int):
        super().__init__()
        self.count = count

    def dataset(self, split):
        if split == "train":
            return super().dataset(split)
        return TensorDataset(*points(self.count, 1), torch.arange(self.count))

    def predict(self, model, batch):
        return {"id": batch[2], "right": batch[2] == 0}

    def metrics(self, predictions):
        assert [int(p["id"]) for p in predictions] == list(range(self.count))
        right = sum(bool(p["right"]) for p in predictions)
        return {"count": len(predictions), "accuracy": right / len(predictions)}


@pytest.mark.parametrize(("workers", "count"), [(0, 5), (1, 5), (2, 5), (3, 5), (2, 1)])
def test_evaluation_counts_each_example_once(fit, workers, count):
    run = fit(Counted(count), workers, steps=2, batch_size=6, micro_batch_size=2)
    assert (run.metrics["val/count"], run.metrics["val/accuracy"]) == (count, 1 / count)
    model = Regression().model()
    model.load_state_dict(run.weights("last"))
    x, y = points(count, 1)
    assert run.metrics["val/loss"] == pytest.approx((model(x) - y).square().mean().item(), rel=1e-5)


class Meddling(Fragile):
    """Its loss changes a buffer and the task's state, in validation too, and depends on both."""

    calls = 0

    def model(self):
        model = super().model()
        model.register_buffer("drift", torch.zeros(()))
        return model

    def loss(self, model, batch):
        self.calls += 1
        model.drift += 0.01
        return super().loss(model, batch) * (1 + model.drift.item() + self.calls % 3)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@ANY_WORKERS
def test_evaluation_leaves_training_as_it_was(fit, workers):
    settings = {"steps": 8, "batch_size": 8, "lr": 0.02, "ema_decay": 0.8, "clip_norm": None}
    often = fit(Meddling(), workers, eval_every=1, **settings)
    once = fit(Meddling(), workers, eval_every=8, check_split=False, **settings)
    assert_equal(often.weights("last"), once.weights("last"))
    assert_equal(often.weights("last", ema=0.8), once.weights("last", ema=0.8))
    assert often.weights("last")["drift"] == pytest.approx(0.08)


@ANY_WORKERS
def test_a_trial_equals_fit(fit, tune, workers):
    # The winner paused at two rungs, both between evaluations, on workers that ran others.
    settings = {"steps": 30, "batch_size": 12, "eval_every": 9, "log_every": 4}
    sweep = tune(Meddling(), workers, trials=6, **settings)
    best = sweep.best.config
    searched = {"lr": best.lr, "warmup_steps": best.warmup_steps, "ema_decay": best.ema_decay}
    assert_same_run(sweep.best, fit(Meddling(), workers, **settings, **searched))
    assert sweep.trials["status"].to_pylist().count("stopped") == 4


class Buggy(InOrder):
    def __init__(self, log: str, bad_rank: int):
        super().__init__()
        self.log, self.bad_rank = log, bad_rank

    def loss(self, model, batch):
        if self.step == 3 and self.worker_rank == self.bad_rank:
            note(self.log, [time.time(), os.getpid()])
            return {}["no such key"]
        return super().loss(model, batch)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bug_ends_the_run_with_its_traceback_and_rank(fit, tmp_path, workers):
    import psutil
    import ray
    from toys import wait_for

    with pytest.raises(raytrain.WorkerError) as raised:
        fit(Buggy(str(tmp_path / "log"), workers - 1), workers, steps=10, batch_size=8)
    ((_, pid),) = notes(tmp_path / "log")  # it ran once: a bug is not retried
    message = str(raised.value)
    assert f"rank {workers - 1}" in message
    assert 'return {}["no such key"]' in message
    assert message.endswith("KeyError: 'no such key'")
    assert "engine" not in message
    wait_for(lambda: ray.available_resources().get("CPU") == 4 and not psutil.pid_exists(pid))


def test_in_this_process_a_bug_reaches_the_debugger_unchanged(fit, tmp_path):
    with pytest.raises(KeyError, match="no such key"):
        fit(Buggy(str(tmp_path / "log"), 0), steps=10, batch_size=8)


@ANY_WORKERS
def test_bad_data_is_named_on_any_number_of_workers(fit, workers):
    with pytest.raises(raytrain.InputError, match=r"^dataset\('train'\) is empty"):
        fit(Regression(examples=0), workers)


def test_more_workers_than_the_cluster_has(fit):
    with pytest.raises(raytrain.InputError, match=r"workers=5 does not fit.* 4 CPUs"):
        fit(Regression(), 5)


class Ids(raytrain.Task):
    def __init__(self, log: str):
        self.log = log

    def model(self):
        return nn.Linear(1, 1)

    def dataset(self, split):
        return torch.arange(30.0)[:, None] if split == "train" else None

    def loss(self, model, batch):
        if model.training:
            note(self.log, [self.step, batch.flatten().int().tolist()])
        return model(batch).square().mean()


@pytest.mark.parametrize("stop", [7, 10], ids=["inside epoch 2", "at the end of epoch 2"])
def test_a_new_process_goes_on_with_the_same_examples(fit, tmp_path, stop):
    def seen(log):
        steps = {}
        for step, ids in notes(log):
            steps.setdefault(step, []).extend(ids)
        return [sorted(steps[step]) for step in range(15)]

    whole, broken = str(tmp_path / "whole"), str(tmp_path / "broken")
    fit(Ids(whole), steps=15, batch_size=6)
    fit(Ids(broken), 2, steps=stop, batch_size=6, name="run")
    fit(Ids(broken), 1, steps=15, batch_size=6, name="run")
    assert seen(broken) == seen(whole)
    epochs = [[i for step in seen(whole)[start : start + 5] for i in step] for start in (0, 5, 10)]
    assert all(sorted(epoch) == list(range(30)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_ten_steps_and_ten_more_equal_twenty(fit):
    settings = {"batch_size": 12, "lr": 0.02, "ema_decay": 0.9, "log_every": 1, "eval_every": 5}
    fit(Noisy(), 2, steps=10, name="run", **settings)  # it ends right after evaluating an average
    continued = fit(Noisy(), 2, steps=20, name="run", **settings)
    assert_same_run(continued, fit(Noisy(), 2, steps=20, **settings))
