"""Captioning and classification of images."""

from raytrain.tasks.images.captioning import Captioning
from raytrain.tasks.images.classification import ImageClassification

__all__ = ["Captioning", "ImageClassification"]
