"""Faults and checkpoints beside a stock `TorchTrainer`: `python benchmarks/recovery.py [NAME...]`.

Each side is a driver process. Its workers note the time of every step, and a figure is read from
those notes. The cluster is a stock Ray with several nodes on this machine, new for each side.
"""

import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from nodes import Nodes  # noqa: E402
from toys import notes, wait_for  # noqa: E402


@contextlib.contextmanager
def driver(side, mode, node_count):
    """Yields the nodes, and a function that gives the steps noted so far."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        nodes, environment = None, os.environ | {"HOME": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # no look-up of cloud metadata
        if node_count:
            nodes = stack.enter_context(Nodes(folder))
            nodes.resize(node_count)
            environment = nodes.for_drivers
        output = stack.enter_context(open(f"{folder}/output", "w"))
        command = [sys.executable, HERE / "recovery_sides.py", side, mode, folder]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

        def steps():
            assert process.poll() is None, Path(folder, "output").read_text()[-3000:]
            return notes(f"{folder}/notes")

        try:
            yield nodes, steps
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


def settled(steps, size):
    """The pids of a group of this size, once it has trained for a few seconds."""

    def steady():
        last = steps()[-60 * size :]
        pids = {note["rank"]: note["pid"] for note in last if note["size"] == size}
        return len(last) == 60 * size and {n["pid"] for n in last} == set(pids.values()) and pids

    return wait_for(steady)


def seconds_until(steps, size, old, began):
    def first():
        time.sleep(0.2)
        return next((n for n in steps() if n["size"] == size and n["pid"] not in old), None)

    return wait_for(first)["time"] - began


def killed_worker(side, node_count):
    with driver(side, "fixed", node_count) as (_, steps):
        for _ in range(3):
            pid, old = settled(steps, 2)[1], {note["pid"] for note in steps()}
            began = time.time()
            os.kill(pid, signal.SIGKILL)
            yield "From a killed worker to the next step", seconds_until(steps, 2, old, began)


def worker(side):
    return killed_worker(side, node_count=2)


def worker_alone(side):
    """With no cluster: each side starts its own Ray."""
    return killed_worker(side, node_count=0)


def resize(side):
    with driver(side, "elastic", 2) as (nodes, steps):
        for _ in range(2):
            node, old = nodes.node_of(settled(steps, 2)[1]), {note["pid"] for note in steps()}
            began = time.time()
            nodes.kill(node)
            yield "From a dead node to training on 1", seconds_until(steps, 1, old, began)
            settled(steps, 1)
            old = {note["pid"] for note in steps()}
            nodes.add()
            began = time.time()
            yield "From a new node to training on 2", seconds_until(steps, 2, old, began)


def checkpoint(side):
    with driver(side, "large", 0) as (_, steps):
        wait_for(lambda: time.sleep(1) or len(steps()) > 4 * 20)
        gaps = [b["time"] - a["time"] for a, b in itertools.pairwise(steps())]
    usual = statistics.median(gaps)
    yield "Pause for the first 1 GB checkpoint", gaps[19] - usual
    for index in range(39, 80, 20):
        yield "Pause for a later one", gaps[index] - usual
        yield (
            "All time lost to it, over the next 20 steps",
            sum(gaps[index - 20 : index]) - 20 * usual,
        )


COMPARISONS = {
    worker: ["raytrain", "stock", "tuned"],
    worker_alone: ["raytrain", "stock", "tuned"],
    resize: ["raytrain", "stock", "tuned"],
    checkpoint: ["raytrain", "stock", "tuned"],
}

if __name__ == "__main__":
    words = set(sys.argv[1:])
    chosen = [c for c in COMPARISONS if c.__name__ in words] or list(COMPARISONS)
    for comparison in chosen:
        print(f"\n{comparison.__name__}")
        for side in [s for s in COMPARISONS[comparison] if s in words] or COMPARISONS[comparison]:
            figures = {}
            for label, seconds in comparison(side):
                figures.setdefault(label, []).append(seconds)
            for label, times in figures.items():
                spread = f"{min(times):.3g} to {max(times):.3g}, n={len(times)}"
                print(
                    f"  {side:<9}{label:<46}{statistics.median(times):7.3g} s  ({spread})",
                    flush=True,
                )
