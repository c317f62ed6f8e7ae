"""One label for each text, or for each pair of texts."""

from pathlib import Path
from typing import Any

import raytrain
from raytrain.tasks.records import Records, by_row
from raytrain.tasks.text.batches import Batch, Example, without_labels
from raytrain.tasks.text.classifier import Classifier, name_unless_ignored
from raytrain.tasks.text.scores import accuracy, macro_f1


class TextClassification(Classifier):
    auto_class = "AutoModelForSequenceClassification"
    stratified = True

    def __init__(self, data: str | Path, pair_column: str | None = None, **settings: Any) -> None:
        super().__init__(data, **settings)
        self.pair_column = pair_column

    def texts(self, records: Records) -> list[str]:
        return [text for column in self._columns(records).values() for text in column]

    def label_names(self, records: Records) -> list[str | None]:
        values = records.column(*self.answers)
        if blank := [
            i for i, value in enumerate(values) if value is None or not str(value).strip()
        ]:
            raise raytrain.InputError(
                f"{records.where(blank[0])}: the label has no value (such rows: {len(blank)} of "
                f"{len(values)}). Fill them in, delete them, or write -100 to leave them out."
            )
        return [name_unless_ignored(value, records.where(i)) for i, value in enumerate(values)]

    def examples(self, records: Records, labelled: bool) -> list[Example]:
        rows: dict[str, Any] = self._columns(records)
        inputs = dict(self.tokenize(records, self.text_column, **rows))
        if labelled:
            rows["label"] = names = self.label_names(records)
            inputs["labels"] = [self.label_number(n, records.where(i)) for i, n in enumerate(names)]
        return list(map(Example, by_row(inputs), by_row(rows)))

    def predict(self, model: Any, batch: Batch) -> dict[str, list[Any]]:
        confidence, numbers = model(**without_labels(batch)).logits.float().softmax(-1).max(-1)
        predictions = [self.decode(number) for number in numbers.tolist()]
        return self.columns(batch, prediction=predictions, confidence=confidence.tolist())

    def score(self, predictions: list[Any], labels: list[Any]) -> dict[str, float]:
        return {
            "accuracy": accuracy(predictions, labels),
            "macro_f1": macro_f1(predictions, labels),
        }

    def _columns(self, records: Records) -> dict[str, list[str]]:
        columns = {"text": records.texts(*self.questions)}
        if self.pair_column:
            columns["text_pair"] = records.texts(self.pair_column, "task.pair_column")
        return columns
