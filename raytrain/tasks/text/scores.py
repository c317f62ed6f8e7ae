"""Figures over predictions and their labels, as fractions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

_PREFIXES = ("B-", "I-", "E-", "S-", "L-", "U-")


def accuracy(predictions: Sequence[Any], labels: Sequence[Any]) -> float:
    return sum(p == label for p, label in zip(predictions, labels, strict=True)) / len(labels)


def macro_f1(predictions: Sequence[Any], labels: Sequence[Any]) -> float:
    """The plain mean of F1 over the classes that occur on either side."""
    hits = Counter(p for p, label in zip(predictions, labels, strict=True) if p == label)
    occurrences = Counter(predictions) + Counter(labels)
    return sum(2 * hits[name] / count for name, count in occurrences.items()) / len(occurrences)


def marks_entities(names: Sequence[str]) -> bool:
    """Whether these are the tags of BIO, BIOES or BILOU."""
    return all(name == "O" or name.startswith(_PREFIXES) for name in names)


def entity_f1(predictions: Sequence[Sequence[str]], labels: Sequence[Sequence[str]]) -> float:
    """F1 over entities, each of which counts only if its kind and both of its ends are right."""
    predicted, true = (
        {(row, *entity) for row, tags in enumerate(side) for entity in _entities(tags)}
        for side in (predictions, labels)
    )
    return 2 * len(predicted & true) / max(1, len(predicted) + len(true))


def word_error_rate(predictions: Sequence[str], labels: Sequence[str]) -> float:
    """Words inserted, dropped or replaced, for each word of the labels."""
    pairs = [(p.split(), label.split()) for p, label in zip(predictions, labels, strict=True)]
    return sum(edit_distance(*pair) for pair in pairs) / max(1, sum(len(b) for _, b in pairs))


def edit_distance(first: Sequence[Any], second: Sequence[Any]) -> int:
    above = list(range(len(second) + 1))
    for i, a in enumerate(first, start=1):
        row = [i]
        for j, b in enumerate(second):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]


def _entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    start, before = 0, "O"
    for position, tag in enumerate([*tags, "O"]):
        goes_on = before[:2] in ("B-", "I-") and tag[:2] in ("I-", "E-", "L-")
        if not (goes_on and tag[2:] == before[2:]):
            if before != "O":
                yield before[2:], start, position
            start = position
        before = tag
