"""A torch profiler trace of a few steps."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from torch import profiler

from raytrain.store.folder import Folder

_STEPS = 5
_STEPS_BEFORE = 10  # the first ones compile and fill caches


def step_tracer(
    folder: Folder, rank: int, steps_left: int, log: Callable[[str], None]
) -> profiler.profile:
    """Enter it, and call its `step` after each step."""

    def write(trace: profiler.profile) -> None:
        name = f"profile/rank-{rank}.json.gz"
        with tempfile.TemporaryDirectory() as scratch:
            trace.export_chrome_trace(f"{scratch}/trace.json.gz")
            folder.write(name, Path(scratch, "trace.json.gz").read_bytes())
        log(f"Wrote {folder / name}, which Perfetto or chrome://tracing opens.")

    before = max(0, min(_STEPS_BEFORE, steps_left - _STEPS))
    warmup = min(1, before)
    schedule = profiler.schedule(wait=before - warmup, warmup=warmup, active=_STEPS, repeat=1)
    return profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
