"""Text classification, tagging and sequence to sequence, on Hugging Face models."""

from raytrain.tasks.text.classification import TextClassification
from raytrain.tasks.text.seq2seq import Seq2Seq
from raytrain.tasks.text.tagging import TokenClassification

__all__ = ["Seq2Seq", "TextClassification", "TokenClassification"]
