"""`sample`: what a stored run generates for a text."""

import os
import re
import secrets
import time
from typing import Annotated, Any

from pydantic import BaseModel, Field

from raytrain.config import Config, NonNegative, Positive, Whole, split_settings, validate
from raytrain.errors import InputError, did_you_mean
from raytrain.inference import RunLike, TaskLike, restore
from raytrain.recipe import lasting_place, stored_task
from raytrain.results import Run, best_run
from raytrain.store.folder import Folder

_PLACEMENT = ("gpus_per_worker",)
_MOST_LETTERS_IN_A_NAME = 40


class SampleConfig(BaseModel):
    model_config = Config.model_config

    out: Annotated[str, Field(min_length=1)] | None = Field(
        None, description="A new name for the files, or a folder. Unset: the run's samples/."
    )
    seconds: Positive | None = Field(None, description="The length. Unset: a typical one.")
    seed: Annotated[Whole, Field(lt=2**32)] = Field(0, description="Another gives another sample.")
    guidance: NonNegative | None = Field(
        None, description="How strongly to follow the text; 1 is no guidance. Unset: the task's."
    )


def sample(run: RunLike, text: str, task: TaskLike = None, **settings: Any) -> list[str]:
    """Generate for `text` with a run's best weights, and return the paths of the new files.

    The settings are `out`, `seconds`, `seed`, `guidance`, `gpus_per_worker` and `task.*`. `task`
    is needed only if the run's own cannot be found again.
    """
    own, of_task = split_settings(settings)
    placement = {name: own.pop(name) for name in _PLACEMENT if name in own}
    config = _checked(own)
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'Give the text to generate for, such as "a person jumps", not {text!r}.')
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text!r} is not valid Unicode. Give it in UTF-8.")
    found = best_run(run)
    sampler: Any = stored_task(found.task_identity, task, of_task)
    if not callable(getattr(sampler, "sample_files", None)):
        raise InputError(
            f"{found.path} trained {type(sampler).__name__}, which cannot sample. masked-motion, "
            "motion-diffusion and tasks with a sample_files() method can."
        )

    from raytrain.engine import seeds

    sampler, model = restore(found, sampler, **placement)
    with seeds.preserved(sampler.device):
        seeds.seed_all(config.seed, sampler.device)
        files = sampler.sample_files(model, text.strip(), config.seconds, config.guidance)
    folder, stem = _place(found, text, config.out, list(files))
    for suffix in files:
        if folder.exists(stem + suffix):
            raise InputError(
                f"{folder / (stem + suffix)} is there already. Delete it, or give another out."
            )
    for suffix, content in files.items():
        folder.write(stem + suffix, content)
    return [str(folder / (stem + suffix)) for suffix in files]


def _checked(settings: dict[str, Any]) -> SampleConfig:
    known = [*SampleConfig.model_fields, *_PLACEMENT]
    for name in settings.keys() - known:
        raise InputError(
            f"sample has no setting {name!r}.{did_you_mean(name, known)} "
            f"Give task.* or any of: {', '.join(known)}."
        )
    if isinstance(settings.get("out"), os.PathLike):
        settings = settings | {"out": os.fspath(settings["out"])}
    return validate(SampleConfig, settings)


def _place(run: Run, text: str, out: str | None, suffixes: list[str]) -> tuple[Folder, str]:
    """The files' folder, and their name without its suffix."""
    words = re.findall(r"[^\W_]+", text.lower()[:_MOST_LETTERS_IN_A_NAME])
    fresh = "-".join([*words, time.strftime("%Y%m%d-%H%M%S"), secrets.token_hex(2)])
    if out is None:
        return run.folder / "samples", fresh
    place = Folder(lasting_place(out))
    if out.partition("?")[0].endswith("/") or (place.is_local and os.path.isdir(place.path)):
        return place, fresh
    stem, suffix = os.path.splitext(place.name)
    if suffix.lower() in suffixes:
        return place.parent, stem
    if suffix[1:2].isalpha():
        raise InputError(f"out={place} must end in {' or '.join(suffixes)}, or have no suffix.")
    return place.parent, place.name
