"""Sequence to sequence with a metric of one's own: from a word's letters to its phonemes.

raytrain fit examples/pronunciation.py task.data=data/pronunciation task.model=small
"""

from raytrain.tasks import text
from raytrain.tasks.text.scores import word_error_rate


class Pronunciation(text.Seq2Seq):
    def score(self, predictions, labels):
        errors = [word_error_rate([p], [t]) for p, t in zip(predictions, labels, strict=True)]
        mostly_right = sum(error <= 0.25 for error in errors) / len(errors)
        return {"mostly_right": mostly_right, **super().score(predictions, labels)}
