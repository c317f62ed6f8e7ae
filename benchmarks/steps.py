"""Steps on the CPU or one GPU, without Ray: `python benchmarks/steps.py [WORKLOAD|SIDE...]`.

Every side trains the same task's model on the same batches, with clipping, fused AdamW and one
average. On a CPU it has one thread. On a GPU it has bf16 autocast and cuDNN's autotuner. The peers
index tensors a batch at a time, on the device, unless their name ends in /loader. Each side has a
process of its own, and all of a workload's processes start and compile together. They then take
turns, one stretch of steps at a time, and a ratio is the median of those within each round.
"""

import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from functools import partial

import built_in
import models
import torch
from torch.utils.data import DataLoader, TensorDataset

import raytrain
from raytrain.engine.data.transfer import to_device
from raytrain.engine.learning.losses import read_terms
from raytrain.engine.learning.model import build_model
from raytrain.engine.workbench import Workbench
from raytrain.engine.worker.group import Group

GPU = torch.cuda.device_count() > 0
DEVICE = torch.device("cuda:0" if GPU else "cpu")
WORKLOADS = models.ON_GPU if GPU else models.ON_CPU
ROUNDS, STRETCH_SECONDS, WARM_STEPS = (5, 0.2, 20) if GPU else (7, 0.4, 2)
LR, DECAY = 1e-4, 0.99
CLOSE = ("resnet", "frozen", "retrieval")
SIX_DECAYS = [0.9, 0.97, 0.99, 0.997, 0.999, 0.9999]


class Finished(BaseException):
    pass


class Stopwatch:
    """A side calls it before each step. It holds the side still between its turns."""

    def __init__(self, pipe):
        self.pipe, self.steps, self.left, self.began = pipe, WARM_STEPS, WARM_STEPS, 0.0

    def __call__(self):
        if not self.left:
            if GPU:
                torch.cuda.synchronize()
            self.pipe.send((time.perf_counter() - self.began) / self.steps)
            self.steps = self.left = self.pipe.recv()
            if not self.steps:
                raise Finished
            self.began = time.perf_counter()
        self.left -= 1


class Parts:
    """What a peer takes from a task. raytrain sets it up, and then has no part in a step."""

    def __init__(self, task, batch_size, mode=None, loader=False):
        config = raytrain.Config(batch_size=batch_size, steps=10**7)
        bench = Workbench(task, {}, config, Group(DEVICE))
        self.net = build_model(task, config, DEVICE)[0]
        self.trainable = [p for p in self.net.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trainable, LR, fused=True)
        live = [p.detach() for p in self.trainable]
        self.average = partial(torch._foreach_lerp_, [p.clone() for p in live], live, 1 - DECAY)
        # With the loss, as raytrain does it, which is faster than compiling the model alone.
        self._loss = torch.compile(task.loss, mode=mode) if mode else task.loss
        self.batches = self._batches(bench, bench.sampler.batches(0, batch_size), loader)

    def loss(self, batch):
        output = self._loss(self.net, batch)
        if isinstance(output, Mapping):
            return output["loss"] if "loss" in output else read_terms(output, 1).means["loss"]
        return output

    def clip(self):
        torch.nn.utils.clip_grad_norm_(self.trainable, 1.0, foreach=True)

    def as_module(self, tick=lambda: None):
        class WithLoss(torch.nn.Module):
            def forward(_, batch):
                tick()
                return self.loss(batch)

        module = WithLoss()
        module.net = self.net
        return module

    def _batches(self, bench, indices, loader):
        data = bench.train.dataset
        if type(data) is TensorDataset and not loader:
            columns = [column.to(DEVICE) for column in data.tensors]
            while True:
                order = torch.randperm(len(data), device=DEVICE)
                for rows in order.split(len(next(indices)))[:-1]:
                    yield [column[rows] for column in columns]
        rows = (step.tolist() for step in indices)
        for batch in DataLoader(data, batch_sampler=rows, collate_fn=bench.task.collate):
            yield to_device(batch, DEVICE) if GPU else batch


def by_hand(task, batch_size, tick, update=True, **options):
    parts = Parts(task, batch_size, **options)
    for batch in parts.batches:
        tick()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            loss = parts.loss(batch)
        loss.backward()
        if update:
            parts.clip()
            parts.optimizer.step()
            parts.average()
        parts.optimizer.zero_grad()


def on_accelerate(task, batch_size, tick, **options):
    from accelerate import Accelerator

    parts = Parts(task, batch_size, **options)
    accelerator = Accelerator(mixed_precision="bf16" if GPU else "no")
    net, optimizer = accelerator.prepare(parts.as_module(), parts.optimizer)
    for batch in parts.batches:
        tick()
        accelerator.backward(net(batch))
        accelerator.clip_grad_norm_(parts.trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        parts.average()


def on_lightning(task, batch_size, tick, **options):
    import lightning

    parts = Parts(task, batch_size, **options)

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            return parts.optimizer

        def transfer_batch_to_device(self, batch, *_):
            return batch

        def training_step(self, batch):
            tick()
            return parts.loss(batch)

        def on_before_optimizer_step(self, optimizer):  # its own clipping refuses a fused one
            parts.clip()

        def on_train_batch_end(self, *_):
            parts.average()

    module = Module()
    module.net = parts.net
    precision = "bf16-mixed" if GPU else "32-true"
    trainer = lightning.Trainer(devices=1, precision=precision, max_epochs=1, barebones=True)
    trainer.fit(module, parts.batches)


def on_trainer(task, batch_size, tick):
    import transformers

    parts = Parts(task, batch_size)

    class Given(transformers.Trainer):
        def get_train_dataloader(self):
            return ({"batch": batch} for batch in parts.batches)

        def _prepare_inputs(self, inputs):
            return inputs

        def compute_loss(self, model, inputs, **_):
            return model(**inputs)

    class Averaging(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            parts.average()

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, max_steps=10**7, bf16=GPU, logging_nan_inf_filter=False, **quiet
        )
        options = {"optimizers": (parts.optimizer, None), "callbacks": [Averaging()]}
        Given(parts.as_module(tick), arguments, **options).train()


def on_raytrain(task, batch_size, tick, **settings):
    # A replayed step runs none of the task's code, so the stopwatch is put before its batch.
    def ticking(bench, config, start, stock=Workbench.training_batches):
        assert config.micro_batch_size is None, "memory ran out"
        step = None
        for piece, batch in stock(bench, config, start):
            if step != (step := piece.step):
                tick()
            yield piece, batch

    Workbench.training_batches = ticking
    usual = {"lr": LR, "ema_decay": DECAY, "batch_size": batch_size, "steps": 10**7}
    # Waiting for its turns would bring on checkpoints, and the peers take none.
    usual |= {"workers": 0, "cpus_per_worker": 1, "checkpoint_seconds": 1e6, "eval_every": 10**7}
    with tempfile.TemporaryDirectory() as storage:
        raytrain.fit(task, storage=storage, minimize="train/loss", **usual | settings)


PEERS = {"accelerate": on_accelerate, "lightning": on_lightning}
SIDES = {
    "raytrain": on_raytrain,
    "raytrain/six-averages": partial(on_raytrain, ema_decay=SIX_DECAYS),
    "forward-backward": partial(by_hand, update=False),
    "by-hand": by_hand,
    **PEERS,
    "trainer": on_trainer,
}
if GPU:
    SIDES |= {f"raytrain/{c}": partial(on_raytrain, compile=c) for c in ("graph", "both")}
    SIDES["raytrain/compile"] = partial(on_raytrain, compile=True)
    for name, peer in PEERS.items():
        SIDES[f"{name}/compile"] = partial(peer, mode="default")
        SIDES[f"{name}/graphs"] = partial(peer, mode="reduce-overhead")
else:
    SIDES |= {f"{name}/loader": partial(peer, loader=True) for name, peer in PEERS.items()}


def usual_sides(name):
    if name in built_in.WRITERS:
        return ["raytrain", "forward-backward", "accelerate", "lightning"]
    skipped = () if name in ("mlp", "convnet") else ("/loader",)
    skipped += ("/six-averages",) if "uneven" in name else ()
    return [side for side in SIDES if not side.endswith(skipped)]


def serve(side, name, folder, pipe):
    if GPU:
        torch.cuda.init()
        torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = open(f"{folder}/output", "a")  # noqa: SIM115
    try:
        workload = WORKLOADS.get(name) or (built_in.task_on(name, folder), built_in.BATCH_SIZE)
        SIDES[side](*workload, Stopwatch(pipe))
    except Finished:
        pass
    except Exception:
        pipe.send(traceback.format_exc())


def start(name, sides, folder):
    context, pipes = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["torch._dynamo", "lightning", "transformers.trainer"])
    for side in sides:
        pipes[side], theirs = context.Pipe()
        context.Process(target=serve, args=(side, name, folder, theirs)).start()
    for side in sides:
        if isinstance(failure := pipes[side].recv(), str):
            print(f"{name} {side} failed: {failure}", flush=True)
            del pipes[side]
    return pipes


def compare(name, pipes):
    def stretch(side, steps):
        pipes[side].send(steps)
        return pipes[side].recv()

    usual = statistics.median(stretch(side, 8 if GPU else 1) for side in pipes)
    steps = max(1, round(STRETCH_SECONDS / usual))
    # Telling sides within a few percent of each other apart takes more rounds on a busy host.
    rounds = ROUNDS * (3 if name in CLOSE and not GPU else 1)
    times = {side: [] for side in pipes}
    for _, side in itertools.product(range(rounds), pipes):
        times[side].append(1000 * stretch(side, steps))
    print(f"\n{name}: ms a step, median (range) of {rounds} rounds of {steps} steps")
    first = next(iter(times.values()))
    for side, values in times.items():
        spread = f"({min(values):.4g} to {max(values):.4g})"
        ratio = statistics.median(own / other for own, other in zip(values, first, strict=True))
        print(f"  {side:<24}{statistics.median(values):8.4g}  {spread:<20}{ratio:.2f}x", flush=True)
        pipes[side].send(0)
    for process in multiprocessing.active_children():
        process.join()


def main(words):
    names = [*WORKLOADS, *built_in.WRITERS]
    if unknown := set(words) - {*SIDES, *names}:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {[*names, *SIDES]}.")
    for name in [word for word in words if word in names] or names:
        sides = [word for word in words if word in SIDES] or usual_sides(name)
        # All sides of the largest would not fit in one GPU's memory together.
        together = 3 if name == "large" else len(sides)
        with tempfile.TemporaryDirectory() as folder:
            if name in built_in.WRITERS:
                built_in.write_data(name, folder)
            for first in range(0, len(sides), together):
                compare(name, start(name, sides[first : first + together], folder))


if __name__ == "__main__":
    main(sys.argv[1:])
