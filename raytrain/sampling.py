"""`sample`: what a stored run generates for a text."""

import os
import re
from typing import Any

from raytrain.config import split_settings
from raytrain.errors import InputError
from raytrain.inference import RunLike, TaskLike, restore
from raytrain.options import Sampling, read_options
from raytrain.recipe.identity import stored_task
from raytrain.results import Run, best_run
from raytrain.store.destinations import destination, names_a_folder, refuse_if_there, stamped
from raytrain.store.folder import Folder

_MOST_LETTERS_IN_A_NAME = 40


def sample(run: RunLike, text: str, task: TaskLike = None, **settings: Any) -> list[str]:
    """Generate for `text` with a run's best weights, and return the paths of the new files.

    The settings are `out`, `seconds`, `seed`, `guidance`, `gpus_per_worker` and `task.*`. `task`
    is needed only if the run's own cannot be found again.
    """
    config, others = read_options(Sampling, settings)
    placement, of_task = split_settings(others)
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

    from raytrain import seeds

    sampler, model = restore(found, sampler, **placement)
    with seeds.preserved(sampler.device):
        seeds.seed_all(config.seed, sampler.device)
        files = sampler.sample_files(model, text.strip(), config.seconds, config.guidance)
    folder, stem = _place(found, text, config.out, list(files))
    for suffix in files:
        refuse_if_there(folder / (stem + suffix))
    for suffix, content in files.items():
        folder.write(stem + suffix, content)
    return [str(folder / (stem + suffix)) for suffix in files]


def _place(run: Run, text: str, out: str | None, suffixes: list[str]) -> tuple[Folder, str]:
    """The files' folder, and their name without its suffix."""
    words = re.findall(r"[^\W_]+", text.lower()[:_MOST_LETTERS_IN_A_NAME])
    if out is None:
        return run.folder / "samples", stamped(*words)
    place = destination(out)
    if names_a_folder(out):
        return place, stamped(*words)
    stem, suffix = os.path.splitext(place.name)
    if suffix.lower() in suffixes:
        return place.parent, stem
    if suffix[1:2].isalpha():
        raise InputError(f"out={place} must end in {' or '.join(suffixes)}, or have no suffix.")
    return place.parent, place.name
