"""What a table's rows tell its owner, beyond what the model gets."""

from collections.abc import Collection, Iterator, Sequence

from raytrain.tasks.records import Records
from raytrain.tasks.text.batches import Example

_OF_A_PREDICTION = ("index", "set", "line", "label", "prediction", "confidence", "unfinished")


def carry_over(records: Records, examples: Sequence[Example], used: Collection[str]) -> None:
    """Give each prediction its line, and the columns that are not `used`, such as an id."""
    taken = {*_OF_A_PREDICTION, *examples[0].row, *map(records.heading, used)}
    others = [name for name in records.columns if name not in taken]
    for example, row in zip(examples, records.rows, strict=True):
        example.row.update({k: None if row.get(k) is None else str(row[k]) for k in others})
    for example, line in zip(examples, records.lines or (), strict=False):
        example.row["line"] = line


def notes_on_inputs(
    records: Records, column: str, inputs: Sequence[str], trained_on: Collection[str]
) -> Iterator[str]:
    problems = {
        "is blank": [i for i, text in enumerate(inputs) if not text],
        "is in the training split too": [
            i for i, text in enumerate(inputs) if text and text in trained_on
        ],
    }
    for problem, rows in problems.items():
        if rows:
            yield (
                f"Warning: {records.where(rows[0])}: column {column!r} {problem} "
                f"(such rows: {len(rows)} of {len(inputs)})."
            )
