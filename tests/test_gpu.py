"""What only a GPU can show. `pytest --all-on-gpu` runs the engine's other tests on one as well."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from toys import (
    InOrder,
    Regression,
    Tokens,
    assert_close,
    assert_same_run,
    plain_torch,
    points,
    values,
)

import raytrain
from raytrain.engine.data import transfer

pytestmark = pytest.mark.gpu
SETTINGS = {"steps": 15, "batch_size": 12, "lr": 0.02, "ema_decay": 0.9, "warmup_steps": 4}


def log_of(run):
    return Path(run.path, "log.txt").read_text()


@pytest.mark.parametrize("compile", [False, "graph", "both"])
@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_the_weights_are_those_of_plain_torch_on_the_cpu(fit, compile, micro_batch_size):
    run = fit(Tokens(), compile=compile, micro_batch_size=micro_batch_size, **SETTINGS)
    weights, average, losses = plain_torch(Tokens(), 15, 12, 0.02, warmup=4, decay=0.9)
    assert_close(run.weights("last"), weights)
    assert_close(run.weights("last", ema=0.9), average)
    assert values(run, "train/loss")[-1] == pytest.approx(losses[-1], rel=1e-4)
    assert ("CUDA graph" in log_of(run)) == bool(compile)


@pytest.mark.parametrize(
    ("precision", "least", "most"), [("fp32", 0, 1e-5), ("tf32", 1e-5, 1e-3), ("auto", 1e-3, 1e-2)]
)
def test_each_precision_rounds_as_it_says(fit, precision, least, most):
    class Product(Regression):
        def loss(self, model, batch):
            a, b = torch.randn(2, 256, 256, device=self.device)
            exact = a.double() @ b.double()
            return {"loss": super().loss(model, batch), "e": (a @ b - exact).norm() / exact.norm()}

    assert least < fit(Product(), steps=2, precision=precision).metrics["train/e"] < most
    assert not torch.backends.cuda.matmul.allow_tf32


class Convolutional(Regression):
    """BatchNorm, dropout, noise on the device, channels-last weights, and one NaN batch."""

    def model(self):
        layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(8, 1)).to(memory_format=torch.channels_last)

    def dataset(self, split):
        x, y = points(60, int(split == "val"))
        y[:1] += torch.nan if split == "train" else 0
        return TensorDataset(x[..., None, None] * torch.randn(60, 4, 3, 3), y)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0].add_(0.1 * torch.randn_like(batch[0]))), batch[1])


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_a_graph_draws_and_skips_as_eager_steps_do(fit, micro_batch_size):
    settings = SETTINGS | {"micro_batch_size": micro_batch_size, "schedule": "cosine"}
    eager, graphed = (fit(Convolutional(), compile=c, **settings) for c in (False, "graph"))
    assert graphed.metrics["train/skipped"] == eager.metrics["train/skipped"] == 3
    assert values(graphed, "train/loss") == pytest.approx(
        values(eager, "train/loss"), 1e-4, nan_ok=True
    )
    for ema in (None, 0.9):
        ours, theirs = (run.weights("last", ema=ema) for run in (graphed, eager))
        # Before BatchNorm, a bias has a gradient of pure rounding, which Adam magnifies.
        for weights, name in itertools.product((ours, theirs), ("0.bias", "1.running_mean")):
            del weights[name]
        assert_close(ours, theirs)


@pytest.mark.parametrize("compile", [False, "graph"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_continued_run_ends_bit_for_bit(fit, compile, precision):
    settings = SETTINGS | {"compile": compile, "precision": precision, "eval_every": 7}
    fit(Convolutional(), name="run", **settings | {"steps": 7})
    assert_same_run(fit(Convolutional(), name="run", **settings), fit(Convolutional(), **settings))


HIDDEN = itertools.count()


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda task, x: 1 + task.step, r"reads self\.step"),
        (lambda task, x: random.random(), "a generator on the host"),
        (lambda task, x: np.random.rand(), "a generator on the host"),
        (lambda task, x: torch.rand(()), "a generator on the host"),
        (lambda task, x: x.sum().item(), r"(?s)waits for the GPU.*x\.sum\(\)\.item\(\)"),
        (lambda task, x: x[x > 0].mean(), "waits for the GPU"),
        (lambda task, x: next(HIDDEN), "in the graph and"),
    ],
)
def test_a_step_that_a_graph_would_freeze_is_refused(fit, factor, message):
    class Frozen(Regression):
        def loss(self, model, batch):
            return super().loss(model, batch) * factor(self, batch[0])

    with pytest.raises(raytrain.InputError, match=message):
        fit(Frozen(), steps=5, compile="graph", check_split=False)
    assert fit(Regression(), steps=5, compile="graph").status == "finished"


def test_a_graph_needs_static_shapes(fit):
    class Growing(Regression):
        def collate(self, examples):
            return [*super().collate(examples), torch.zeros(1 + self.step // 3)]

    with pytest.raises(raytrain.InputError, match="that of step 3"):
        fit(Growing(), steps=5, compile="graph")


def test_a_graph_follows_what_changes_between_steps(fit):
    class Staged(InOrder):
        scale = 1.0

        def order(self, dataset, epoch, rng):
            if epoch:
                self.scale = 1.0 + epoch
            return super().order(dataset, epoch, rng)

        def optimizer(self, model, config):
            return [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]

        def loss(self, model, batch):
            return F.mse_loss(model(batch[0]), self.scale * batch[1])

    eager, graphed = (fit(Staged(), compile=c, **SETTINGS) for c in (False, "graph"))
    assert_close(graphed.weights("last"), eager.weights("last"))


@pytest.mark.parametrize("compile", [False, "graph"])
def test_running_out_of_real_memory_halves_the_micro_batches(fit, compile):
    class Hungry(InOrder):
        def loss(self, model, batch):
            each = torch.cuda.get_device_properties(self.device).total_memory // 200
            torch.empty(len(batch[0]) ** 3 * each // 256**2, dtype=torch.uint8, device="cuda")
            return super().loss(model, batch)

    run = fit(Hungry(), steps=4, batch_size=256, lr=0.02, compile=compile)
    assert run.config.micro_batch_size in (128, 64)
    assert_close(run.weights("last"), plain_torch(InOrder(), 4, 256, 0.02)[0])


@pytest.mark.parametrize("loader_workers", [0, 2])
def test_batches_that_are_copied_beside_the_work_arrive_whole(fit, loader_workers):
    class Numbered:
        def __len__(self):
            return 64

        def __getitem__(self, index):
            return torch.full((2**17,), float(index)), float(index)

    class Checked(Regression):
        def dataset(self, split):
            return Numbered()

        def loss(self, model, batch):
            wrong = (batch[0] != batch[1][:, None]).sum(1)
            busy = torch.ones(4096, 4096, device=self.device).matrix_power(3)[0, 0] * 0
            late = (batch[0] != batch[1][:, None]).sum(1)
            return {"loss": model(batch[0][:, :4]).mean(), "wrong": wrong + late + busy}

    run = fit(Checked(), steps=40, batch_size=8, eval_every=40, loader_workers=loader_workers)
    assert run.metrics["train/wrong"] == run.metrics["val/wrong"] == 0


def test_only_small_data_stays_on_the_gpu():
    device = torch.device("cuda", 0)
    assert transfer.resident([torch.zeros(9)], device)[0].is_cuda
    assert transfer.resident([torch.zeros(1).expand(2**40)], device)[0].is_cpu


def test_a_trace_shows_the_kernels(fit):
    import gzip

    run = fit(Regression(), steps=20, profile=True)
    assert b'"kernel"' in gzip.decompress(Path(run.path, "profile/rank-0.json.gz").read_bytes())


def test_compiled_trials_share_one_compilation(tune):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    sweep = tune(Regression(), steps=20, trials=4, compile=True, deterministic=False)
    assert sweep.best.step == 20
    assert counters["stats"]["unique_graphs"] == 1


def test_on_ray_the_worker_takes_the_gpu(command, fit):
    words = [f"{key}={value}" for key, value in SETTINGS.items()]
    done = command("fit", "toys:Tokens", *words, "precision=fp32", "name=run", "storage=.")
    assert done.returncode == 0, done.stderr
    assert " x cuda, fp32" in done.stderr
    weights = plain_torch(Tokens(), 15, 12, 0.02, warmup=4)[0]
    assert_close(raytrain.load(command.folder / "run").weights("last"), weights)


def test_trials_share_a_gpu_and_the_winner_is_reproduced(command):
    words = ["steps=200", "trials=6", "gpus_per_worker=0.5", "compile=graph", "deterministic=true"]
    done = command("tune", "digits", *words, "name=sweep", "storage=.")
    assert done.returncode == 0, done.stderr
    assert "1 at a time" not in done.stderr
    done = command("fit", "sweep/best.toml", "name=again", "storage=.")
    assert done.returncode == 0, done.stderr
    sweep, again = (raytrain.load(command.folder / name) for name in ("sweep", "again"))
    assert_same_run(again, sweep.best)
