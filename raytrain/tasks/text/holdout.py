"""Training and validation rows from one file."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

import raytrain
from raytrain.tasks.records import Records


def part_of(
    records: Records, split: str, inputs: Sequence[Any], classes: Sequence[Any], share: float
) -> Records:
    """The rows of "train" or "val". Neither the seed nor the rows' order has a say.

    Rows with the same input stay together. Each class gives its `share`, but never all.
    """
    keys = [xxhash.xxh3_64_intdigest(ascii(one).encode()) for one in inputs]
    members: dict[str, set[int]] = defaultdict(set)
    for key, name in zip(keys, classes, strict=True):
        members[str(name)].add(key)
    needed = {min(of_class) for of_class in members.values()}
    in_turn = dict.fromkeys(key for name in sorted(members) for key in sorted(members[name]))
    due = (k for n, k in enumerate(in_turn) if math.floor((n + 1) * share) > math.floor(n * share))
    if not (held := set(due) - needed):
        raise raytrain.InputError(
            f"{records.path} has too few different rows to hold task.val_share={share:g} of them "
            "out. Raise that, or give a folder with a train and a val file."
        )
    chosen = [index for index, key in enumerate(keys) if (key in held) == (split == "val")]
    lines = [records.lines[index] if records.lines else index + 1 for index in chosen]
    return replace(records, rows=[records.rows[index] for index in chosen], lines=lines)


def marks_of(data: str | Path) -> list[str]:
    """By which a file that training has split is known again, though it is moved or edited."""
    file = Path(data).expanduser()
    if not file.is_file():
        return []
    return [str(file.resolve()), xxhash.xxh3_64_hexdigest(file.read_bytes())]
