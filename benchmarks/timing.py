"""Sides that take turns. As a script, it is the new process of `isolated`."""

import ast
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def isolated(module, function, *arguments):
    """What `function(storage, *arguments)` returns in a new process, or else that one's time."""
    with tempfile.TemporaryDirectory() as storage:
        # With this file in its home, a stock Ray head asks no cloud metadata address.
        Path(storage, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {"HOME": storage, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [sys.executable, __file__, module, function, storage, *map(repr, arguments)]
        began = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{function} failed:\n{done.stderr[-4000:]}")
        return ast.literal_eval(Path(storage, "result").read_text()) or seconds


def table(title, sides, rounds=3, unit="s", once=()):
    """Prints and returns the medians of functions that time something. Slow ones run `once`."""
    times = {label: [] for label in sides}
    for turn in range(rounds):
        for label, measure in sides.items():
            if not (turn and label in once):
                times[label].append(measure())
    medians = [statistics.median(values) for values in times.values()]
    print(f"\n{title}")
    for (label, values), median in zip(times.items(), medians, strict=True):
        spread = f"{min(values):.3g} to {max(values):.3g}, n={len(values)}"
        ratio = median / medians[0]
        print(f"  {label:<44}{median:8.3g} {unit}  ({spread})  {ratio:.2f}x", flush=True)
    return medians


def main(comparisons):
    by_name = {comparison.__name__: comparison for comparison in comparisons}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()


if __name__ == "__main__":
    module, function, storage, *arguments = sys.argv[1:]
    side = getattr(importlib.import_module(module), function)
    Path(storage, "result").write_text(repr(side(storage, *map(ast.literal_eval, arguments))))
