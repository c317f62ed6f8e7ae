"""`export`: a run's weights, in files that other programs read."""

import math
import os
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, field_validator

from raytrain.config import Config, Decay, split_settings, validate
from raytrain.errors import InputError, did_you_mean
from raytrain.recipe import lasting_place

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


class Settings(BaseModel):
    model_config = Config.model_config

    format: Literal["safetensors", "adapters", "huggingface", "mardm"] = Field(
        "safetensors", description="What to write."
    )
    weights: Literal["best", "last", "average"] | Decay | None = Field(
        None, description="best, last, average, or the decay of one average, such as 0.99."
    )
    out: str | None = Field(None, min_length=1, description="A new file or folder, or a URI.")
    name: str = Field(
        "mardm", pattern=r"^\w+$", description="The model's key in the dict of format=mardm."
    )

    @field_validator("out", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("name")
    @classmethod
    def _free(cls, name: str) -> str:
        if name in ("scheduler", "ep", "total_it") or name.startswith(("ema_", "opt_")):
            raise ValueError("the dict uses such a key for something else")
        return name


def export(run: "RunLike", task: "TaskLike" = None, **settings: Any) -> str:
    """Write the weights of a run, or of a sweep's winner, for use elsewhere, and return where.

    format=safetensors  The whole model. Or adapters: only what was trained.
                        Or huggingface: a folder for from_pretrained.
                        Or mardm: a torch dict with an average and the optimizer.
    weights=best        Those that gave the score. Or last. Or average: the newest
                        of the average that scored best. Or a decay, such as 0.99.
                        For mardm they are ema_<name>, and average is the default.
    out=PATH            A new file or folder, or a URI. Unset: in the run's exports/.
    name=mardm          The model's key in the dict of format=mardm.
    task.KEY=VALUE      Other settings for the task.

    The task is needed only if the run's own cannot be found again, and never for safetensors.
    """
    own, of_task = split_settings(settings)
    asked = _checked(own, of_task)

    from raytrain.exporting import files
    from raytrain.results import best_run
    from raytrain.store.folder import Folder

    found = best_run(run)
    which, decay = _choice(found, asked)
    endings = _ENDINGS[asked.format]
    if asked.out:
        out = Folder(lasting_place(asked.out))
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
    out.parent.probe()
    files.refuse_if_there(out)

    from raytrain.exporting import formats
    from raytrain.inference import restore

    weights = found.weights(which, decay)
    if asked.format == "safetensors":
        files.write_file(out, formats.whole(weights))
        return str(out)
    of_task = {f"task.{key}": value for key, value in of_task.items()}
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


def _checked(own: dict[str, Any], of_task: dict[str, Any]) -> Settings:
    known = list(Settings.model_fields)
    for key in own.keys() - known:
        raise InputError(
            f"export has no setting {key!r}.{did_you_mean(key, known)} "
            f"Its settings: {', '.join(known)} and task.*."
        )
    asked: Settings = validate(Settings, own)
    if "name" in own and asked.format != "mardm":
        raise InputError("name is a key in the dict of format=mardm. To name the file, give out.")
    if of_task and asked.format == "safetensors":
        raise InputError(
            f"task.{next(iter(of_task))} has no use here: format=safetensors builds no model."
        )
    return asked


def _choice(run: "Run", asked: Settings) -> tuple[Literal["best", "last"], float | None]:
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
