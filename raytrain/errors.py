"""The errors raytrain raises. Each message names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable

from raytrain.credentials import public_values


class RaytrainError(Exception):
    """Base class. The command line prints these without a traceback."""

    def __init__(self, *args: object) -> None:
        # Messages quote settings as they were given, and the tracebacks of tasks.
        super().__init__(*public_values(args))

    def _render_traceback_(self) -> list[str]:
        """A notebook, too, shows the message alone."""
        return f"{type(self).__name__}: {self}".splitlines()


class InputError(RaytrainError, ValueError):
    """A setting, a task or its data cannot be used as given."""


class ContinuationError(InputError):
    """A name that was used before cannot be continued with these settings or this data."""


class StorageError(RaytrainError, OSError):
    """A run's files cannot be read or written."""


class DamagedError(StorageError):
    """A file is missing, or is not what was written. Reading it again will not help."""


class WorkerError(RaytrainError, RuntimeError):
    """A worker raised an exception, or was lost more often than the run allows."""


class WorkersLost(WorkerError):
    """Workers died or could not reach each other. Another attempt may well succeed."""


class DivergedError(RaytrainError, RuntimeError):
    """Training stopped producing finite numbers."""


class Regroup(RaytrainError):
    """Not a failure: the workers ask to be started again, from the newest checkpoint."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run as Ctrl-C does."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word; or nothing."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
