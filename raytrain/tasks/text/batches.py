"""Tokenized examples, and padding them into a batch."""

from typing import Any, NamedTuple

import numpy as np
import torch

IGNORED = -100  # the label that Hugging Face losses leave out

Batch = dict[str, Any]
"""`inputs` are the model's keyword arguments, and `weight` counts the labels that are scored.

`rows` and `unlabelled` are the examples' own, and `marks` is theirs as a padded mask.
"""


class Example(NamedTuple):
    inputs: dict[str, Any]
    """The model's arguments, each a number or one for every token."""
    row: dict[str, Any]
    """What `predict` shows beside the prediction: the text, and `label` if there is one."""
    marks: list[int] | None = None
    """The positions at which a prediction is read, if it is made token by token."""
    unlabelled: str | None = None
    """What to say if a loss is asked of an example that has no label."""


def pad(examples: list[Example], pad_token_id: int) -> Batch:
    """Pads on the right, so that a token's position does not depend on the rest of its batch."""
    fills = {"input_ids": pad_token_id, "labels": IGNORED}
    inputs = {
        name: _stack([example.inputs[name] for example in examples], fills.get(name, 0))
        for name in examples[0].inputs
    }
    batch: Batch = {"inputs": inputs, "rows": [example.row for example in examples]}
    if "labels" in inputs:
        # Counted here, since a number on the host spares every step a wait for the device.
        batch["weight"] = int((inputs["labels"] != IGNORED).sum())
    if "labels" not in inputs or examples[0].unlabelled:
        batch["unlabelled"] = examples[0].unlabelled
    if examples[0].marks is not None:
        marks = np.zeros(inputs["input_ids"].shape, bool)
        for mask, example in zip(marks, examples, strict=True):
            mask[example.marks] = True
        batch["marks"] = torch.from_numpy(marks)
    return batch


def without_labels(batch: Batch) -> dict[str, torch.Tensor]:
    return {name: value for name, value in batch["inputs"].items() if name != "labels"}


def _stack(values: list[Any], fill: int) -> torch.Tensor:
    if isinstance(values[0], int):
        return torch.tensor(values)
    padded = np.full((len(values), max(map(len, values))), fill, np.int64)
    for row, value in zip(padded, values, strict=True):
        row[: len(value)] = value
    return torch.from_numpy(padded)
