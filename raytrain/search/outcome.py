"""What a sweep leaves for its user: `best.toml`, and notes on the space."""

import os
from typing import Any

import tomli_w

from raytrain.config import ALTERNATIVES, Config
from raytrain.recipe import Recipe
from raytrain.results import Run
from raytrain.search.space import Space
from raytrain.store.record import stored
from raytrain.store.trials import Trial

BEST = "best.toml"


def best_toml(run: Run, trial: Trial, recipe: Recipe, task_settings: dict[str, Any]) -> str:
    """Every setting as the winner ran with it, so that no default can shift under it."""
    implied = {"name", *(key for pair in ALTERNATIVES for key in pair)}
    settings = {
        key: "none" if value is None else value
        for key, value in stored(run.config).items()
        if key != "name"
        and (
            value is not None
            or (key not in implied and (Config.model_fields[key].default or key in recipe.defaults))
        )
    }
    lines = [f"# Trial {trial.number}: {run.config.metric} = {run.score}"]
    if trial.schedule:
        lines.append("# Its settings changed on the way, so these last ones will not repeat it:")
        lines += [f"#   {stage!r}" for stage in trial.schedule]
    task = {"class": recipe.reference}
    for key, value in task_settings.items():
        try:
            value = "none" if value is None else value
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            tomli_w.dumps({key: value})
            task[key] = value
        except TypeError:
            lines.append(f"# task.{key} was a {type(value).__name__}, which TOML cannot hold.")
    return "\n".join(lines) + "\n" + tomli_w.dumps(settings | {"task": task})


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
