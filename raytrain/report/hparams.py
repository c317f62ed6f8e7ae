"""A sweep in TensorBoard's HParams view.

Each trial gets one more event file beside its own, which makes that run a session. No experiment
is written: TensorBoard would apply the first that it finds to every sweep in its folder, and
without one it works out the columns itself.
"""

from collections.abc import Callable, Mapping
from typing import Any

from raytrain.credentials import public
from raytrain.output.events import FOLDER, PREFIX
from raytrain.report.markup import exact
from raytrain.report.scales import is_number
from raytrain.report.stored import for_each
from raytrain.results import Sweep
from raytrain.store.trials import CONCLUDED, Trial, trial_folder

_SUFFIX = ".hparams"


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


def _kind(values: list[Any]) -> Callable[[Any], dict[str, Any]]:
    """A column has one type, or TensorBoard's filters lose the rows of the other."""
    if all(map(is_number, values)):
        return lambda value: {"number_value": value}
    if all(isinstance(value, bool) for value in values):
        return lambda value: {"bool_value": value}
    return lambda value: {"string_value": public(exact(value)).encode(errors="backslashreplace")}


def _session(trial: Trial, values: Mapping[str, Any], score_name: str) -> bytes:
    from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

    from raytrain.output.tensorboard import FILE_VERSION, record

    def of_the_plugin(name: str, content: Any) -> bytes:
        data = HParamsPluginData(**{name: content}).SerializeToString()
        value = {
            "tag": f"_hparams_/{name}",
            "metadata": {"plugin_data": {"plugin_name": "hparams", "content": data}},
            "tensor": {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 0}]}},
        }
        return record(summary={"value": [value]})

    events = record(file_version=FILE_VERSION)
    events += of_the_plugin("session_start_info", {"hparams": values})
    if trial.score is not None:
        score = {"tag": score_name, "simple_value": trial.score}
        events += record(step=trial.steps, summary={"value": [score]})
    if trial.status in CONCLUDED:
        status = "STATUS_FAILURE" if trial.status in ("diverged", "failed") else "STATUS_SUCCESS"
        events += of_the_plugin("session_end_info", {"status": status})
    return events
