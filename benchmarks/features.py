"""The comparisons of `compare.py` that are about neither a step nor a sweep."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import built_in
import models
import psutil
import torch
from timing import HERE, isolated, table
from torch.utils.data import DataLoader, TensorDataset

import raytrain
from raytrain.engine.data.transfer import to_device
from raytrain.engine.learning.losses import read_terms
from raytrain.task import defines

HERE_ALONE = {"workers": 0, "cpus_per_worker": 1}


def seconds(function, *arguments, **settings):
    def timed():
        began = time.perf_counter()
        function(*arguments, **settings)
        return time.perf_counter() - began

    return timed


def plain_scoring(run):
    """The task's own methods on the same batches, in a loop by hand."""
    task, model = raytrain.restore(run)
    loader = DataLoader(task.dataset("val"), built_in.BATCH_SIZE, collate_fn=task.collate)
    batches = [to_device(batch, task.device) for batch in loader]
    with torch.no_grad():
        sum(read_terms(task.loss(model, b), 1).means["loss"] for b in batches).item()
        if defines(task, "evaluate"):
            return task.evaluate(model, batches)
        predictions = []
        for output in (task.predict(model, batch) for batch in batches):
            if isinstance(output, dict):
                rows = zip(*output.values(), strict=True)
                output = [dict(zip(output, row, strict=True)) for row in rows]
            predictions += output
        return task.metrics(predictions)


def scoring():
    torch.set_num_threads(1)
    for name in built_in.WRITERS:
        with tempfile.TemporaryDirectory() as folder:
            built_in.write_data(name, folder)
            settings = {"steps": 1, "batch_size": built_in.BATCH_SIZE, "ema_decay": None}
            task = built_in.task_on(name, folder)
            run = raytrain.fit(task, storage=folder, **settings, **HERE_ALONE)
            sides = {
                "raytrain": seconds(raytrain.evaluate, run, split="val", **HERE_ALONE),
                "by hand": seconds(plain_scoring, run),
            }
            table(f"{name}: loading a run, its validation loss, generation and metrics", sides)


class Large(raytrain.Task):
    """With AdamW's two moments, a checkpoint of 1.08 GB."""

    def model(self):
        return torch.nn.Sequential(*(torch.nn.Linear(3000, 3000) for _ in range(10)))

    def dataset(self, split):
        return torch.randn(64, 3000) if split == "train" else None

    def loss(self, model, batch):
        return model(batch).square().mean()


def resume():
    with tempfile.TemporaryDirectory() as folder:
        settings = {"workers": 0, "steps": 2, "batch_size": 4, "storage": folder, "name": "run"}
        raytrain.fit(Large(), **settings)
        device = "cuda" if torch.cuda.is_available() else "cpu"

        def built():
            net = Large().model().to(device)
            return net, torch.optim.AdamW(net.parameters(), fused=True)

        def by_hand():
            (net, optimizer), saved = built(), torch.load(f"{folder}/state.pt")
            net.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])

        net, optimizer = built()
        net(torch.randn(4, 3000, device=device)).sum().backward()
        optimizer.step()
        torch.save([net.state_dict(), optimizer.state_dict()], f"{folder}/state.pt")
        sides = {"raytrain": seconds(raytrain.fit, Large(), **settings), "torch": seconds(by_hand)}
        table("Building a model and resuming it from 1 GB", sides)


def grown(storage, steps, examples, validation):
    class Sized(models.Supervised):
        def dataset(self, split):
            count = examples if split == "train" else validation
            return TensorDataset(torch.randn(count, 64), torch.randint(10, (count,)))

    began = time.perf_counter()
    task = Sized(models.mlp, None)
    run = raytrain.fit(task, steps=steps, ema_decay=0.99, storage=storage, **HERE_ALONE)
    taken = time.perf_counter() - began
    peaks = [r["value"] for r in run.history.to_pylist() if r["name"] == "perf/peak_memory_gib"]
    return taken, [round(1024 * peaks[len(peaks) * n // 4 - 1]) for n in (1, 2, 3, 4)]


def growth():
    print("\nThe MLP with ten evaluations: steps, examples, validation examples")
    usual = 2000, 100_000, 2000
    for larger in (None, 0, 1, 2):
        sizes = [size * 10 if index == larger else size for index, size in enumerate(usual)]
        taken, peak = isolated("features", "grown", *sizes)
        print(f"  {sizes!s:<28}{taken:7.2f} s  peak MiB by quarter: {peak}", flush=True)


def first_step(prefix, words, environment):
    """From the start of a command to the first step, which `sides.Announced` notes."""

    def timed():
        with tempfile.TemporaryDirectory() as storage:
            Path(storage, "ray_bootstrap_config.yaml").write_text("{}")
            command = [*prefix, *(word.format(storage=storage) for word in words)]
            began = time.time()
            options = {"env": environment or os.environ | {"HOME": storage}, "cwd": HERE}
            subprocess.run(command, capture_output=True, check=True, **options)
            return float(Path(storage, "first-step").read_text()) - began

    return timed


def start():
    def script(side):
        return [sys.executable, str(HERE / "timing.py"), "sides", side, "{storage}"]

    command = [sys.executable, "-m", "raytrain", "fit", f"{HERE}/sides.py:Announced", "steps=1"]
    command += ["workers=2", "task.folder={storage}", "storage={storage}"]
    words = {
        "raytrain, command": command,
        "raytrain, Python": script("start_raytrain"),
        "stock TorchTrainer": script("start_stock"),
    }
    sides = {label: first_step([], own, None) for label, own in words.items()}
    table("From the command to the first step on 2 workers, with no cluster", sides)

    sys.path.append(str(HERE.parent / "tests"))
    from nodes import Nodes

    with tempfile.TemporaryDirectory() as home, Nodes(home, dashboard=True) as nodes:
        nodes.resize(2)
        submit = ["ray", "job", "submit", f"--address={nodes.dashboard}", "--"]
        del words["raytrain, Python"]
        sides = {label: first_step(submit, own, nodes.environment) for label, own in words.items()}
        table("The same through `ray job submit`, on two nodes that are up", sides)


class Light(models.Supervised):
    """Its steps take 0.1 s and next to no CPU, as on a GPU."""

    def __init__(self, notes: str):
        self.notes = notes

    def model(self):
        return torch.nn.Linear(4, 2)

    def dataset(self, split):
        return TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))

    def loss(self, model, batch):
        if model.training:
            time.sleep(0.1)
            if not self.worker_rank:
                with open(self.notes, "a") as file:
                    print(os.getpid(), file=file)
        return super().loss(model, batch)


def cpu_seconds():
    """Of the driver and of Ray's processes, by role."""
    roles = {"TrainController": "controllers", "Tower": "tower", "Mailbox": "mailbox"}
    roles |= {"gcs_server": "GCS", "RaytrainTrial": "trial actors"}
    used = dict.fromkeys(roles.values(), 0.0) | {"driver": sum(psutil.Process().cpu_times()[:2])}
    for process in psutil.Process().children(recursive=True):
        try:
            title, own = " ".join(process.cmdline()[:1]), sum(process.cpu_times()[:2])
        except psutil.Error:
            continue
        for role in (role for sign, role in roles.items() if sign in title):
            used[role] += own
    return used


def loaded(storage, groups, workers):
    """Shares of a core over 10 s in which every group trains, and their steps a second."""
    notes, found = Path(storage, "notes"), {}

    def steps():
        return notes.read_text().split() if notes.exists() else []

    def measure():
        while len(set(steps())) < groups or len(steps()) < 10 * groups:
            time.sleep(0.5)
        before, done = cpu_seconds(), len(steps())
        time.sleep(10)
        found.update({role: (used - before[role]) / 10 for role, used in cpu_seconds().items()})
        found["steps a second"] = (len(steps()) - done) / 10 / groups
        os.kill(os.getpid(), 2)

    threading.Thread(target=measure, daemon=True).start()
    settings = {"workers": workers, "cpus_per_worker": 0.1, "storage": storage}
    try:
        if groups == 1:
            raytrain.fit(Light(str(notes)), steps=10**5, checkpoint_seconds=5, **settings)
        else:
            settings |= {"scheduler": "none", "concurrency": groups}
            settings["space"] = {"lr": {"grid": torch.logspace(-4, -2, 400).tolist()}}
            raytrain.tune(Light(str(notes)), steps=40, eval_every=40, **settings)
    except KeyboardInterrupt:
        return {role: round(share, 3) for role, share in found.items() if share}


def load():
    print("\nShares of one core while 0.1 s steps run: groups x workers")
    for groups, workers in itertools.chain(((1, n) for n in (2, 16)), ((n, 1) for n in (2, 16))):
        shares = isolated("features", "loaded", groups, workers)
        print(f"  {groups:>2} x {workers:<3}{json.dumps(shares)}", flush=True)


COMPARISONS = [scoring, resume, growth, start, load]
