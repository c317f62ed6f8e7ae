"""Examples of either task, their dataset, and a batch of them."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from torch import Tensor

from raytrain.tasks.images.pixels import read_pixels


@dataclass(frozen=True, slots=True)
class Example:
    file: Path
    place: str
    """Where the data names the image, for messages."""
    texts: list[str] = field(default_factory=list)
    """The captions, or the one text that goes with an image to classify."""
    label: str | None = None
    annotated: bool = True
    """Whether any example of its set has a target, so that all batches give the same columns."""
    pixels: Tensor | None = None


@dataclass
class Images:
    """Decodes an example's image when it is asked for."""

    examples: list[Example]
    size: int

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        example = self.examples[index]
        return replace(example, pixels=read_pixels(example.file, self.size, example.place))


@dataclass
class Batch:
    pixels: Tensor
    """Bytes [B, 3, S, S], a quarter as much to keep and to send to a GPU as `images`."""
    examples: list[Example]
    tokens: Tensor
    """A row for each text."""
    owners: Tensor
    """The image that each row of `tokens` belongs to."""
    classes: Tensor | None = None
    """The labels' numbers, if training saw them all."""

    @property
    def images(self) -> Tensor:
        return self.pixels / 255

    def first(self, count: int) -> Self:
        kept = self.owners < count
        columns = ("pixels", "examples", "classes")
        cut = {n: column[:count] for n in columns if (column := getattr(self, n)) is not None}
        return replace(self, tokens=self.tokens[kept], owners=self.owners[kept], **cut)
