"""Each side of each comparison. `python sides.py NAME STORAGE ARGUMENT...` runs one of them.

All sides clip, use fused AdamW and keep one average. A side that times itself prints the seconds.
"""

import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import workload
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import raytrain


class Mlp(raytrain.Task):
    def model(self):
        return workload.model()

    def dataset(self, split):
        return workload.dataset(split)

    def loss(self, model, batch):
        return workload.loss(model, batch)


def settings(storage, steps):
    """Like the hand-written loops: one average, and one evaluation at the end."""
    return {
        "storage": storage,
        "steps": steps,
        "eval_every": steps,
        "batch_size": workload.BATCH,
        "clip_norm": workload.CLIP,
        "ema_decay": workload.DECAY,
    }


def loader(batch_size=workload.BATCH, whole_batches=False):
    data = workload.dataset("train")
    if whole_batches:
        sampler = BatchSampler(RandomSampler(data), batch_size, drop_last=True)
        return DataLoader(data, sampler=sampler, batch_size=None)
    return DataLoader(data, batch_size, shuffle=True, drop_last=True)


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


class Average:
    def __init__(self, net):
        self.live = [p.detach() for p in net.parameters()]
        self.weights = [p.clone() for p in self.live]

    def update(self):
        torch._foreach_lerp_(self.weights, self.live, 1 - workload.DECAY)


def plain_loop(net, forward, batches, lr, steps, save, save_every):
    optimizer = torch.optim.AdamW(net.parameters(), lr, fused=True)
    average = Average(net)
    began = time.perf_counter()
    for step, batch in zip(range(1, steps + 1), endless(batches), strict=False):
        workload.loss(forward, batch).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), workload.CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
        seconds = time.perf_counter() - began
        if step % save_every == 0:
            metrics = {"seconds": seconds}
            if step == steps:
                with torch.no_grad():
                    metrics["loss"] = workload.loss(net, workload.dataset("val").tensors).item()
            with tempfile.TemporaryDirectory() as folder:
                state = [net.state_dict(), optimizer.state_dict(), average.weights]
                torch.save(state, Path(folder, "state.pt"))
                save(metrics, folder)


def stock_trainer(storage, name, workers, lr, steps, save_every, callbacks=()):
    import ray.train
    from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model

    def work():
        def save(metrics, folder):
            first = ray.train.get_context().get_world_rank() == 0
            ray.train.report(metrics, ray.train.Checkpoint(folder) if first else None)

        net = workload.model()
        batches = prepare_data_loader(loader(workload.BATCH // workers))
        plain_loop(net, prepare_model(net), batches, lr, steps, save, save_every)

    return TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(name, storage, callbacks=list(callbacks)),
    )


def start_ray():
    import ray

    ray.init(address="local", include_dashboard=False)


def stock_tuner(trainable, storage, trials, **options):
    from ray import tune

    start_ray()
    results = tune.Tuner(
        trainable,
        param_space={"lr": tune.grid_search(workload.rates(trials))},
        tune_config=tune.TuneConfig(metric="loss", mode="min", **options),
        run_config=tune.RunConfig(storage_path=storage, verbose=0),
    ).fit()
    assert sum("loss" in result.metrics for result in results) == trials


def sweep_stock(storage, trials, steps, workers):
    from ray import tune
    from ray.tune.integration.ray_train import TuneReportCallback

    def trial(config):
        name, callbacks = tune.get_context().get_trial_id(), [TuneReportCallback()]
        stock_trainer(storage, name, workers, config["lr"], steps, steps, callbacks).fit()

    # The trial itself reserves no CPU, so that the workers get them all.
    trainable = tune.with_resources(trial, tune.PlacementGroupFactory([{"memory": 1024}]))
    stock_tuner(trainable, storage, trials, max_concurrent_trials=os.cpu_count() // workers)


def sweep_plain_tune(storage, trials, steps):
    from ray import tune

    def trial(config):
        def save(metrics, folder):
            tune.report(metrics, checkpoint=tune.Checkpoint(folder))

        net = workload.model()
        plain_loop(net, net, loader(), config["lr"], steps, save, steps)

    stock_tuner(trial, storage, trials, reuse_actors=True)


def sweep_raytrain(storage, trials, steps, workers):
    space = {"lr": {"grid": workload.rates(trials)}}
    options = settings(storage, steps) | {"workers": workers, "scheduler": "none"}
    sweep = raytrain.tune(Mlp(), space=space, **options)
    assert sweep.trials["status"].to_pylist() == ["finished"] * trials


class Stopwatch(Mlp):
    """Prints the time from the first step's start to the last one's."""

    def __init__(self, out: str):
        self.out = out

    def loss(self, model, batch):
        if model.training and self.worker_rank == 0:
            if self.step == 0:
                self.began = time.perf_counter()
            elif self.step == self.config.steps - 1:
                steps = self.config.steps
                seconds = (time.perf_counter() - self.began) * steps / (steps - 1)
                Path(self.out).write_text(str(seconds))
        return super().loss(model, batch)


def timed_fit(storage, steps, **options):
    out = Path(storage, "seconds")
    raytrain.fit(Stopwatch(str(out)), **settings(storage, steps), **options)
    return float(out.read_text())


def reports_raytrain(storage, steps, checkpoints):
    return timed_fit(storage, steps, workers=2, checkpoint_every=steps // checkpoints)


def reports_stock(storage, steps, checkpoints):
    start_ray()
    trainer = stock_trainer(storage, "run", 2, 1e-3, steps, steps // checkpoints)
    return trainer.fit().metrics["seconds"]


def steps_raytrain(storage, steps):
    return timed_fit(storage, steps, workers=0, cpus_per_worker=1)


def steps_floor(storage, steps):
    """Forward and backward alone, on one batch that is already there."""
    torch.set_num_threads(1)
    net, batch = workload.model(), next(iter(loader()))
    began = time.perf_counter()
    for _ in range(steps):
        workload.loss(net, batch).backward()
        net.zero_grad()
    return time.perf_counter() - began


def steps_accelerate(storage, steps, whole_batches):
    from accelerate import Accelerator

    torch.set_num_threads(1)
    accelerator, net = Accelerator(cpu=True), workload.model()
    optimizer, average = torch.optim.AdamW(net.parameters(), 1e-3, fused=True), Average(net)
    net, optimizer = accelerator.prepare(net, optimizer)
    # Accelerate cannot wrap a loader whose sampler gives whole batches.
    batches = loader(whole_batches=True) if whole_batches else accelerator.prepare(loader())
    began = time.perf_counter()
    for batch in itertools.islice(endless(batches), steps):
        accelerator.backward(workload.loss(net, batch))
        accelerator.clip_grad_norm_(net.parameters(), workload.CLIP)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
    return time.perf_counter() - began


def steps_lightning(storage, steps, whole_batches):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = workload.model()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)

        def on_train_start(self):
            self.average, self.began = Average(self.net), time.perf_counter()

        def training_step(self, batch):
            return workload.loss(self.net, batch)

        def on_train_batch_end(self, *_):
            self.average.update()

    torch.set_num_threads(1)
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, gradient_clip_val=workload.CLIP, barebones=True
    )
    trainer.fit(module, loader(whole_batches=whole_batches))
    return time.perf_counter() - module.began


class Weighed(Mlp):
    """Notes the worker's resident memory at the last step of each trial."""

    def __init__(self, out: str):
        self.out = out

    def loss(self, model, batch):
        if model.training and self.worker_rank == 0 and self.step == self.config.steps - 1:
            import psutil

            with open(self.out, "a") as file:
                print(psutil.Process().memory_info().rss / 2**20, file=file)
        return super().loss(model, batch)


def memory_raytrain(storage, trials, workers):
    out = Path(storage, "memory")
    options = settings(storage, 20) | {"workers": workers, "concurrency": 1}
    raytrain.tune(Weighed(str(out)), trials=trials, scheduler="none", **options)
    return [float(line) for line in out.read_text().split()]


def driver_memory_raytrain(storage, trials):
    import resource

    raytrain.tune(Mlp(), trials=trials, **settings(storage, 20))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


if __name__ == "__main__":
    side, storage, *arguments = sys.argv[1:]
    result = globals()[side](storage, *map(int, arguments))
    Path(storage, "result").write_text(repr(result))
