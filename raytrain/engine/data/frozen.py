"""A copy of a batch or an example that nothing can change."""

import io
import pickle
import types
from typing import Any

import torch
import xxhash

from raytrain.recipe.unpickling import Unpickler


class Frozen:
    """Raises if the value cannot be pickled. Tensors and code are kept beside the pickle."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        self._pickle, self._apart = file.getvalue(), _copies(pickler.apart)
        self.nbytes = len(self._pickle) + sum(
            item.nbytes for item in self._apart if isinstance(item, torch.Tensor)
        )

    def thaw(self) -> Any:
        return Unpickler(self._pickle, _copies(self._apart)).load()

    def digest(self) -> int:
        """The same for equal values, in any process."""
        digest = xxhash.xxh3_64(self._pickle)
        for item in self._apart:
            if isinstance(item, torch.Tensor):
                known = item.float() if item.dtype == torch.bfloat16 else item  # NumPy lacks bf16
                digest.update(known.numpy(force=True).tobytes())
        return digest.intdigest()


def _copies(items: list[Any]) -> list[Any]:
    return [item.clone() if isinstance(item, torch.Tensor) else item for item in items]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # or the bytes would depend on which equal strings are one object
        self.apart: list[Any] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor | type | types.FunctionType):
            return None
        if id(value) not in self._places:
            self._places[id(value)] = len(self.apart)
            self.apart.append(value)
        return self._places[id(value)]
