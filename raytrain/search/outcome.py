"""What a sweep leaves for its user: `best.toml`, and notes on the space."""

import contextlib
import os
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from raytrain.config import ALTERNATIVES, Config
from raytrain.credentials import MASK, public, public_values, storable
from raytrain.recipe.arguments import UNSAVED, arguments_of, check_setting
from raytrain.recipe.finding import reference_to
from raytrain.results import Run
from raytrain.search.space import Space
from raytrain.settings_input import Word
from raytrain.store.record import stored
from raytrain.store.trials import Trial
from raytrain.task import Task


def best_toml(run: Run, trial: Trial, task: Task) -> str:
    """Every setting as the winner ran with it, so that no default can shift under it."""
    implied = {"name", *(key for pair in ALTERNATIVES for key in pair)}
    settings = {
        key: "none" if value is None else value
        for key, value in stored(run.config).items()
        if key != "name"
        and (
            value is not None
            or (key not in implied and (Config.model_fields[key].default or key in task.defaults))
        )
    }
    lines = [f"# Trial {trial.number}: {run.config.metric} = {run.score}"]
    if run.stop_reason:
        lines.append(f"# It stopped early, at step {run.step}: {run.stop_reason}.")
    if trial.schedule:
        lines.append("# Its settings changed on the way, so these last ones will not repeat it:")
        lines += [f"#   {stage!r}" for stage in trial.schedule]
    table = {name: _as_toml(type(task), name, value) for name, value in arguments_of(task).items()}
    if public_values(table) != table:
        lines.append("# The task's URIs are here without their credentials.")
    settings["task"] = {"class": reference_to(type(task))} | public_values(table)
    return "\n".join(lines) + "\n" + tomli_w.dumps(settings)


def _as_toml(cls: type[Task], name: str, value: Any) -> Any:
    """What reads back as `value`, or else a mark that makes `fit` ask for it."""
    with contextlib.suppress(TypeError, ValueError):
        written = "none" if value is None else to_jsonable_python(value)
        if value is not None and storable({name: written}) != {name: written}:
            return {UNSAVED: MASK}
        tomli_w.dumps({name: written})
        read = check_setting(cls, name, Word(written) if written == "none" else written)
        if read == value or (isinstance(value, tuple | os.PathLike) and read == written):
            return written
    return {UNSAVED: public(repr(value))[:200]}


def edge_notes(space: Space, winner: Trial, decays: list[float]) -> list[str]:
    notes = [
        f"The best {name}, {value:g}, lies at the {side} edge of its range. "
        "A wider range may do better."
        for name, value in winner.settings.items()
        if name in space.axes and (side := space.axes[name].edge(value))
    ]
    if len(decays) > 1 and winner.ema_decay == max(decays):
        notes.append(
            f"The best ema_decay, {winner.ema_decay}, lies at the upper edge of the candidates. "
            "A slower average may do better."
        )
    return notes
