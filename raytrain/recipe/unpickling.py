"""Loading a pickle whose persistent ids are places in a list that was kept beside it."""

import io
import pickle
from collections.abc import Sequence
from typing import Any


class Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, apart: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._apart = apart

    def persistent_load(self, place: int) -> Any:
        return self._apart[place]
