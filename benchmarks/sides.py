"""Each side of each comparison. Each runs in a process of its own.

All sides clip, use fused AdamW and keep one average. A side that times itself returns the time.
"""

import itertools
import os
import tempfile
import time
from pathlib import Path

import models
import torch
import workload
from torch.utils.data import DataLoader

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


def loader(batch_size=workload.BATCH):
    return DataLoader(workload.dataset("train"), batch_size, shuffle=True, drop_last=True)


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


def stock_trainer(storage, name, workers, lr, steps, save_every, callbacks=(), ready=None):
    import ray.train
    from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model

    def work():
        def save(metrics, folder):
            first = ray.train.get_context().get_world_rank() == 0
            ray.train.report(metrics, ray.train.Checkpoint(folder) if first else None)

        net = workload.model()
        batches = prepare_data_loader(loader(workload.BATCH // workers))
        forward = prepare_model(net)
        if ready:
            ready()
        plain_loop(net, forward, batches, lr, steps, save, save_every)

    return TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(name, storage, callbacks=list(callbacks)),
    )


def start_ray():
    import ray

    ray.init(address=os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)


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


class Announced(Mlp):
    def __init__(self, folder: str):
        self.folder = folder

    def loss(self, model, batch):
        if model.training:
            announce(self.folder)
        return super().loss(model, batch)


def announce(folder):
    Path(folder, "first-step").write_text(str(time.time()))


def start_raytrain(storage):
    raytrain.fit(Announced(storage), steps=1, workers=2, storage=storage)


def start_stock(storage):
    start_ray()
    stock_trainer(storage, "run", 2, 1e-3, 1, 1, ready=lambda: announce(storage)).fit()


def ddp_raytrain(storage, name, steps):
    task, batch_size = models.ON_CPU[name]
    options = settings(storage, steps) | {"batch_size": 2 * batch_size, "log_every": steps // 2}
    return 1000 / raytrain.fit(task, workers=2, **options).metrics["perf/steps_per_second"]


def ddp_by_hand(storage, name, steps):
    """Milliseconds a step over the second half, in torch alone."""
    torch.multiprocessing.spawn(ddp_rank, (storage, name, steps), nprocs=2)
    return float(Path(storage, "ms").read_text())


def ddp_rank(rank, storage, name, steps):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{storage}/store", rank=rank, world_size=2)
    task, batch_size = models.ON_CPU[name]
    net, data = task.model(), task.dataset("train")
    forward = torch.nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer, average = torch.optim.AdamW(net.parameters(), fused=True), Average(net)
    for step in range(steps):
        if step == steps // 2:
            began = time.perf_counter()
        task.loss(forward, data[torch.randint(len(data), (batch_size,))]).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), workload.CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        average.update()
    if not rank:
        Path(storage, "ms").write_text(str(2000 * (time.perf_counter() - began) / steps))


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
