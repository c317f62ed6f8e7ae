"""`export`: a run's weights, in files that other programs read."""

import math
from typing import TYPE_CHECKING, Any, Literal

from raytrain.errors import InputError
from raytrain.options import Exporting, read_options

if TYPE_CHECKING:
    from raytrain.inference import RunLike, TaskLike
    from raytrain.results import Run

# The first is the default. A folder may have any name.
_ENDINGS = {
    "safetensors": (".safetensors",),
    "adapters": (".safetensors",),
    "huggingface": ("",),
    "mardm": (".tar", ".pt", ".pth"),
}


def export(run: "RunLike", task: "TaskLike" = None, **settings: Any) -> str:
    """Write the weights of a run, or of a sweep's winner, for use elsewhere, and return where.

    The settings are `format`, `weights`, `out`, `name` and `task.*`; see docs/export.md. The task
    is needed only if the run's own cannot be found again, and never for safetensors.
    """
    asked, of_task = read_options(Exporting, settings)
    if "name" in settings and asked.format != "mardm":
        raise InputError("name is a key in the dict of format=mardm. To name the file, give out.")
    if of_task and asked.format == "safetensors":
        raise InputError(
            f"{next(iter(of_task))} has no use here: format=safetensors builds no model."
        )

    from raytrain.exporting import files
    from raytrain.results import best_run
    from raytrain.store.destinations import destination, refuse_if_there

    found = best_run(run)
    which, decay = _choice(found, asked)
    endings = _ENDINGS[asked.format]
    if asked.out:
        out = destination(asked.out)
    else:
        step = found.best_step if which == "best" else found.step
        label = f"ema_{decay}" if decay else which
        kind = "model" if asked.format == "safetensors" else asked.format
        out = found.folder / f"exports/{kind}-{label}-{step}{endings[0]}"
    if not out.name.endswith(endings):
        raise InputError(
            f"For format={asked.format}, out={out} must end in {' or '.join(endings)}. "
            f"The formats: {', '.join(_ENDINGS)}."
        )
    refuse_if_there(out)

    from raytrain.exporting import formats
    from raytrain.inference import restore

    weights = found.weights(which, decay)
    if asked.format == "safetensors":
        files.write_file(out, formats.whole(weights))
        return str(out)
    restored, model = restore(found, task, gpus_per_worker=0, **of_task)
    if asked.format == "huggingface":
        with formats.pretrained_folder(restored, model, weights) as folder:
            files.write_folder(out, folder)
    elif asked.format == "adapters":
        del model  # a second one is about to be built
        files.write_file(out, formats.adapters(restored, weights))
    else:
        files.write_file(out, formats.mardm(restored, model, found, weights, asked.name))
    return str(out)


def _choice(run: "Run", asked: Exporting) -> tuple[Literal["best", "last"], float | None]:
    """The arguments of `run.weights`."""
    config, weights = run.config, asked.weights
    if weights is None and asked.format == "mardm":
        weights = "average" if config.decays else "last"
    if weights is None or weights == "best":
        return "best", None
    if weights == "last":
        return "last", None
    if weights != "average":
        return "last", weights
    if not config.decays:
        raise InputError(f"{run.path} has no average: it was trained without ema_decay.")

    def cost(decay: float) -> float:
        score = run.metrics.get(f"ema_{decay}/{config.metric}", math.nan)
        return config.sign * score if math.isfinite(score) else math.inf

    return "last", run.ema_decay or min(config.decays, key=cost)
