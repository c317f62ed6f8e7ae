"""Finding the image for a text, and the text for an image."""

from raytrain.tasks.retrieval.interaction import Interaction, WordToRegion
from raytrain.tasks.retrieval.task import Retrieval

__all__ = ["Interaction", "Retrieval", "WordToRegion"]
