"""What is recorded when."""

import itertools

import pytest
import torch
from toys import InOrder, Regression, assert_same_run, note, notes, plain_torch, series

import raytrain
from raytrain.engine.data.sampler import Sampler
from raytrain.engine.learning.losses import Terms
from raytrain.engine.learning.step import Outcome
from raytrain.engine.measuring.meter import Meter
from raytrain.engine.worker.group import Group

SETTINGS = {"batch_size": 12, "lr": 0.02, "log_every": 5, "eval_every": 5}


def test_each_epoch_has_its_mean_loss(fit):
    run, losses = fit(InOrder(), steps=11, **SETTINGS), plain_torch(InOrder(), 11, 12, 0.02)[2]
    # Epochs of 40 end inside steps 4 and 7, and with step 10.
    means = [(4, sum(losses[:4]) / 4), (7, sum(losses[4:7]) / 3), (10, sum(losses[7:10]) / 3)]
    assert series(run, "train/epoch_loss") == [(s, pytest.approx(m, rel=1e-4)) for s, m in means]
    assert series(run, "train/epoch") == [(5, 1.5), (10, 3.0), (11, pytest.approx(3.3))]


def test_epochs_of_uneven_length_are_counted_across_a_pause(fit):
    class Growing(Regression):
        def order(self, dataset, epoch, rng):
            return range(10 * (1 + epoch % 4))

    whole = fit(Growing(), steps=10, **SETTINGS)
    assert [step for step, _ in series(whole, "train/epoch_loss")] == [1, 3, 5, 9, 10]
    assert series(whole, "train/epoch") == [(5, 3.0), (10, 5.5)]
    fit(Growing(), steps=5, name="run", **SETTINGS)
    assert_same_run(fit(Growing(), steps=10, name="run", **SETTINGS), whole)


def test_a_rank_that_gets_no_batch_counts_the_epochs_too():
    sampler = Sampler(InOrder(), range(40), seed=0, lengths=None)
    assert list(itertools.islice(sampler.epochs(1, 30), 3)) == [1.5, 2.25, 3.0]


def test_a_checkpoint_that_has_no_epoch_gives_no_mean_of_half_of_one():
    meter = Meter(Group())
    meter.load_state_dict({k: v for k, v in meter.state_dict().items() if "epoch" not in k})
    for loss, epochs in enumerate([2.25, 2.5, 3.0, 3.5, 4.0]):
        meter.add(Outcome([(0, Terms({"loss": float(loss)}, 1))], 1.0), epochs)
    assert meter.collect(10) == {15: {"train/epoch_loss": 3.5}}


class Figured(Regression):
    def evaluate(self, model, batches):
        return {"late": self.step}


@pytest.mark.parametrize("metric", [{"maximize": "val/late"}, {"minimize": "val/loss"}])
def test_costly_metrics_have_their_own_period(fit, metric):
    run = fit(Figured(), steps=20, metrics_every=8, **SETTINGS, **metric)
    assert series(run, "val/late") == [(8, 8), (16, 16), (20, 20)]
    assert [step for step, _ in series(run, "val/loss")] == [5, 8, 10, 15, 16, 20]
    deciding = series(run, run.config.metric)
    assert run.best_step == min(deciding, key=lambda row: run.config.sign * row[1])[0]


def test_a_restart_repeats_the_split_check_only_if_it_found_something(fit, tmp_path):
    class Watched(Regression):
        def loss(self, model, batch):
            if not model.training and torch.is_grad_enabled():
                note(tmp_path / "checks", self.config.steps)
            return super().loss(model, batch)

    fit(Watched(), steps=2, name="sound")
    fit(Watched(), steps=4, name="sound", micro_batch_size=8)
    assert set(notes(tmp_path / "checks")) == {2}

    class Summed(Regression):
        def loss(self, model, batch):
            return super().loss(model, batch) * len(batch[0])

    fit(Summed(), steps=2, name="summed")
    with pytest.raises(raytrain.InputError, match="depends on how the batch is split"):
        fit(Summed(), steps=4, name="summed", micro_batch_size=8)
