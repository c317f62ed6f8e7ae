"""`ContrastiveTask` beside one plain torch batch."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from toys import assert_close, assert_same_run, note, notes

import raytrain

BATCH = 10


class Towers(nn.Module):
    """`shared` is used on both sides of the gather, and `scale` and `mix` only after it."""

    def __init__(self, dropout):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(3, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 5))
        self.right, self.shared = nn.Linear(4, 5), nn.Linear(5, 5)
        self.mix = nn.Sequential(nn.Dropout(dropout), nn.Linear(5, 5))
        self.scale, self.unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(2, 2))


class Pairs(raytrain.ContrastiveTask):
    """Sequences of 1 to 5 vectors, each with one vector to match."""

    def __init__(self, dropout: float = 0.0, by_length: bool = False):
        self.dropout, self.by_length = dropout, by_length

    def model(self):
        return Towers(self.dropout).double()

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        drawn = torch.randn(23, 19, generator=generator, dtype=torch.float64)
        return [(row[4:].view(5, 3)[: 1 + i * i % 5], row[:4]) for i, row in enumerate(drawn)]

    def order(self, dataset, epoch, rng):
        return range(len(dataset))

    def lengths(self, dataset):
        return [len(words) for words, _ in dataset] if self.by_length else None

    def collate(self, examples):
        words, keys = zip(*examples, strict=True)
        mask = pad_sequence([torch.ones(len(w), dtype=torch.bool) for w in words], True)
        return pad_sequence(words, True), mask, torch.stack(keys)

    def encode(self, model, batch):
        words, mask, keys = batch
        return {"words": model.left(words), "mask": mask, "keys": model.shared(model.right(keys))}

    def contrast(self, model, encoded):
        mask = encoded["mask"][..., None]
        pooled = (model.mix(encoded["words"]).tanh() * mask).sum(1) / mask.sum(1)
        scores = model.shared(pooled) @ encoded["keys"].T * model.scale
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    def optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr)


def whole_batch_loss(task, model, examples):
    return task.contrast(model, task.encode(model, task.collate(examples)))


@pytest.mark.parametrize(
    ("workers", "micro_batch_size", "by_length"),
    [
        *((0, size, False) for size in (None, 1, 3, 5)),
        (0, 3, True),
        (1, 4, False),
        (2, None, True),
        (2, 3, False),
        (3, None, False),
        (3, 2, True),
        (3, 6, False),  # one rank has no micro-batch
    ],
)
def test_the_loss_and_every_gradient_are_those_of_one_batch(
    fit, workers, micro_batch_size, by_length
):
    task = Pairs(by_length=by_length)
    settings = {"batch_size": BATCH, "micro_batch_size": micro_batch_size, "clip_norm": None}
    run = fit(task, workers, steps=2, lr=1.0, eval_every=2, **settings)

    torch.manual_seed(0)
    model, losses = task.model(), []
    for first in (0, BATCH):
        losses.append(whole_batch_loss(task, model, task.dataset("train")[first : first + BATCH]))
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        model.zero_grad()
    torch.testing.assert_close(run.weights("last"), model.state_dict(), rtol=1e-9, atol=1e-11)
    assert run.metrics["train/loss"] == pytest.approx(sum(losses).item() / 2, rel=1e-9)

    batches = [task.dataset("val")[first : first + BATCH] for first in (0, 10, 20)]
    total = sum(len(batch) * whole_batch_loss(task, model, batch).item() for batch in batches)
    assert run.metrics["val/loss"] == pytest.approx(total / 23, rel=1e-9)


def test_dropout_is_replayed(fit):
    """The gradient is that of the loss that was reported, by finite differences."""
    settings = {"steps": 1, "batch_size": BATCH, "micro_batch_size": 3, "clip_norm": None}

    class Nudged(Pairs):
        def __init__(self, by: float = 0.0):
            super().__init__(dropout=0.4)
            self.by = by

        def model(self):
            model = super().model()
            model.left[0].weight.data += self.by
            return model

    torch.manual_seed(0)
    before = Nudged().model().left[0].weight
    slope = (before - fit(Nudged(), lr=1.0, **settings).weights("last")["left.0.weight"]).sum()
    up, down = (fit(Nudged(by), **settings).metrics["train/loss"] for by in (1e-6, -1e-6))
    assert slope.item() == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_noise_is_the_same_on_any_number_of_workers_and_after_a_pause(fit):
    settings = {"batch_size": BATCH, "micro_batch_size": 3, "lr": 0.1, "eval_every": 2}
    alone = fit(Pairs(0.3), steps=6, **settings)
    assert_close(fit(Pairs(0.3), 2, steps=6, **settings).weights("last"), alone.weights("last"))
    fit(Pairs(0.3), steps=4, name="run", **settings)
    assert_same_run(fit(Pairs(0.3), steps=6, name="run", **settings), alone)


@pytest.mark.parametrize(("micro_batch_size", "passes"), [(None, 1), (5, 3), (4, 5)])
def test_only_earlier_micro_batches_run_twice_and_that_leaves_no_trace(
    fit, tmp_path, micro_batch_size, passes
):
    class Counted(Pairs):
        seen = 0

        def model(self):
            model = super().model()
            model.right = nn.Sequential(nn.BatchNorm1d(4), model.right).double()
            return model

        def encode(self, model, batch):
            if model.training:
                note(tmp_path / "notes", len(batch[0]))
                self.seen += len(batch[0])
                batch[2].mul_(2)
            return super().encode(model, batch)

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    run = fit(Counted(by_length=True), steps=1, batch_size=BATCH, micro_batch_size=micro_batch_size)
    assert len(notes(tmp_path / "notes")) == passes
    assert run.weights("last")["right.0.num_batches_tracked"] == (passes + 1) // 2
    assert run.task_state() == {"seen": BATCH}


def test_a_second_pass_sees_the_state_that_the_first_saw(fit):
    class Drifting(Pairs):
        gain = 1.0

        def encode(self, model, batch):
            encoded = super().encode(model, batch)
            return encoded | {"keys": encoded["keys"] * self.gain}

        def contrast(self, model, encoded):
            self.gain *= 1.005
            return super().contrast(model, encoded)

        def state_dict(self):
            return {"gain": self.gain}

        def load_state_dict(self, state):
            self.gain = state["gain"]

    settings = {"steps": 2, "batch_size": BATCH, "lr": 1.0, "check_split": False}
    whole, split = (fit(Drifting(), micro_batch_size=size, **settings) for size in (None, 3))
    torch.testing.assert_close(split.weights("last"), whole.weights("last"), rtol=1e-9, atol=1e-11)
    assert split.task_state() == whole.task_state()


class OwnNoise(Pairs):
    def setup(self):
        self.generator = torch.Generator()

    def encode(self, model, batch):
        noise = torch.rand(1, generator=self.generator).item()
        return super().encode(model, (batch[0] + noise, *batch[1:]))


class CountsPadding(Pairs):
    def contrast(self, model, encoded):
        return super().contrast(model, encoded | {"mask": torch.ones_like(encoded["mask"])})


class NotPerExample(Pairs):
    def encode(self, model, batch):
        return super().encode(model, batch) | {"scale": model.scale}


class WithLoss(Pairs):
    def loss(self, model, batch):
        return super().loss(model, batch)


class NoContrast(Pairs):
    contrast = raytrain.ContrastiveTask.contrast


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (OwnNoise, "another 'words' when it was run again"),
        (CountsPadding, "must leave out padding"),
        (NotPerExample, r"'scale' is shape \(\) for 4 examples"),
        (WithLoss, r"loss\(\) would not be used"),
        (NoContrast, r"needs a contrast\(\)"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused(fit, task, message):
    with pytest.raises(raytrain.InputError, match=message):
        fit(task, steps=2, batch_size=BATCH, micro_batch_size=4)


def test_a_batch_of_weight_zero_is_skipped(fit):
    class Sometimes(Pairs):
        def contrast(self, model, encoded):
            return {"loss": super().contrast(model, encoded), "weight": 7 * (self.step != 1)}

    settings = {"batch_size": BATCH, "micro_batch_size": 4, "lr": 0.1}
    run = fit(Sometimes(), steps=2, **settings)
    assert run.metrics["train/skipped"] == 1
    assert_close(run.weights("last"), fit(Pairs(), steps=1, **settings).weights("last"))
