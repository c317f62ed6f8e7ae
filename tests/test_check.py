"""`check` finds what is planted, and nothing in a sound task."""

import math
import re
import tempfile
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset
from toys import Fragile, Noisy, Regression, Tokens, points

import raytrain
from raytrain import cli


def check(task, **settings):
    return raytrain.check(task, **{"batch_size": 8, "gpus_per_worker": 0} | settings)


class Pairs(raytrain.ContrastiveTask):
    dataset = Regression.dataset
    examples = 40

    def model(self):
        return nn.ModuleDict({"x": nn.Linear(4, 3), "y": nn.Linear(1, 3)})

    def encode(self, model, batch):
        return {"x": model["x"](batch[0]), "y": model["y"](batch[1])}

    def contrast(self, model, encoded):
        return F.cross_entropy(encoded["x"] @ encoded["y"].T, torch.arange(len(encoded["x"])))


class Counting(Regression):
    """Its count matters only from step `late` on."""

    count, late = 0, 100

    def after_step(self, model):
        self.count += 1

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.count * (self.step >= self.late))


class CountingEarly(Counting):
    late = 0


class Forgetful(Counting):
    def state_dict(self):
        return {"count": self.count}


class Saving(Forgetful):
    late = 0

    def load_state_dict(self, state):
        self.count = state["count"]


class Caching(Regression):
    def loss(self, model, batch):
        if model.training:
            self.table = getattr(self, "table", torch.ones(1))
            self.last_batch = batch
        return super().loss(model, batch)


class Calibrating(Regression):
    def loss(self, model, batch):
        if self.step == 0:
            self.scale = 2
        return super().loss(model, batch) * self.scale


class OwnGenerator(Regression):
    def setup(self):
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, model, batch):
        return super().loss(model, [batch[0] + torch.randn(4, generator=self.generator), batch[1]])


class SpareHead(Regression):
    def model(self):
        model = super().model()
        model[0].spare = nn.Linear(2, 2)
        return model


class HalfOptimized(Regression):
    def optimizer(self, model, config):
        return model[0].parameters()


class OutsideTheModel(Regression):
    def setup(self):
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, model, batch):
        return super().loss(model, batch) * self.scale


class TokenMean(Tokens):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"]


class Detached(Regression):
    def loss(self, model, batch):
        return super().loss(model, batch).detach()


class NotFinite(Regression):
    def loss(self, model, batch):
        return super().loss(model, batch) * (math.nan if model.training else 1)


class Cramped(Regression):
    def loss(self, model, batch):
        if len(batch[0]) > 4:
            raise MemoryError
        return super().loss(model, batch)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(*points(10, 0), strict=True)


class Streaming(Regression):
    def dataset(self, split):
        return Endless()


class Huge(Regression):
    def dataset(self, split):
        return {"huge": range(10**6), "tiny": range(3)} if split == "val" else range(40)

    def collate(self, examples):
        return [column[torch.tensor(examples) % 40] for column in points(40, 0)]

    def predict(self, model, batch):
        return model(batch[0])

    def metrics(self, predictions):
        return {"count": len(predictions)}


class NeedsTheWholeSet(Huge):
    def metrics(self, predictions):
        assert len(predictions) in (3, 10**6)
        return {"count": len(predictions)}


def holding(value):
    task = Regression()
    task.held = value
    return task


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Noisy(), {"ema_decay": "auto", "steps": 1}),
        (Fragile(), {"epochs": 3, "schedule": "cosine", "warmup_steps": 5}),
        (Tokens(), {"workers": "2:8", "trials": 4}),
        (Pairs(), {"workers": 2}),
        (Saving(), {}),
        (Caching(), {}),
        (Streaming(), {}),
    ],
)
def test_no_false_alarm(task, settings):
    findings = check(task, **settings)
    assert (findings.warnings, findings.faults) == ([], [])
    assert "repeats step 3" in findings.facts["Checkpoint"]


@pytest.mark.parametrize(
    ("task", "kind", "message"),
    [
        (SpareHead(), "warnings", "no gradient to 0.spare.weight, 0.spare.bias in"),
        (HalfOptimized(), "warnings", "leaves out 2.bias, 2.weight,"),
        (OutsideTheModel(), "warnings", "Gradients reach self.scale,"),
        (TokenMean(), "warnings", "depends on how the batch is split"),
        (Counting(), "warnings", "changes self.count, which no checkpoint holds"),
        (Cramped(), "warnings", "micro_batch_size=4"),
        (CountingEarly(), "faults", "differs from an unbroken one.*changes self.count,"),
        (OwnGenerator(), "faults", "differs from an unbroken one.*changes self.generator,"),
        (Forgetful(), "faults", "does not restore count"),
        (Calibrating(), "faults", "(?s)Continuing from a checkpoint fails.*'scale'"),
        (Detached(), "faults", "reaches no parameter"),
        (NotFinite(), "faults", "3 of 3 steps were skipped"),
        (holding(threading.Lock()), "faults", "cannot be sent to workers"),
    ],
)
def test_a_planted_problem_is_the_only_finding(task, kind, message):
    findings = check(task)
    (found,) = findings.warnings + findings.faults
    assert getattr(findings, kind) == [found]
    assert re.search(message, found)


def test_a_task_that_is_large_to_send():
    (warning,) = check(holding(bytes(60 * 10**6))).warnings
    assert "60.0 MB to send" in warning


def test_a_split_that_fit_would_refuse_is_refused():
    with pytest.raises(raytrain.InputError, match="depends on how the batch is split"):
        check(TokenMean(), workers=2)


def test_only_the_head_of_a_validation_set_is_evaluated():
    findings = check(Huge(), maximize="val/huge/count")
    assert findings.facts["Evaluation"].endswith("val/huge/count=16 on 19 examples")
    findings = check(NeedsTheWholeSet(), maximize="val/huge/count")
    assert not findings.faults
    assert ["needs the whole set" in warning for warning in findings.warnings] == [True]


def test_it_reports_the_first_step_of_fit_and_leaves_no_trace(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    task, random_state = Counting(), torch.get_rng_state()
    before = dict(vars(task))
    findings = check(task, storage=tmp_path, name="run")
    assert not list(tmp_path.iterdir())
    assert vars(task) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert findings.facts["Parameters"] == f"{4 * 8 + 8 + 8 + 1}, all trainable"
    loss = fit(Counting(), steps=1, batch_size=8).metrics["train/loss"]
    assert findings.facts["Loss"] == f"{loss:.4g} at the first step"


@pytest.mark.parametrize(("task", "status"), [("SpareHead", 0), ("CountingEarly", 1)])
def test_the_command_fails_on_a_fault_only(capsys, task, status):
    with pytest.raises(SystemExit) as ended:
        cli.main(["check", f"test_check:{task}", "gpus_per_worker=0"])
    assert ended.value.code == status
    assert capsys.readouterr().out.splitlines()[-1].startswith("Fault" if status else "Warning")


def test_a_model_that_outlives_the_task_is_pointed_out_and_left_as_it_was():
    class Global(Regression):
        net = Regression().model()

        def model(self):
            return self.net

    before = [p.clone() for p in Global.net.parameters()]
    (warning,) = raytrain.check(Global(), gpus_per_worker=0).warnings
    assert "the same parameters each time" in warning
    assert all(map(torch.equal, before, Global.net.parameters()))
