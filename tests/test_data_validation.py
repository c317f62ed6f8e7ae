"""Validation data is decoded once."""

import numpy as np
import pytest
import torch
from toys import Regression, assert_same_run, note, notes, points, values

import raytrain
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
    at_the_start = [*range(8), *range(8), *range(4)]  # the sketch, and the check of the metric
    assert notes(tmp_path / "kept") == [*at_the_start, *range(11)]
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


SPLIT_ON_IMPORT = """
import numpy, toys, torch
ROWS = torch.from_numpy(numpy.random.permutation(51))

class Mine(toys.Regression):
    def dataset(self, split):
        rows = ROWS[:40] if split == "train" else ROWS[40:]
        return torch.utils.data.TensorDataset(*(column[rows] for column in toys.points(51, 0)))
"""


def test_a_split_that_the_tasks_module_makes_is_the_same_each_time(fit, tmp_path):
    (tmp_path / "mine.py").write_text(SPLIT_ON_IMPORT)
    fit(f"{tmp_path}/mine.py", steps=2, name="run")
    run = fit(f"{tmp_path}/mine.py", steps=4, name="run")
    assert raytrain.evaluate(run, split="val", workers=0)["val/loss"] == pytest.approx(run.score)


def test_a_split_that_the_program_makes_anew_is_noticed(fit, tune, capsys):
    class Resplit(Regression):
        def dataset(self, split):
            x, y = super().dataset(split).tensors
            return [{"x": x[i] * scale, "y": y[i], "file": f"{folder}/{i}"} for i in rows]

        def loss(self, model, batch):
            return super().loss(model, (batch["x"], batch["y"]))

    rows, scale, folder = range(8), 1, "/here"
    fit(Resplit(), steps=2, name="run"), tune(Resplit(), steps=2, trials=1, name="sweep")
    scale, folder = 1 + 1e-4, "/there"  # as on another machine
    run = fit(Resplit(), steps=3, name="run")
    raytrain.evaluate(run, Resplit, "val", workers=0)
    assert "are not those" not in capsys.readouterr().err
    rows = range(3, 11)
    with pytest.raises(raytrain.InputError, match="examples in val are others"):
        fit(Resplit(), steps=4, name="run")
    with pytest.raises(raytrain.InputError, match="examples in val are others"):
        tune(Resplit(), steps=2, trials=2, name="sweep")
    raytrain.evaluate(run, Resplit, "val", workers=0)
    assert "are not those" in capsys.readouterr().err


def test_a_validation_set_may_use_what_model_makes(fit):
    class Late(Regression):
        def model(self):
            self.scale = 2
            return super().model()

        def dataset(self, split):
            class Scaled(list):
                def __getitem__(_, index):
                    return [self.scale * column for column in super().__getitem__(index)]

            return Scaled(super().dataset(split))

    assert fit(Late(), steps=1).status == "finished"
