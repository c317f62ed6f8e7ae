"""Small tasks, and the plain torch loop that raytrain is compared with."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import raytrain


def points(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return x, x[:, :1] * x[:, 1:2] + 0.5 * x[:, 2:3]


class Regression(raytrain.Task):
    def __init__(self, width: int = 8, examples: int = 40):
        self.width, self.examples = width, examples

    def model(self):
        return nn.Sequential(nn.Linear(4, self.width), nn.Tanh(), nn.Linear(self.width, 1))

    def dataset(self, split):
        return TensorDataset(*(points(self.examples, 0) if split == "train" else points(11, 1)))

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


class InOrder(Regression):
    """The reference loop knows this order without asking raytrain."""

    def order(self, dataset, epoch, rng):
        return range(len(dataset))


class Tokens(InOrder):
    """Examples of 0 to 3 tokens, and a loss that is a mean over tokens."""

    def dataset(self, split):
        x, y = super().dataset(split).tensors
        mask = torch.arange(3) < (torch.arange(len(x)) * 7 % 4)[:, None]
        return TensorDataset(x, y * torch.tensor([1.0, -2.0, 3.0]), mask)

    def loss(self, model, batch):
        x, y, mask = batch
        return {"loss": ((model(x) - y).square() * mask).sum() / mask.sum(), "weight": mask.sum()}


class Noisy(Regression):
    """Dropout, and noise from torch, NumPy and Python, in the data and in the loss."""

    def model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))

    def dataset(self, split):
        return Jittered(super().dataset(split))

    def loss(self, model, batch):
        import numpy as np

        x = batch[0] + 0.1 * torch.randn_like(batch[0]) + 0.01 * np.random.rand()
        return F.mse_loss(model(x), batch[1])


class Jittered:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        import random

        x, y = self.inner[index]
        return x + 0.05 * torch.rand(4) + 0.05 * random.random(), y


class Crash(Exception):
    pass


class Fragile(Noisy):
    """Fails at the step that the file `trigger` names, and deletes the file. It has BatchNorm."""

    def __init__(self, trigger: str = "", kill: bool = False):
        super().__init__()
        self.trigger, self.kill = trigger, kill

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), super().model())

    def loss(self, model, batch):
        trigger = Path(self.trigger)
        last_rank = self.worker_rank == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if model.training and last_rank and trigger.is_file():
            wanted = trigger.read_text().split()
            if wanted[:1] == [str(self.step)] and wanted[1:] in ([], [str(self.config.lr)]):
                trigger.unlink()
                if self.kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise Crash
        return super().loss(model, batch)


class Slow(Noisy):
    """Takes its time while the file `brake` is there, and notes the steps that it trains."""

    def __init__(self, brake: str = "brake", notes: str = "notes"):
        super().__init__()
        self.brake, self.notes = brake, notes

    def loss(self, model, batch):
        if model.training and self.worker_rank == 0:
            note(self.notes, [self.config.lr, self.step, os.getpid()])
            time.sleep(0.05 * os.path.exists(self.brake))
        return super().loss(model, batch)


class Located(Noisy):
    """Each rank notes where and when it trains each step, slowly while `brake` is there."""

    def __init__(self, folder: str = ""):
        super().__init__()
        self.folder = folder

    def setup(self):
        self.noted = None

    def loss(self, model, batch):
        if model.training and self.folder and self.noted != self.step:
            self.noted, size = self.step, int(os.environ["WORLD_SIZE"])
            where = {"rank": self.worker_rank, "size": size, "pid": os.getpid()}
            note(f"{self.folder}/notes", {"step": self.step, "time": time.time(), **where})
            time.sleep(0.05 * os.path.exists(f"{self.folder}/brake"))
        return super().loss(model, batch)


def note(path, value):
    with open(path, "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(path):
    lines = Path(path).read_text().split("\n")[:-1] if Path(path).exists() else []
    return [json.loads(line) for line in lines]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def plain_torch(task, steps, batch_size, lr, *, warmup=0, clip=1.0, decay=None, optimizer=None):
    """Trains on the examples in order. Returns the weights, their average and each step's loss."""
    torch.manual_seed(0)
    model, data = task.model(), task.dataset("train")
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = optimizer(model) if optimizer else torch.optim.AdamW(groups, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(1, (i + 1) / (warmup + 1))
    )
    average = {k: torch.zeros_like(v) for k, v in model.named_parameters()}
    losses = []
    for step in range(steps):
        task.step = step
        indices = torch.arange(step * batch_size, (step + 1) * batch_size) % len(data)
        loss = task.loss(model, data[indices])
        loss = loss["loss"] if isinstance(loss, dict) else loss
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        for name, p in model.named_parameters():
            average[name] = (decay or 0) * average[name] + (1 - (decay or 0)) * p.detach()
    average = {k: v / (1 - (decay or 0) ** steps) for k, v in average.items()}
    return model.state_dict(), average, losses


def series(run, name):
    return [(r["step"], r["value"]) for r in run.history.to_pylist() if r["name"] == name]


def values(run, name):
    return [value for _, value in series(run, name)]


def assert_close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=2e-6)


def assert_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_same_run(actual, expected):
    """Bit for bit: the live weights, every average, the best, and the history without timings."""
    for ema in (None, *expected.config.decays):
        assert_equal(actual.weights("last", ema=ema), expected.weights("last", ema=ema))
    assert_equal(actual.weights(), expected.weights())
    assert (actual.score, actual.ema_decay) == (expected.score, expected.ema_decay)
    first, second = (
        [repr(row) for row in run.history.to_pylist() if not row["name"].startswith("perf/")]
        for run in (actual, expected)
    )
    assert first == second
