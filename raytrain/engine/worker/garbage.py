"""Collecting between trials, without the walk over all that is going to stay."""

import gc


class Garbage:
    """A whole collection takes longer than a short trial, so what stays is frozen out of it.

    Python can only thaw everything at once. A task is therefore frozen once it is used again,
    and not before: one that lasts a single trial is freed without a whole collection.
    """

    def __init__(self) -> None:
        self._frozen = self._with_task = False

    def before_set_up(self) -> None:
        if not self._frozen:
            gc.freeze()
            self._frozen = True

    def task_stays(self) -> None:
        if not self._with_task:
            gc.freeze()
            self._with_task = True

    def task_is_gone(self) -> None:
        if self._with_task:
            self._thaw()
        gc.collect()

    def close(self) -> None:
        """Leaves a frozen task to Python's own collections."""
        if self._frozen:
            gc.collect()
            self._thaw()

    def _thaw(self) -> None:
        gc.unfreeze()
        self._frozen = self._with_task = False
