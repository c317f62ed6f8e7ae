"""Training steps on one GPU, without Ray: `python benchmarks/gpu.py [WORKLOAD...] [SIDE...]`.

`python benchmarks/gpu.py checkpoint` times the pause for a checkpoint instead.

Every side uses bf16 autocast, clipping, fused AdamW, one average and cuDNN's autotuner, and its
data is on the GPU already. Each runs in a process of its own, and all of a workload's processes
start and compile together. They then take turns on the GPU, one stretch of steps at a time.
"""

import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from functools import partial

import models
import torch

ROUNDS, STRETCH_SECONDS, WARM_STEPS = 5, 0.25, 20
LR, DECAY = 1e-4, 0.99
SIX_DECAYS = [0.9, 0.97, 0.99, 0.997, 0.999, 0.9999]


class Finished(BaseException):
    pass


class Stopwatch:
    """A side calls it before each step. It holds the side still between its turns."""

    def __init__(self, pipe):
        self.pipe, self.steps, self.left, self.began = pipe, WARM_STEPS, WARM_STEPS, 0.0

    def __call__(self):
        if not self.left:
            torch.cuda.synchronize()
            self.pipe.send((time.perf_counter() - self.began) / self.steps)
            self.steps = self.left = self.pipe.recv()
            if not self.steps:
                raise Finished
            self.began = time.perf_counter()
        self.left -= 1


def batches(workload):
    columns = [column.cuda() for column in workload.data().tensors]
    while True:
        order = torch.randperm(len(columns[0]), device="cuda")
        for indices in order.split(workload.batch_size)[:-1]:
            yield [column[indices] for column in columns]


def averager(net):
    live = [p.detach() for p in net.parameters() if p.requires_grad]
    return partial(torch._foreach_lerp_, [p.clone() for p in live], live, 1 - DECAY)


def adamw(net):
    return torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], LR, fused=True)


def compiled(mode):
    """With the loss, as raytrain does it, which is faster than compiling the model alone."""
    return torch.compile(models.loss, mode=mode) if mode else models.loss


def by_hand(workload, tick, mode=None, update=True):
    net, loss_of = workload.model().cuda(), compiled(mode)
    optimizer, average = adamw(net), averager(net)
    for batch in batches(workload):
        tick()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(net, batch)
        loss.backward()
        if update:
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0, foreach=True)
            optimizer.step()
            average()
        optimizer.zero_grad()


def on_accelerate(workload, tick, mode=None):
    from accelerate import Accelerator

    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.loss_of = workload.model(), compiled(mode)

        def forward(self, batch):
            return self.loss_of(self.net, batch)

    accelerator, net = Accelerator(mixed_precision="bf16"), WithLoss().cuda()
    average = averager(net)
    net, optimizer = accelerator.prepare(net, adamw(net))
    for batch in batches(workload):
        tick()
        accelerator.backward(net(batch))
        accelerator.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average()


def on_lightning(workload, tick, mode=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss_of = workload.model(), compiled(mode)

        def configure_optimizers(self):
            return adamw(self.net)

        def on_train_start(self):
            self.average = averager(self.net)

        def training_step(self, batch):
            tick()
            return self.loss_of(self.net, batch)

        def on_before_optimizer_step(self, optimizer):  # its own clipping refuses a fused one
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)

        def on_train_batch_end(self, *_):
            self.average()

    trainer = lightning.Trainer(devices=1, precision="bf16-mixed", max_epochs=1, barebones=True)
    trainer.fit(Module(), batches(workload))


def on_raytrain(workload, tick, **settings):
    import raytrain
    from raytrain.engine.workbench import Workbench

    class Timed(raytrain.Task):
        def model(self):
            return workload.model()

        def dataset(self, split):
            return workload.data() if split == "train" else None

        def loss(self, model, batch):
            return models.loss(model, batch)

    # A replayed step runs none of the task's code, so the stopwatch is put before its batch.
    def ticking(*arguments, stock=Workbench.training_batches):
        for piece, batch in stock(*arguments):
            assert len(piece.indices) == workload.batch_size, "memory ran out"
            tick()
            yield piece, batch

    Workbench.training_batches = ticking
    usual = {"lr": LR, "ema_decay": DECAY, "batch_size": workload.batch_size, "steps": 10**7}
    with tempfile.TemporaryDirectory() as storage:
        # Waiting for its turns would bring on checkpoints, and the peers take none.
        raytrain.fit(
            Timed(), workers=0, storage=storage, checkpoint_seconds=1e6, **usual | settings
        )


SIDES = {
    "raytrain": on_raytrain,
    "raytrain/graph": partial(on_raytrain, compile="graph"),
    "raytrain/compile": partial(on_raytrain, compile=True),
    "raytrain/both": partial(on_raytrain, compile="both"),
    "raytrain/six-averages": partial(on_raytrain, ema_decay=SIX_DECAYS),
    "forward-backward": partial(by_hand, update=False),
    "by-hand": by_hand,
    "by-hand/compile": partial(by_hand, mode="default"),
    **{
        f"{name}{suffix}": partial(peer, mode=mode)
        for name, peer in (("accelerate", on_accelerate), ("lightning", on_lightning))
        for suffix, mode in (("", None), ("/compile", "default"), ("/graphs", "reduce-overhead"))
    },
}


def serve(side, name, pipe):
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(1)
    try:
        SIDES[side](models.WORKLOADS[name], Stopwatch(pipe))
    except Finished:
        pass
    except Exception:
        pipe.send(traceback.format_exc())


def start(name, sides):
    context, pipes = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["torch._dynamo", "accelerate", "lightning"])
    for side in sides:
        pipes[side], theirs = context.Pipe()
        context.Process(target=serve, args=(side, name, theirs)).start()
    return pipes


def compare(name, sides):
    pipes = start(name, sides)
    for side in sides:
        if isinstance(failure := pipes[side].recv(), str):
            print(f"{name} {side} failed: {failure}", flush=True)
            del pipes[side]

    def stretch(side, steps):
        pipes[side].send(steps)
        return pipes[side].recv()

    steps = {side: max(8, round(STRETCH_SECONDS / stretch(side, 8))) for side in pipes}
    times = {side: [] for side in pipes}
    for _, side in itertools.product(range(ROUNDS), pipes):
        times[side].append(1000 * stretch(side, steps[side]))
    print(f"\n{name}: ms a step, median (range) of {ROUNDS}")
    for side, values in times.items():
        spread = f"{min(values):.4g} to {max(values):.4g}"
        print(f"  {side:<24}{statistics.median(values):8.4g}  ({spread})", flush=True)
        pipes[side].send(0)
    for process in multiprocessing.active_children():
        process.join()


def checkpoint_pause():
    """Of 1 GB. A peer's pause is at least its `torch.save`."""
    import raytrain

    class Large(raytrain.Task):
        def model(self):
            return torch.nn.Sequential(*(torch.nn.Linear(3000, 3000) for _ in range(10)))

        def dataset(self, split):
            return torch.randn(1000, 3000) if split == "train" else None

        def loss(self, model, batch):
            return model(batch).square().mean()

    with tempfile.TemporaryDirectory() as storage:
        periods = {"steps": 5400, "checkpoint_every": 900, "log_every": 900, "eval_every": 5400}
        rows = raytrain.fit(Large(), workers=0, storage=storage, **periods).history.to_pylist()
        pauses = [row["value"] for row in rows if row["name"] == "perf/checkpoint_pause_seconds"]
        state, saves = [Large().model().cuda().state_dict() for _ in range(3)], []
        for _ in range(5):
            began = time.perf_counter()
            torch.save(state, f"{storage}/state.pt")
            saves.append(time.perf_counter() - began)
    for label, seconds in (("raytrain", pauses[1:]), ("torch.save", saves)):
        print(f"Pauses for a checkpoint, {label}: {' '.join(f'{s:.3f}' for s in seconds)} s")


if __name__ == "__main__":
    words = sys.argv[1:]
    if words == ["checkpoint"]:
        sys.exit(checkpoint_pause())
    if unknown := set(words) - SIDES.keys() - models.WORKLOADS.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {[*models.WORKLOADS, *SIDES]}.")
    sides = [word for word in words if word in SIDES] or list(SIDES)
    for name in [word for word in words if word in models.WORKLOADS] or models.WORKLOADS:
        # All sides of the largest would not fit in one GPU's memory together.
        together = 3 if name == "large" else len(sides)
        for first in range(0, len(sides), together):
            compare(name, sides[first : first + together])
