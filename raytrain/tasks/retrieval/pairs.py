"""A set of captioned images, whatever its files, and a batch of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor


class Regions(NamedTuple):
    features: Tensor
    """[R, D]."""
    boxes: Tensor | None
    """[R, 4]: left, top, right and bottom, from 0 to 1."""


class Pair(NamedTuple):
    text: str
    image: str
    """Its name, which no other image of the set has."""
    regions: Regions


@dataclass(repr=False)
class Pairs:
    """An example for each caption. An image is read when it is asked for."""

    path: Path
    texts: list[str]
    owners: list[int]
    """Each caption's image."""
    place: Callable[[int], str]
    """Where a caption stands, for messages."""
    names: Sequence[object]
    read: Callable[[int], Regions]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Pair:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Pair]:
        owners = [self.owners[index] for index in indices]
        regions = {owner: self.read(owner) for owner in dict.fromkeys(owners)}
        return [
            Pair(self.texts[index], str(self.names[owner]), regions[owner])
            for index, owner in zip(indices, owners, strict=True)
        ]


@dataclass
class Batch:
    """A row for each caption, but each image only once."""

    texts: list[str]
    tokens: Tensor
    mask: Tensor
    owners: Tensor
    """Each caption's row of `features`."""
    identities: Tensor
    """[B, 2]: hashes of each caption's wording and of its image's name."""
    images: list[str]
    """The name of each caption's image."""
    features: Tensor
    boxes: Tensor | None
