"""The settings of the commands that are given a stored run."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, field_validator

from raytrain.config import Config, Decay, NonNegative, Place, Positive, Seed, setting, validate
from raytrain.errors import InputError, did_you_mean

PLACEMENT = ("workers", "gpus_per_worker", "cpus_per_worker", "gpu_type", "loader_workers")

Out = Annotated[Place, Field(min_length=1)] | None


class Options(BaseModel):
    model_config = Config.model_config

    shared: ClassVar[tuple[str, ...]] = ()
    """Settings of `fit` that it takes too."""
    builds_task: ClassVar[bool] = True


class Restoring(Options):
    shared = (*PLACEMENT, "micro_batch_size", "precision", "max_failures", "hang_seconds")


class Scoring(Restoring):
    split: str = setting("test", "The split to run over.")


class Predicting(Scoring):
    out: Out = setting(None, "A new .parquet, .jsonl or .csv file. Unset: in predictions/.")


class Reporting(Options):
    builds_task = False

    out: Out = setting(None, "A new .html file, or a folder. Unset: the run's report.html.")


class Sampling(Options):
    shared = ("gpus_per_worker",)

    out: Out = setting(None, "A new name for the files, or a folder. Unset: the run's samples/.")
    seconds: Positive | None = setting(None, "The length. Unset: a typical one.")
    seed: Seed = setting(0, "Another gives another sample.")
    guidance: NonNegative | None = setting(
        None, "How strongly to follow the text; 1 is no guidance. Unset: the task's."
    )


class Exporting(Options):
    format: Literal["safetensors", "adapters", "huggingface", "mardm"] = setting(
        "safetensors",
        "safetensors: the whole model. adapters: what was trained. huggingface: a folder for "
        "from_pretrained. mardm: a torch dict with an average and the optimizer.",
    )
    weights: Literal["best", "last", "average"] | Decay | None = setting(
        None,
        "best, last, average, or the decay of one average, such as 0.99. "
        "Unset: best, but average for mardm.",
    )
    out: Out = setting(None, "A new file or folder, or a URI. Unset: in the run's exports/.")
    name: Annotated[str, Field(pattern=r"^\w+$")] = setting(
        "mardm", "The model's key in the dict of format=mardm."
    )

    @field_validator("name")
    @classmethod
    def _free(cls, name: str) -> str:
        if name in ("scheduler", "ep", "total_it") or name.startswith(("ema_", "opt_")):
            raise ValueError("the dict uses such a key for something else")
        return name


T = TypeVar("T", bound=Options)


def read_options(schema: type[T], settings: Mapping[str, Any]) -> tuple[T, dict[str, Any]]:
    """The command's own settings, checked; and the others, which are `shared` or `task.*`."""
    own = {key: value for key, value in settings.items() if key in schema.model_fields}
    others = {key: value for key, value in settings.items() if key not in own}
    known = [*schema.model_fields, *schema.shared, *(["task.*"] if schema.builds_task else [])]
    for key in others:
        if ("task.*" if key.startswith("task.") else key) not in known:
            problem = f"Unknown setting {key!r}.{did_you_mean(key, known)}"
            if key in Config.model_fields:
                problem = f"{key} has no use here."
            raise InputError(f"{problem} This command takes: {', '.join(known)}.")
    return validate(schema, own), others
