"""Give an image, with or without a text, one of the labels that training saw."""

import contextlib
from collections import defaultdict
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import raytrain
from raytrain.tasks.images.base import SCORED, ImageTask
from raytrain.tasks.images.examples import Batch, Example
from raytrain.tasks.images.formats import Listing
from raytrain.tasks.images.models import EncoderClassifier, PrefixClassifier
from raytrain.tasks.labels import Labels, label_name
from raytrain.tasks.pretrained import SMALL


class ImageClassification(ImageTask):
    defaults: ClassVar = {**ImageTask.defaults, "maximize": "val/accuracy"}

    def __init__(self, data: str | Path, *, label_column: str = "label", **settings: Any) -> None:
        super().__init__(data, **settings)
        self.label_column = label_column
        self._names_language_model = settings.get("model") not in (None, SMALL)

    def model(self) -> nn.Module:
        if self.uses_text:
            return PrefixClassifier(self.backbone(), len(self.labels))
        return EncoderClassifier(self.trained_encoder(), len(self.labels))

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.learned["labels"])

    def examples(self, listing: Listing, split: str) -> list[Example]:
        texts, labels = self._texts(listing, split), self._labels(listing, split)
        rows = zip(listing.files, listing.places, texts, labels, strict=True)
        annotated = any(labels)
        examples = [Example(*row, annotated) for row in rows]
        if split == "val" and self.val_batches and listing.in_folders:
            turns: dict[Any, Any] = defaultdict(count)  # or the first batches would be one class
            examples.sort(key=lambda example: next(turns[example.label]))
        return examples

    def learn(self, examples: list[Example]) -> dict[str, Any]:
        labels = Labels.learn(_label(example) for example in examples)
        return {"labels": labels.names, **super().learn(examples)}

    def check_target(self, example: Example) -> None:
        self._class_of(example)

    def collate(self, examples: list[Any]) -> Batch:
        batch = super().collate(examples)
        with contextlib.suppress(raytrain.InputError):  # `loss` raises it; `predict` need not
            batch.classes = torch.tensor([self._class_of(example) for example in examples])
        return batch

    def loss(self, model: Any, batch: Batch) -> Tensor:
        for example in batch.examples:
            self.check_target(example)
        assert batch.classes is not None
        return nn.functional.cross_entropy(model(batch), batch.classes)

    def predict(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        probabilities, classes = model(batch).float().softmax(dim=1).max(dim=1)
        labels = {"label": [example.label for example in batch.examples]}
        return {
            "file": [str(example.file) for example in batch.examples],
            "prediction": [self.labels.names[number] for number in classes.tolist()],
            "probability": probabilities.tolist(),
            **(labels if batch.examples[0].annotated else {}),
        }

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        right = sum(row["prediction"] == row["label"] for row in predictions)
        return {"accuracy": right / len(predictions)}

    def describe(self, row: dict[str, Any]) -> str:
        return f"{row['prediction']} [{row['label']}]"

    def _class_of(self, example: Example) -> int:
        return self.labels.number(_label(example), example.place)

    def _labels(self, listing: Listing, split: str) -> list[str | None]:
        column = "label" if listing.in_folders else self.label_column
        if split in SCORED and not listing.in_folders:
            listing.column(column, "task.label_column")
        values = zip(listing.cells(column), listing.places, strict=True)
        return [
            None if value in (None, "") else label_name(value, place) for value, place in values
        ]

    def _texts(self, listing: Listing, split: str) -> list[list[str]]:
        column = self.text_column
        if split == "train" and not self._learned:
            used = column != "text" or listing.has_values(column)
        else:
            used = self.uses_text
            if used and (column is None or listing.in_folders):
                raise raytrain.InputError(
                    f"This run was trained on images with text, and {listing.path} gives none. "
                    "List the images in a table, and name its column with task.text_column."
                )
        if used and column is not None:
            return [[" ".join(texts)] for texts in listing.text_lists(column)]
        if self._names_language_model:
            raise raytrain.InputError(
                f"task.model={self.language_name} names a language model, but {listing.path} gives "
                "no text for it. Name an image encoder with task.encoder, or a column of text "
                "with task.text_column."
            )
        return [[] for _ in listing.rows]


def _label(example: Example) -> str:
    if example.label is None:
        raise raytrain.InputError(
            f"{example.place} has no label, so it has no loss. Put each image in a folder named "
            "for its class, or give its label in a table's task.label_column."
        )
    return example.label
