"""The one schema behind keyword arguments, TOML files and `key=value` overrides."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raytrain.errors import InputError, did_you_mean


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\+?\d+", value):
        return float(value)  # so that steps=1e4 is an integer
    return value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Whole = Annotated[int, BeforeValidator(_number), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_number), Field(ge=1)]
Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_number), Field(ge=0)]
Share = Annotated[NonNegative, Field(le=1)]
Decay = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[Whole, Field(lt=2**32)]
Place = Annotated[str, BeforeValidator(_path_as_text)]

DEFAULT_STEPS = 1000
DEFAULT_STORAGE = "~/ray_results"

# Settings that say the same thing in two ways. A later source displaces both with either.
ALTERNATIVES = (("steps", "epochs"), ("warmup_steps", "warmup_share"), ("minimize", "maximize"))

# Settings that say where and how fast a run goes. They may differ when it is continued.
OPERATIONAL = frozenset(
    {
        "micro_batch_size",
        "workers",
        "gpus_per_worker",
        "cpus_per_worker",
        "gpu_type",
        "loader_workers",
        "compile",
        "profile",
        "deterministic",
        "log_every",
        "eval_every",
        "metrics_every",
        "checkpoint_every",
        "checkpoint_seconds",
        "keep_checkpoints",
        "max_failures",
        "hang_seconds",
        "check_split",
        "progress",
        "trackers",
        "project",
        "name",
        "storage",
    }
)


def setting(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Config(BaseModel):
    """The settings of one run. None stands for a default that depends on other settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    steps: Count | None = setting(None, f"Length in optimizer steps. Unset: {DEFAULT_STEPS}.")
    epochs: Positive | None = setting(None, "Length in passes over the data, in place of steps.")
    batch_size: Count = setting(64, "Examples per optimizer step, over all workers together.")
    micro_batch_size: Count | None = setting(
        None, "Examples per forward pass. Unset: an even share. Halved if memory runs out."
    )
    lr: Positive = setting(1e-3, "Peak learning rate.")
    weight_decay: NonNegative = setting(0.01, "AdamW's decay, applied to matrices only.")
    clip_norm: Positive | None = setting(1.0, "Largest gradient norm; none turns clipping off.")
    warmup_steps: Whole | None = setting(None, "Steps of linear warm-up. Unset: 0.")
    warmup_share: Share | None = setting(None, "Warm-up as a share of the run, not in steps.")
    schedule: Literal["constant", "cosine", "linear", "wsd", "step"] = setting(
        "constant", "What follows warm-up: constant, cosine, linear, wsd or step."
    )
    lr_floor: Share = setting(0.0, "The share of lr that a schedule decays to.")
    decay_share: Annotated[Share, Field(gt=0)] = setting(
        0.2, "wsd: the last share of the run, over which the rate falls."
    )
    milestones: list[Count] | None = setting(
        None, "step: the steps at which the rate drops. Unset: 60% and 85% of the run."
    )
    milestone_factor: Share = setting(0.1, "step: what each milestone multiplies the rate by.")
    ema_decay: Decay | list[Decay] | Literal["auto"] | None = setting(
        None, "One decay, a list, or auto for several that suit the run's length."
    )
    workers: Whole | tuple[Count, Count] | None = setting(
        None,
        "A number, or min:max. 0 runs in this process without Ray. "
        "Unset: one per GPU (else 1) for fit, and 1 a trial for tune.",
    )
    gpus_per_worker: Share | None = setting(
        None, "0, 1, or a fraction for a run of one worker. Unset: 1 if the cluster has GPUs."
    )
    cpus_per_worker: Positive | None = setting(
        None, "CPUs that a worker reserves, and torch's threads. Unset: a share of the node."
    )
    gpu_type: str | None = setting(None, "A Ray accelerator type, such as A100.")
    loader_workers: Whole | None = setting(
        None, "Data-loading processes per worker. Unset: the spare CPUs on a GPU, else 0."
    )
    precision: Literal["auto", "fp32", "tf32", "bf16"] = setting(
        "auto", "auto (bf16 autocast where the GPU has it), fp32, tf32 or bf16."
    )
    compile: bool | Literal["graph", "both"] = setting(
        False, "true: torch.compile the loss. graph: replay the step as a CUDA graph. Or both."
    )
    profile: bool = setting(False, "Write a torch profiler trace of five steps.")
    deterministic: bool = setting(False, "Use deterministic kernels, for exact repeats on a GPU.")
    seed: Seed = setting(0, "Seeds the model, the order and noise.")
    log_every: Count | None = setting(None, "Steps between logs. Unset: 50, or eval_every if less.")
    eval_every: Count | None = setting(None, "Steps between evaluations. Unset: a tenth of a run.")
    metrics_every: Count | None = setting(
        None, "Steps between a task's own, costlier metrics. Unset: at each evaluation."
    )
    checkpoint_every: Count | None = setting(None, "Steps between checkpoints. Unset: by time.")
    checkpoint_seconds: Positive | None = setting(
        None, "Seconds between checkpoints. Unset: 30, or 100 times what the last one cost."
    )
    keep_checkpoints: Count | Literal["all"] = setting(
        2, "How many of the newest to keep, or all. The best weights are kept besides."
    )
    init_from: Place | None = setting(
        None, "A run, a sweep, or a safetensors or torch file whose weights a new run starts from."
    )
    minimize: str | None = setting(None, "The deciding metric. Unset: the task's, else val/loss.")
    maximize: str | None = setting(None, "The deciding metric, when higher is better.")
    patience: Count | None = setting(
        None, "Stop early after this many evaluations in a row that do not improve the score."
    )
    min_improvement: NonNegative = setting(0.0, "What a score must gain to count, for patience.")
    check_split: bool = setting(True, "Refuse a loss that depends on how its batch is split.")
    max_failures: Whole = setting(
        10, "How often lost workers are replaced, with no new checkpoint between, before giving up."
    )
    hang_seconds: Positive | None = setting(
        None, "When a step or an evaluation counts as hung. Unset: 300 and 1800, or more if slow."
    )
    progress: bool = setting(True, "A live display in a terminal or a notebook. false: lines.")
    trackers: list[Literal["mlflow", "wandb"]] | None = setting(
        None, "Where else the metrics go: mlflow, wandb, or both."
    )
    project: str | None = setting(
        None, "The MLflow experiment or W&B project. Unset: the environment's, else raytrain."
    )
    name: str | None = setting(None, "The folder in storage. A name used before continues.")
    storage: Place = setting(DEFAULT_STORAGE, "A folder or URI that every node can reach.")

    @field_validator("ema_decay", "milestones", "trackers", mode="before")
    @classmethod
    def _split_commas(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) and "," in value else value

    @field_validator("milestones", "trackers", mode="before")
    @classmethod
    def _list_of_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | str) and "," not in str(value) else value

    @field_validator("workers", mode="before")
    @classmethod
    def _split_range(cls, value: Any) -> Any:
        return value.split(":") if isinstance(value, str) and ":" in value else value

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        if name is not None and (not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name)):
            raise ValueError("it must be one folder's name; put the path in storage")
        return name

    @field_validator("minimize", "maximize")
    @classmethod
    def _full_metric_name(cls, metric: str | None) -> str | None:
        if metric is not None and not metric.startswith(("val/", "train/")):
            raise ValueError(
                f"a metric's name starts with val/ or train/, as in val/{metric.split('/')[-1]}"
            )
        return metric

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Self:
        for first, second in ALTERNATIVES:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"Set {first} or {second}, not both")
        if isinstance(self.workers, tuple) and self.workers[0] > self.workers[1]:
            low, high = self.workers
            raise ValueError(f"workers={low}:{high} is reversed; write {high}:{low}")
        if 0 < (self.gpus_per_worker or 0) < 1 and self.workers not in (None, 0, 1):
            raise ValueError(
                "Workers of one run cannot share a GPU: set workers=1, or gpus_per_worker=1"
            )
        if self.graphed and self.workers not in (None, 0, 1):
            raise ValueError(f"compile={self.compile} is for one worker: set compile=true")
        partial = info.context and info.context["partial"]
        if self.milestones is not None and self.schedule != "step" and not partial:
            raise ValueError("milestones has no effect without schedule=step")
        return self

    @property
    def decays(self) -> list[float]:
        """The decays of the averages, without repeats."""
        if isinstance(self.ema_decay, list):
            return list(dict.fromkeys(self.ema_decay))
        return [self.ema_decay] if isinstance(self.ema_decay, float) else []

    @property
    def graphed(self) -> bool:
        return self.compile in ("graph", "both")

    @property
    def metric(self) -> str:
        """The name of the deciding metric."""
        return self.maximize or self.minimize or "val/loss"

    @property
    def sign(self) -> int:
        """Turns the deciding metric into a cost, for which lower is better."""
        return -1 if self.maximize else 1

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed, unchecked."""
        return self.model_copy(update=changes)


class SweepConfig(BaseModel):
    """The settings that only `tune` has."""

    model_config = Config.model_config

    trials: Count | None = setting(None, "Settings to try. Unset: 16, or each point of a grid.")
    space: Any = setting("default", "A name in tune_spaces/, a TOML file, or a dict of domains.")
    scheduler: Any = setting("halving", "halving, pbt, none, or a Ray Tune scheduler.")
    searcher: Any = setting(None, "A Ray Tune searcher, in place of the default search.")
    search_seed: Whole | None = setting(None, "Seeds the choice of trials alone. Unset: seed.")
    tune_callbacks: list[Any] = setting([], "Ray Tune callbacks.")
    concurrency: Count | None = setting(None, "Most trials at once. Unset: what the cluster fits.")
    max_seconds: Positive | None = setting(None, "A limit on the sweep's wall time.")


def overlay(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge sources of settings, later ones winning."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            if any(layer.get(key) is not None for key in pair):
                merged = {key: value for key, value in merged.items() if key not in pair}
        if layer.get("schedule", "step") != "step":
            merged.pop("milestones", None)
        merged.update(layer)
    return merged


def with_settings(config: Config, settings: Mapping[str, Any]) -> tuple[Config, dict[str, Any]]:
    """`config` under a trial's settings, checked; and those of them that belong to the task."""
    of_run, of_task = split_settings(settings)
    return validate(Config, overlay(dict(config), of_run)), of_task


def split_settings(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of the run, and the task's constructor arguments."""
    of_task = {k.removeprefix("task."): v for k, v in settings.items() if k.startswith("task.")}
    return {k: v for k, v in settings.items() if not k.startswith("task.")}, of_task


def split_sweep(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that `fit` has too, and those of `tune` alone."""
    of_sweep = {k: v for k, v in settings.items() if k in SweepConfig.model_fields}
    return {k: v for k, v in settings.items() if k not in of_sweep}, of_sweep


def validate(schema: type[BaseModel], values: Mapping[str, Any], partial: bool = False) -> Any:
    """An instance of `schema`, or an `InputError` that names each bad setting.

    `partial` values are one source among several, so what they need may come from another.
    """
    known = [*Config.model_fields, *SweepConfig.model_fields]
    for key in values.keys() - schema.model_fields.keys():
        if key in SweepConfig.model_fields:
            raise InputError(f"{key!r} is a setting of tune, not of a single run.")
        hint = did_you_mean(key, known)
        if key in _OTHER_NAMES:
            hint = f" Did you mean {_OTHER_NAMES[key]!r}?"
        raise InputError(f"Unknown setting {key!r}.{hint or ' `raytrain fit --help` lists them.'}")
    try:
        return schema.model_validate(dict(values), context={"partial": partial})
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = str(problem["loc"][0]) if problem["loc"] else ""
            reason = problem["msg"].removeprefix("Value error, ")
            if key:
                reason = f"Bad setting {key}={values[key]!r}: {reason[0].lower()}{reason[1:]}. "
                reason += f"({schema.model_fields[key].description})"
            # Of a union's alternatives, the one that got as far as a range says the most.
            if key not in problems or problem["type"].startswith(("greater", "less")):
                problems[key] = reason if key else f"{reason}."
        raise InputError("\n".join(problems.values())) from None


_OTHER_NAMES = {
    "learning_rate": "lr",
    "ema": "ema_decay",
    "max_steps": "steps",
    "early_stopping": "patience",
    "min_delta": "min_improvement",
    "report_to": "trackers",
    "num_train_epochs": "epochs",
    "max_epochs": "epochs",
    "eval_steps": "eval_every",
    "logging_steps": "log_every",
    "save_steps": "checkpoint_every",
    "warmup_ratio": "warmup_share",
    "lr_scheduler_type": "schedule",
    "max_grad_norm": "clip_norm",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch_size",
    "output_dir": "storage",
    "data": "task.data",
    "model": "task.model",
}
