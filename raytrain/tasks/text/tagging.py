"""One label for each word. A word is read, and its loss taken, at its first token."""

import ast
import contextlib
import re
from typing import Any, ClassVar

import raytrain
from raytrain.tasks.records import Records, as_text, by_row
from raytrain.tasks.text.batches import IGNORED, Batch, Example, without_labels
from raytrain.tasks.text.classifier import Classifier, name_unless_ignored
from raytrain.tasks.text.scores import accuracy, entity_f1, macro_f1, marks_entities

_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*,?""")


class TokenClassification(Classifier):
    auto_class = "AutoModelForTokenClassification"
    tokenizer_options: ClassVar = {"add_prefix_space": True}
    advice_on_length = "Every word needs a prediction, so split them into several rows."

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        if self.truncate:
            raise raytrain.InputError(f"task.truncate would drop words. {self.advice_on_length}")

    def texts(self, records: Records) -> list[str]:
        return [" ".join(words) for words in self._words(records)]

    def label_names(self, records: Records) -> list[str | None]:
        return [name for tags in self._tags(records) for name in tags]

    def examples(self, records: Records, labelled: bool) -> list[Example]:
        rows: dict[str, Any] = {"words": (words := self._words(records))}
        encoded = self.tokenize(records, self.text_column, text=words, is_split_into_words=True)
        starts = [_starts(w, encoded.word_ids(i), records.where(i)) for i, w in enumerate(words)]
        inputs = dict(encoded)
        if labelled:
            rows["label"] = self._tags(records)
            inputs["labels"] = [
                self._aligned(tags, starts[i], len(inputs["input_ids"][i]), records.where(i))
                for i, tags in enumerate(rows["label"])
            ]
        return list(map(Example, by_row(inputs), by_row(rows), starts))

    def predict(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        numbers = model(**without_labels(batch)).logits.argmax(-1).cpu()
        predictions = [
            [self.decode(number) for number in row[marks].tolist()]
            for row, marks in zip(numbers, batch["marks"].cpu(), strict=True)
        ]
        return self.columns(batch, prediction=predictions)

    def metrics(self, predictions: list[Any]) -> dict[str, float]:
        rows = [_scored_words(row) for row in predictions if "label" in row]
        return super().metrics([row for row in rows if row["label"]])

    def score(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        predicted, true = ([tag for tags in side for tag in tags] for side in (predictions, labels))
        figures = {"accuracy": accuracy(predicted, true), "macro_f1": macro_f1(predicted, true)}
        if marks_entities(self.labels.names):
            return {"entity_f1": entity_f1(predictions, labels), **figures}
        return figures

    def _words(self, records: Records) -> list[list[str]]:
        return [
            [as_text(word, f"{where}: a word") for word in words]
            for where, words in _lists(records, *self.questions)
        ]

    def _tags(self, records: Records) -> list[list[str | None]]:
        return [
            [name_unless_ignored(tag, where) for tag in tags]
            for where, tags in _lists(records, *self.answers)
        ]

    def _aligned(
        self, tags: list[str | None], starts: list[int], tokens: int, where: str
    ) -> list[int]:
        if len(tags) != len(starts):
            raise raytrain.InputError(f"{where} has {len(starts)} words but {len(tags)} labels.")
        labels = [IGNORED] * tokens
        for start, tag in zip(starts, tags, strict=True):
            labels[start] = self.label_number(tag, where)
        return labels


def _lists(records: Records, column: str, setting: str) -> list[tuple[str, list[Any]]]:
    """Each row's place and its list, which a string gives with spaces or as pandas writes one."""
    found = []
    for i, value in enumerate(records.column(column, setting)):
        where = records.where(i)
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            # NumPy prints no commas, and strings side by side would be joined into one word.
            with contextlib.suppress(ValueError, SyntaxError):
                value = ast.literal_eval(_STRING.sub(r"\1,", value))
        if not isinstance(value, list):
            value = as_text(value, f"{where}: column {column!r}").split()
        found.append((where, value))
    return found


def _starts(words: list[str], word_ids: list[int | None], where: str) -> list[int]:
    first: dict[int | None, int] = {}
    for position, word in enumerate(word_ids):
        first.setdefault(word, position)
    if lost := [word for number, word in enumerate(words) if number not in first]:
        raise raytrain.InputError(f"{where}: the tokenizer makes no token of the word {lost[0]!r}.")
    return [first[number] for number in range(len(words))]


def _scored_words(row: dict[str, Any]) -> dict[str, list[Any]]:
    kept = [i for i, tag in enumerate(row["label"]) if tag is not None]
    return {name: [row[name][i] for i in kept] for name in ("prediction", "label")}
