"""Label names, and the numbers that a model knows them by."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Self

import raytrain
from raytrain.tasks.records import as_text

_MOST_NAMES_SHOWN = 20
_MOST_NAMES_COMPARED = 200


class Labels:
    """`names` is what to save with a run: `Labels(names)` gives the same mapping again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._numbers = {name: number for number, name in enumerate(self.names)}

    @classmethod
    def learn(cls, names: Iterable[str]) -> Self:
        """The training split's labels, in an order that does not depend on that of its rows."""
        found = sorted(set(names), key=_natural)
        if len(found) < 2:
            raise raytrain.InputError(
                f"The training split needs at least two different labels, but has only {found}."
            )
        for name in found:
            if (whole := re.fullmatch(r"(-?[0-9]+)\.0+", name)) and whole[1] in found:
                raise raytrain.InputError(
                    f"The training split has both the labels {whole[1]!r} and {name!r}. "
                    "Write them alike, or rename one if they are two classes."
                )
        return cls(found)

    def __len__(self) -> int:
        return len(self.names)

    def number(self, name: str, where: str) -> int:
        """`where` names the file and line, for the error if training never saw this label."""
        if name not in self._numbers:
            shown = ", ".join(map(repr, self.names[:_MOST_NAMES_SHOWN]))
            raise raytrain.InputError(
                f"{where} has the label {name!r}, which the training split does not have. "
                f"Its labels: {shown}{', ...' if len(self) > _MOST_NAMES_SHOWN else '.'}"
            )
        return self._numbers[name]


def notes_on(counts: Counter[str]) -> Iterator[str]:
    """The classes' sizes, and those that look like slips."""
    sizes = ", ".join(f"{name!r} {count}" for name, count in counts.most_common(_MOST_NAMES_SHOWN))
    yield f"Labels in training: {sizes}{', ...' if len(counts) > _MOST_NAMES_SHOWN else '.'}"
    commonest: dict[str, str] = {}
    for name, count in counts.most_common(_MOST_NAMES_COMPARED):
        likeness = 0.85 if count == 1 else 1  # more than a single row must be the same but for case
        if twins := difflib.get_close_matches(name.casefold(), commonest, 1, likeness):
            twin = commonest[twins[0]]
            yield (
                f"Warning: the labels {name!r} ({count}) and {twin!r} ({counts[twin]}) are two "
                "classes. If one is meant, write them alike."
            )
        elif count > 1:
            commonest[name.casefold()] = name


def label_name(value: Any, where: str) -> str:
    """A label as a file holds it, as text without spaces around it. A blank one is an error."""
    if not (name := as_text(value, f"{where}: the label").strip()):
        raise raytrain.InputError(f"{where}: the label has no value.")
    return unicodedata.normalize("NFC", name)  # macOS takes accents apart in folders' names


def _natural(name: str) -> tuple[int, int, str]:
    """Whole numbers go by value, so that the labels 0 to 10 keep their own numbers."""
    return (0, int(name), name) if re.fullmatch(r"-?[0-9]+", name) else (1, 0, name)
