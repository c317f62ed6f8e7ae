"""The class that users subclass to describe what to train."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

from raytrain.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from pathlib import Path

    import numpy as np
    import torch
    from torch import nn

    from raytrain.config import Config
    from raytrain.engine.worker.group import Group


class Task:
    """A model, its data and its loss.

    Write `model`, `dataset` and `loss`; everything else is optional. Constructor arguments are the
    task's settings (`task.width=128`). Keep the constructor light, since the instance is sent to
    the workers, and do downloads and loading in `setup`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The task's usual settings and its deciding metric. Any other source overrides them."""

    constant_state: ClassVar[bool] = False
    """Says that training never changes `state_dict()`, as with label names.

    Loader processes can then be used, and a stored run is scored without its training data.
    """

    training_only: ClassVar[Sequence[str]] = ()
    """Constructor arguments, such as a limit on validation, that scoring a run leaves out."""

    step: int = 0
    """Optimizer steps done so far."""
    config: Config
    """The run's settings."""
    device: torch.device
    """Where the model and the batches are."""
    worker_rank: int = 0
    """This worker's number, from 0."""

    _group: Group
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        vars(task)["_arguments"] = (args, kwargs)
        return task

    def model(self) -> nn.Module:
        """Build the model. torch has just been seeded with the `seed` setting."""
        raise NotImplementedError

    def dataset(self, split: str) -> Any:
        """The examples of "train" or "val": anything with `__len__` and `__getitem__`.

        A torch `IterableDataset` or a Ray Data dataset works too, with fewer promises.
        For "val" it may also be a dict of named sets, or None.
        """
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """The mean loss over this batch, or a dict of means.

        In a dict, `loss` is the total if it is there; otherwise every key that contains "loss" is
        added up. Other keys are logged. `weight` is the number of things that the means were taken
        over, such as tokens, and defaults to the number of examples.
        """
        raise NotImplementedError

    def setup(self) -> None:
        """Load tokenizers, downloads and frozen helpers. One worker on each node goes first."""

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch from a list of examples."""
        from torch.utils.data import default_collate

        return default_collate(examples)

    def order(self, dataset: Any, epoch: int, rng: np.random.Generator) -> Any:
        """The indices of one epoch, in order. There may be any number of them, with repeats."""
        return rng.permutation(len(dataset))

    def lengths(self, dataset: Any) -> Sequence[int] | None:
        """Each training example's length, so that micro-batches hold examples of like length."""
        return None

    def optimizer(self, model: Any, config: Config) -> Any:
        """A torch optimizer, or parameters or parameter groups for the default AdamW."""
        return model.parameters()

    def after_step(self, model: Any) -> None:
        """Runs without gradients after each optimizer step, before the averages are updated."""

    def predict(self, model: Any, batch: Any) -> Any:
        """One output for each example: a tensor, a list, or a dict or tuple of those."""
        raise NotImplementedError

    def metrics(self, predictions: list[Any]) -> Mapping[str, float]:
        """Figures over all of one validation set's predictions, which are in the set's order."""
        raise NotImplementedError

    def evaluate(self, model: Any, batches: Iterable[Any]) -> Mapping[str, Any]:
        """Replaces `predict` and `metrics`. Runs on every worker with its share of the batches.

        A list or generator under "predictions" is what `raytrain predict` writes.
        """
        raise NotImplementedError

    def preview(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """Named strings and images ([H, W] or [C, H, W], from 0 to 1) for TensorBoard."""
        raise NotImplementedError

    def save_pretrained(self, model: Any, folder: Path) -> None:
        """For `export` with format=huggingface: write the model and its tokenizer in `folder`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What to keep with a checkpoint: tensors, arrays, numbers and strings, in containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def gather(self, items: Any) -> Any:
        """In `evaluate`: every worker's list or tensor, joined in the dataset's order.

        Tensors that differ along their later axes are padded with zeros.
        """
        return self._group.concatenate(items)


class ContrastiveTask(Task):
    """A task whose loss compares the examples of a batch with each other.

    Write `encode` and `contrast` in place of `loss`. The negatives are then the whole batch, at any
    number of workers and any micro-batch size.
    """

    def encode(self, model: Any, batch: Any) -> Mapping[str, torch.Tensor]:
        """Named tensors with a row for each example. It may run twice on one micro-batch."""
        raise NotImplementedError

    def contrast(
        self, model: Any, encoded: dict[str, torch.Tensor]
    ) -> torch.Tensor | Mapping[str, Any]:
        """The mean loss, as `Task.loss` gives it, from the encodings of the whole batch.

        Where their later axes differ between micro-batches, they are padded with zeros.
        """
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> torch.Tensor | Mapping[str, Any]:
        """Of a batch that is not split."""
        return self.contrast(model, dict(self.encode(model, batch)))


def check_methods(task: Task | type[Task]) -> None:
    """Refuse a task that lacks a method, or has one that would never be called."""
    cls = task if isinstance(task, type) else type(task)
    contrastive = issubclass(cls, ContrastiveTask)
    for method in ("model", "dataset", *(("encode", "contrast") if contrastive else ("loss",))):
        if not defines(task, method):
            article = "an" if method == "encode" else "a"
            raise InputError(f"{cls.__name__} needs {article} {method}() method.")
    if contrastive and defines(task, "loss"):
        raise InputError(
            f"{cls.__name__} is contrastive, so its loss() would not be used. Return per-example "
            "terms from encode(), and add them up in contrast()."
        )
    if defines(cls, "metrics") and not defines(task, "predict"):
        raise InputError(f"{cls.__name__} has metrics(), which needs predict() as well.")


def check_attributes(task: Task) -> None:
    """Refuse attributes of the user's that would hide a method, or be overwritten."""
    for name, value in vars(task).items():
        if name == "config":
            clashes = not type(value).__module__.startswith("raytrain.")
        elif name in ("step", "worker_rank"):
            clashes = value != 0 and "_group" not in vars(task)
        else:
            is_method = callable(vars(Task).get(name))
            clashes = is_method and (not callable(value) or hasattr(value, "state_dict"))
        if clashes:
            raise InputError(
                f"{type(task).__name__} sets self.{name}, a name that raytrain.Task already uses. "
                "Give the attribute another name."
            )


def defines(task: Task | type[Task], method: str) -> bool:
    """Whether the task has its own version of one of `Task`'s methods."""
    own = getattr(task, method)
    function = getattr(own, "__func__", own)
    return all(function is not vars(base).get(method) for base in (Task, ContrastiveTask))


def changes_in_training(task: Task) -> bool:
    """Whether a copy of the task, or of its data, might fall behind the original."""
    return defines(task, "after_step") or (defines(task, "state_dict") and not task.constant_state)
