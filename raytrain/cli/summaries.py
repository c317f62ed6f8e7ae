"""What the command prints at the end."""

import shlex

from rich.console import Console

from raytrain.output.leaderboard import standings
from raytrain.output.log import brief
from raytrain.report.writing import REPORT
from raytrain.results import Run, Sweep
from raytrain.store.history import read_steps
from raytrain.store.trials import ranked

_MOST_FIGURES = 6


def describe_run(run: Run, whole: Sweep | None = None) -> str:
    if run.score is None:
        return f"{run.config.metric} had no finite value, so there are no best weights."
    weights = "the live weights" if run.ema_decay is None else f"ema_decay={run.ema_decay}"
    headline = f"Best {run.config.metric}: {run.score:.6g} at step {run.best_step}, with {weights}"
    if others := _beside_the_score(run):
        headline += f"\nWith it: {brief(others)}"
    if run.stop_reason:
        headline = f"Stopped early at step {run.step}: {run.stop_reason}.\n{headline}"
    file = f"Weights: {run.weights_path}"
    if not run.weights_are_one_file:
        file = f"Write the weights as one file: raytrain export {shlex.quote(run.path)}"
    return (
        f"{headline}\nReport: {(whole or run).folder / REPORT}\n"
        f"{file}\nLoad them: raytrain.load({run.path!r}).weights()"
    )


def _beside_the_score(run: Run) -> dict[str, float]:
    """The other validation figures of the best weights, without those of named sets."""
    start = "val/" if run.ema_decay is None else f"ema_{run.ema_decay}/val/"
    metrics = read_steps(run.folder, (run.best_step or 0) - 1).get(run.best_step or 0, {})
    own = {k.removeprefix(start): v for k, v in metrics.items() if k.startswith(start)}
    others = [name for name in own if "/" not in name and f"val/{name}" != run.config.metric]
    return {f"val/{name}": own[name] for name in others[:_MOST_FIGURES]}


def describe_sweep(sweep: Sweep) -> str:
    best = sweep.best
    assert best is not None
    console = Console(width=200, color_system=None)
    with console.capture() as table:
        console.print(standings(sweep.records, sweep.config.metric, sweep.config.sign, rows=5))
    searched = ranked(sweep.records, sweep.config.sign)[0].settings
    settings = {
        "warmup_steps" if name == "warmup_share" else name: value
        for name, value in searched.items()
    }
    if "warmup_steps" in settings:
        settings["warmup_steps"] = best.config.warmup_steps
    settings["ema_decay"] = best.ema_decay
    words = " ".join(f"{name}={'none' if v is None else v}" for name, v in settings.items())
    return (
        f"{table.get()}\nBest settings: {words}\n{describe_run(best, sweep)}\n"
        f"Train it again: {sweep.command}"
    )
