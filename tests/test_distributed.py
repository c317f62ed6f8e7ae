"""What only shows with several workers."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset
from toys import (
    InOrder,
    Regression,
    assert_close,
    assert_same_run,
    note,
    notes,
    plain_torch,
    points,
    series,
    values,
)

import raytrain


class OneAndNine(raytrain.Task):
    """One token at loss w, and nine at loss 3w."""

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    def dataset(self, split):
        return torch.tensor([[1.0, 1.0], [9.0, 3.0]])

    def loss(self, model, batch):
        tokens, loss = batch.T
        mean = (tokens * loss).sum() / tokens.sum()
        return {"loss": mean * model.weight.sum(), "weight": tokens.sum()}

    def optimizer(self, model, config):
        return torch.optim.SGD(model.parameters(), config.lr)


@pytest.mark.parametrize("workers", [0, 2])
def test_parts_are_weighted_by_their_tokens(fit, workers):
    run = fit(
        OneAndNine(), workers, steps=1, batch_size=2, micro_batch_size=1, lr=0.1, clip_norm=None
    )
    assert run.metrics["train/loss"] == pytest.approx(2.8)
    assert run.metrics["train/grad_norm"] == pytest.approx(2.8)
    assert run.weights("last")["weight"].item() == pytest.approx(1 - 0.28)
    assert run.metrics["val/loss"] == pytest.approx(2.8 * 0.72)


class Siamese(InOrder):
    """BatchNorm, called twice a step, on halves of the batch that are distributed differently."""

    def model(self):
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def dataset(self, split):
        x, y = points(40, int(split == "val"))
        return TensorDataset(x + 5 * (torch.arange(40) % 8 >= 4)[:, None], y)

    def loss(self, model, batch):
        return (model(batch[0]) + model(2 * batch[0]) - batch[1]).square().mean()


def test_batch_norm_runs_twice_and_all_ranks_evaluate_with_the_saved_statistics(fit):
    task, settings = Siamese(), {"steps": 10, "batch_size": 8, "lr": 0.05}
    run = fit(task, 2, **settings)
    model = task.model().eval()
    model.load_state_dict(run.weights())
    assert task.loss(model, task.dataset("val").tensors).item() == pytest.approx(
        run.score, rel=1e-5
    )
    alone = fit(task, micro_batch_size=4, **settings)
    assert values(run, "train/loss") == pytest.approx(values(alone, "train/loss"), rel=1e-4)


class Heads(InOrder):
    """One head is never used. Another is used by example 7 alone, which rank 1 gets."""

    def model(self):
        return nn.ModuleDict({name: nn.Linear(4, 1) for name in ("main", "rare", "never")})

    def dataset(self, split):
        return TensorDataset(*points(24, 0), torch.arange(24))

    def loss(self, model, batch):
        x, y, ids = batch
        loss = (model["main"](x) - y).square().mean()
        if 7 not in ids:
            return {"loss": loss, "all": ids.float().mean()}
        loss = loss + model["rare"](x[ids == 7]).square().sum() / len(x)
        return {"rare": ids.float().mean(), "all": ids.float().mean(), "loss": loss}


@pytest.mark.parametrize("workers", [0, 2])
def test_unused_heads_and_keys_that_come_and_go(fit, workers):
    run = fit(Heads(), workers, steps=6, batch_size=8, micro_batch_size=4, lr=0.05, eval_every=3)
    assert_close(run.weights("last"), plain_torch(Heads(), 6, 8, 0.05)[0])
    torch.manual_seed(0)
    assert torch.equal(run.weights("last")["never.weight"], Heads().model()["never"].weight)
    # Only the micro-batch of examples 4 to 7 reports "rare".
    assert series(run, "train/rare") == [(3, 5.5), (6, 5.5)]
    assert series(run, "train/all") == [(3, 11.5), (6, 11.5)]
    assert run.metrics["val/rare"] == 5.5


@pytest.mark.parametrize(("workers", "micro"), [(0, None), (0, 2), (2, None), (2, 1)])
def test_warm_up_counts_optimizer_steps(fit, workers, micro):
    settings = {"steps": 13, "batch_size": 8, "lr": 0.11, "warmup_steps": 10, "log_every": 1}
    run = fit(Regression(), workers, micro_batch_size=micro, **settings)
    assert values(run, "train/lr") == pytest.approx([i / 100 for i in range(1, 11)] + [0.11] * 3)


class Poisoned(Siamese):
    def loss(self, model, batch):
        if model.training and self.step == 2 and self.worker_rank == 1:
            batch = [batch[0] * float("nan"), batch[1]]
        return super().loss(model, batch)


def test_a_nan_on_one_rank_is_skipped_by_all(fit):
    run = fit(Poisoned(), 2, steps=5, batch_size=8, ema_decay=0.9)
    assert run.metrics["train/skipped"] == 1
    assert run.weights("last")["0.num_batches_tracked"] == 8
    assert all(t.isfinite().all() for t in run.weights("last", ema=0.9).values())


class Recorded(Heads):
    """Everything that differs between ranks, with each rank's collectives written to a file."""

    def __init__(self, folder: str):
        super().__init__()
        self.folder = folder

    def model(self):
        return nn.ModuleDict({**super().model(), "norm": nn.BatchNorm1d(4)})

    def dataset(self, split):
        data = super().dataset(split)
        return data if split == "train" else {"one": TensorDataset(*data[:1]), "all": data}

    def loss(self, model, batch):
        terms = super().loss(model, [model["norm"](batch[0]), *batch[1:]])
        return terms | ({"weight": len(batch[0])} if self.worker_rank == 1 else {})

    def predict(self, model, batch):
        return batch[2]

    def metrics(self, predictions):
        return {"count": len(predictions)}

    def preview(self, model, batch):
        return {"text": "only rank 0 makes this"}

    def after_step(self, model):
        # torch's flight recorder sees DDP's own collectives too, which Python never does.
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
        calls = [
            [e["process_group"][0], e["profiling_name"], e["input_sizes"], e["input_dtypes"]]
            for e in entries
        ]
        Path(self.folder, f"rank{self.worker_rank}").write_text(json.dumps(calls))


def test_every_rank_makes_the_same_collectives(fit, tmp_path):
    settings = {"batch_size": 12, "micro_batch_size": 4, "ema_decay": 0.9, "checkpoint_every": 2}
    fit(Recorded(str(tmp_path)), 2, steps=7, eval_every=3, **settings)
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in (0, 1))
    assert first == second
    # On what would be NCCL: the gradients, DDP's list of used parameters, and the buffers.
    steps = [name.partition(":")[2] for group, name, *_ in first if group == "0"][-21:]
    assert steps == ["all_reduce", "all_reduce", "broadcast"] * 7
    assert any(group != "0" for group, *_ in first)


class Gathering(Regression):
    def evaluate(self, model, batches):
        inputs = [batch[0] for batch in batches]
        rows = self.gather(torch.cat(inputs) if inputs else [])
        assert torch.equal(rows, points(11, 1)[0])
        return {"rows": len(rows), "ranks": sum(self.gather([self.worker_rank]))}


def test_evaluate_gathers_in_the_datasets_order_even_if_a_rank_has_nothing(fit):
    run = fit(Gathering(), 3, steps=1, batch_size=18)
    assert (run.metrics["val/rows"], run.metrics["val/ranks"]) == (11, 3)


class Downloading(Regression):
    def __init__(self, log: str):
        super().__init__()
        self.log = log

    def setup(self):
        import time

        note(self.log, ["began", self.worker_rank])
        time.sleep(0.3)
        note(self.log, ["ended", self.worker_rank])
        assert dist.get_rank() == self.worker_rank


def test_one_worker_on_a_node_sets_up_first(fit, tmp_path):
    fit(Downloading(str(tmp_path / "log")), 2, steps=1)
    assert notes(tmp_path / "log") == [["began", 0], ["ended", 0], ["began", 1], ["ended", 1]]


def test_rays_own_tools_see_the_metrics_and_checkpoints(fit):
    import ray.train

    run = fit(Regression(), 2, steps=50, checkpoint_every=10)
    result = ray.train.Result.from_path(run.path)
    assert result.metrics["val/loss"] == run.metrics["val/loss"]
    assert result.checkpoint.path == f"{run.path}/checkpoints/step-000000050"
    for checkpoint, metrics in result.best_checkpoints:
        step = int(checkpoint.path[-2:])
        assert step in (40, 50)
        assert (metrics["step"], metrics["val/loss"]) in series(run, "val/loss")
        assert metrics["step"] == step


def test_a_checkpoint_at_every_step_outruns_rays_polls(fit):
    import ray.train

    run = fit(Regression(), 2, steps=150, checkpoint_every=1)
    assert ray.train.Result.from_path(run.path).metrics["step"] == 150


def test_a_range_of_workers(fit):
    run = fit(InOrder(), (1, 2), steps=5, batch_size=8)
    assert_close(run.weights("last"), plain_torch(InOrder(), 5, 8, 1e-3)[0])


class Normalized(Regression):
    """Each rank divides its loss by a running mean of its own losses."""

    scale = torch.ones(())

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        self.scale = 0.5 * self.scale + 0.5 * loss.detach()
        return loss / self.scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def test_each_rank_gets_its_own_task_state_back(fit):
    settings = {"batch_size": 8, "eval_every": 5, "check_split": False}
    fit(Normalized(), 2, steps=5, name="run", **settings)
    run = fit(Normalized(), 2, steps=10, name="run", **settings)
    assert_same_run(run, fit(Normalized(), 2, steps=10, **settings))
