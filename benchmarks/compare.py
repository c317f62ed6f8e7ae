"""Every comparison with raytrain's peers: `python benchmarks/compare.py [NAME...]`.

Every measurement here is a new process, and the sides of a comparison take turns.
"""

import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import features
from timing import HERE, isolated, main, table

TRIALS, STEPS = 32, 400
STOCK = "stock Tune + TorchTrainer"


def side(*arguments):
    return partial(isolated, "sides", *arguments)


def steps():
    subprocess.run([sys.executable, HERE / "steps.py"], check=True)


def ddp():
    for name, count in (("mlp", 1000), ("resnet", 16)):
        sides = {"raytrain": "ddp_raytrain", "a DDP loop by hand": "ddp_by_hand"}
        sides = {label: side(function, name, count) for label, function in sides.items()}
        table(f"{name}: a step on 2 workers", sides, unit="ms")


def sweep():
    sides = {
        "raytrain": side("sweep_raytrain", TRIALS, STEPS, 1),
        "plain Tune, reused actors": side("sweep_plain_tune", TRIALS, STEPS),
        STOCK: side("sweep_stock", TRIALS, STEPS, 1),
    }
    table(f"{TRIALS} one-worker trials of {STEPS} steps, whole process", sides, once=[STOCK])


def sweep_ddp():
    sides = {
        "raytrain": side("sweep_raytrain", TRIALS, STEPS, 2),
        STOCK: side("sweep_stock", TRIALS, STEPS, 2),
    }
    table(f"{TRIALS} two-worker trials of {STEPS} steps, whole process", sides, once=[STOCK])


def overhead():
    counts = TRIALS, TRIALS + 200
    sides = {f"raytrain, {n} trials": side("sweep_raytrain", n, 1, 1) for n in counts}
    few, many = table("Trials of one step, whole process", sides)
    each = (many - few) / 200
    print(f"  each further trial: {each:.3f} s, or {each * os.cpu_count():.3f} s of one worker")


def reports():
    sides = {
        "raytrain": side("reports_raytrain", 1000, 10),
        "stock TorchTrainer": side("reports_stock", 1000, 10),
    }
    table("1,000 steps on 2 workers with 10 reported checkpoints, first step to last", sides)


def memory():
    print("\nA worker's resident memory over 200 trials, MiB")
    for workers in (1, 2):
        sizes = isolated("sides", "memory_raytrain", 200, workers)
        shown = "  ".join(f"trial {n}: {sizes[n - 1]:.1f}" for n in (1, 10, 50, 100, 150, 200))
        print(f"  {workers} worker(s)  {shown}", flush=True)


def scale():
    print("\nDefault sweeps of 20-step trials")
    for trials in (100, 1000):
        began = time.perf_counter()
        peak = isolated("sides", "driver_memory_raytrain", trials)
        each = (time.perf_counter() - began) / trials
        print(f"  {trials} trials: {each:.3f} s a trial, driver's peak {peak:.0f} MiB", flush=True)


def command():
    print("\nThe command, median of 9")
    for words in (["--help"], ["fit", "--help"], ["fit", "digits", "lrr=0.1"]):
        times = []
        for _ in range(9):
            began = time.perf_counter()
            subprocess.run([Path(sys.executable).parent / "raytrain", *words], capture_output=True)
            times.append(time.perf_counter() - began)
        print(f"  raytrain {' '.join(words):<35}{statistics.median(times):8.3f} s", flush=True)


COMPARISONS = [command, steps, ddp, *features.COMPARISONS]
COMPARISONS += [reports, overhead, memory, scale, sweep, sweep_ddp]

if __name__ == "__main__":
    main(COMPARISONS)
