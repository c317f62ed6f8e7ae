"""A sweep in TensorBoard's HParams view.

Each trial gets one more event file beside its own, which makes that run a session. No experiment
is written: TensorBoard would apply the first that it finds to every sweep in its folder, and
without one it works out the columns itself.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raytrain.credentials import public
from raytrain.output.events import FILE_VERSION, FOLDER, PREFIX, field, framed
from raytrain.report.markup import exact
from raytrain.report.scales import is_number
from raytrain.report.stored import for_each
from raytrain.results import Sweep
from raytrain.store.trials import CONCLUDED, Trial, trial_folder

_SUFFIX = ".hparams"
_SUCCESS, _FAILURE = 1, 2


def write_hparams(sweep: Sweep) -> None:
    """Record each trial's settings, status and score. A later call replaces them."""
    folder, score_name = sweep.folder, f"best/{sweep.config.metric}"
    trials = [trial for trial in sweep.records if trial.steps or trial.status == "failed"]
    rows = {
        trial: trial.settings | {"best_ema_decay": trial.ema_decay or 0.0, "status": trial.status}
        for trial in trials
    }
    columns = {
        name: _kind([row.get(name) for row in rows.values()])
        for name in {name for row in rows.values() for name in row}
    }

    def write(trial: Trial) -> None:
        run = trial_folder(folder, trial.number) / FOLDER
        names = [name for name in run.names() if name.startswith(PREFIX)]
        # TensorBoard reads files in the order of their names, and may not go back to an earlier.
        name = max((n for n in names if not n.endswith(_SUFFIX)), default=f"{PREFIX}0") + _SUFFIX
        values = {key: columns[key](value) for key, value in rows[trial].items()}
        run.write(name, _session(trial, values, score_name))
        for stale in names:
            if stale.endswith(_SUFFIX) and stale != name:
                run.delete(stale)

    for_each(folder, write, trials)


def _kind(values: list[Any]) -> Callable[[Any], bytes]:
    """A column has one type, or TensorBoard's filters lose the rows of the other."""
    if all(map(is_number, values)):
        return lambda value: field(2, float(value))
    if all(isinstance(value, bool) for value in values):
        return lambda value: field(4, value)
    return lambda value: field(3, public(exact(value)))


def _session(trial: Trial, values: Mapping[str, bytes], score_name: str) -> bytes:
    """The numbers are those of TensorBoard's Event, Summary and HParamsPluginData."""
    start = b"".join(field(1, field(1, name) + field(2, value)) for name, value in values.items())
    events = [field(3, FILE_VERSION), _of_the_plugin("session_start_info", field(3, start))]
    if trial.score is not None:
        with np.errstate(over="ignore"):
            score = field(2, float(np.float32(trial.score)), single=True)
        events.append(field(2, trial.steps) + field(5, field(1, field(1, score_name) + score)))
    if trial.status in CONCLUDED:
        status = _FAILURE if trial.status in ("diverged", "failed") else _SUCCESS
        events.append(_of_the_plugin("session_end_info", field(4, field(1, status))))
    return b"".join(framed(field(1, time.time()) + event) for event in events)


def _of_the_plugin(name: str, content: bytes) -> bytes:
    metadata = field(1, field(1, "hparams") + field(2, content))
    empty_tensor = field(1, 1) + field(2, field(2, field(1, 0)))
    value = field(1, f"_hparams_/{name}") + field(9, metadata) + field(8, empty_tensor)
    return field(5, field(1, value))
