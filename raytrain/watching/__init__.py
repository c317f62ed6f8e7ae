"""Following a run from outside: callbacks, and the trackers."""

from raytrain.watching.callback import Callback, Evaluation

__all__ = ["Callback", "Evaluation"]
