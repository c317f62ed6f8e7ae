"""raytrain beside its peers: `python benchmarks/compare.py [COMPARISON...]`.

Every measurement is a new process, and the sides of a comparison take turns.
"""

import ast
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
TRIALS, STEPS = 32, 400


def run(side, *arguments):
    """What the side returns, or else the wall time of its whole process."""
    with tempfile.TemporaryDirectory() as storage:
        # With this file in its home, a stock Ray head asks no cloud metadata address.
        Path(storage, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": storage, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [sys.executable, HERE / "sides.py", side, storage, *map(str, arguments)]
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{side} failed:\n{done.stderr[-4000:]}")
        return ast.literal_eval(Path(storage, "result").read_text()) or seconds


def table(title, sides, rounds, unit="s", scale=1.0):
    """Prints and returns medians. A side is (label, arguments) and, if slow, its own rounds."""
    times = {side[0]: [] for side in sides}
    for turn in range(rounds):
        for label, arguments, *fewer in sides:
            if turn < (fewer[0] if fewer else rounds):
                times[label].append(run(*arguments) * scale)
    medians = {label: statistics.median(values) for label, values in times.items()}
    print(f"\n{title}")
    for label, values in times.items():
        ratio = medians[label] / medians[sides[0][0]]
        spread = f"{min(values):.3g} to {max(values):.3g}, n={len(values)}"
        print(f"  {label:<44}{medians[label]:8.3g} {unit}  ({spread})  {ratio:.2f}x", flush=True)
    return list(medians.values())


def sweep():
    table(
        f"{TRIALS} one-worker trials of {STEPS} steps, whole process",
        [
            ("raytrain", ("sweep_raytrain", TRIALS, STEPS, 1)),
            ("plain Tune, reused actors", ("sweep_plain_tune", TRIALS, STEPS)),
            ("stock Tune + TorchTrainer", ("sweep_stock", TRIALS, STEPS, 1), 1),
        ],
        rounds=3,
    )


def overhead():
    few, many = table(
        "Trials of one step, whole process",
        [(f"raytrain, {n} trials", ("sweep_raytrain", n, 1, 1)) for n in (TRIALS, TRIALS + 200)],
        rounds=3,
    )
    each = (many - few) / 200
    print(f"  each further trial: {each:.3f} s, or {each * os.cpu_count():.3f} s of one worker")


def sweep_ddp():
    table(
        f"{TRIALS} two-worker trials of {STEPS} steps, whole process",
        [
            ("raytrain", ("sweep_raytrain", TRIALS, STEPS, 2)),
            ("stock Tune + TorchTrainer", ("sweep_stock", TRIALS, STEPS, 2), 1),
        ],
        rounds=3,
    )


def steps():
    count = 3000
    peers = [
        (f"{name}{', whole-batch sampler' * whole}", (f"steps_{name.lower()}", count, whole))
        for whole in (0, 1)
        for name in ("Accelerate", "Lightning")
    ]
    floor = ("forward and backward alone", ("steps_floor", count))
    sides = [("raytrain", ("steps_raytrain", count)), *peers, floor]
    table("One step on one thread, data loading included", sides, 5, "ms", 1000 / count)


def reports():
    table(
        "1,000 steps on 2 workers with 10 reported checkpoints, first step to last",
        [
            ("raytrain", ("reports_raytrain", 1000, 10)),
            ("stock TorchTrainer", ("reports_stock", 1000, 10)),
        ],
        rounds=3,
    )


def memory():
    print("\nA worker's resident memory over 200 trials, MiB")
    for workers in (1, 2):
        sizes = run("memory_raytrain", 200, workers)
        shown = "  ".join(f"trial {n}: {sizes[n - 1]:.1f}" for n in (1, 10, 50, 100, 150, 200))
        print(f"  {workers} worker(s)  {shown}", flush=True)


def scale():
    print("\nDefault sweeps of 20-step trials")
    for trials in (100, 1000):
        began = time.perf_counter()
        peak = run("driver_memory_raytrain", trials)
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


COMPARISONS = [command, steps, reports, overhead, memory, scale, sweep, sweep_ddp]

if __name__ == "__main__":
    by_name = {comparison.__name__: comparison for comparison in COMPARISONS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
