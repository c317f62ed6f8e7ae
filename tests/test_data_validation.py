"""Validation data is decoded once."""

import numpy as np
import pytest
import torch
from toys import Regression, assert_same_run, note, notes, points, values

from raytrain.engine.data import validation_cache

SETTINGS = {"steps": 4, "batch_size": 4, "eval_every": 2, "ema_decay": [0.5, 0.9]}


class Decoded:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 11

    def __getitem__(self, index):
        note(self.file, index)
        x, y = points(11, 1)
        return x[index] + 0.1 * torch.rand(4), y[index]


class Counted(Regression):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def dataset(self, split):
        return Decoded(self.file) if split == "val" else super().dataset(split)

    def predict(self, model, batch):
        return model(batch[0])

    def metrics(self, predictions):
        return {"sum": sum(predictions)}


@pytest.mark.parametrize("processes", [0, 1])
def test_each_example_is_decoded_once_if_the_set_fits(fit, tmp_path, monkeypatch, processes):
    kept = fit(Counted(tmp_path / "kept"), loader_workers=processes, **SETTINGS)
    assert notes(tmp_path / "kept") == [*range(4), *range(11)]  # one batch is checked at the start
    monkeypatch.setattr(validation_cache, "_room", lambda: 200)
    assert_same_run(kept, fit(Counted(tmp_path / "anew"), **SETTINGS))
    assert notes(tmp_path / "anew").count(10) == 2 * (3 + 2)


def test_a_loss_may_change_its_batch_in_place(fit, tmp_path):
    class Tidy(Counted):
        def collate(self, examples):
            return [*super().collate(examples), np.ones(1), [1.0]]

        def loss(self, model, batch):
            return super().loss(model, (batch[0] * 2, batch[1])) * 3

    class Untidy(Tidy):
        def loss(self, model, batch):
            batch[2] *= 3
            scale = batch[3].pop() * batch[2].item()
            return Counted.loss(self, model, (batch[0].mul_(2), batch[1])) * scale

    assert_same_run(*(fit(task(tmp_path / "n"), **SETTINGS) for task in (Untidy, Tidy)))


@pytest.mark.parametrize(("through", "processes"), [("step", 0), ("step", 1), ("state", 0)])
def test_batches_that_follow_training_are_loaded_for_each_evaluation(
    fit, tmp_path, through, processes
):
    class Growing(Counted):
        def collate(self, examples):
            return [*super().collate(examples), self.step if through == "step" else self.done]

        def loss(self, model, batch):
            return {"loss": super().loss(model, batch), "seen": batch[2]}

    class Stateful(Growing):
        done = 0

        def after_step(self, model):
            self.done += 1

    task = (Growing if through == "step" else Stateful)(tmp_path / "n")
    assert values(fit(task, loader_workers=processes, **SETTINGS), "val/seen") == [2, 4]
    assert notes(tmp_path / "n").count(10) == 2
