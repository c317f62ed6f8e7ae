"""Train a PyTorch model on Ray, and find its best learning rate, warm-up and EMA decay."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raytrain.errors import (
    DivergedError,
    InputError,
    RaytrainError,
    StorageError,
    WorkerError,
)
from raytrain.task import ContrastiveTask, Task

if TYPE_CHECKING:
    from raytrain.api import fit, tune
    from raytrain.checking import check
    from raytrain.config import Config
    from raytrain.exporting import export
    from raytrain.inference import evaluate, predict, restore
    from raytrain.report import write_report
    from raytrain.results import Run, Sweep, load
    from raytrain.sampling import sample
    from raytrain.tables.parquet import ParquetDataset
    from raytrain.watching import Callback, Evaluation

__all__ = [
    "Callback",
    "Config",
    "ContrastiveTask",
    "DivergedError",
    "Evaluation",
    "InputError",
    "ParquetDataset",
    "RaytrainError",
    "Run",
    "StorageError",
    "Sweep",
    "Task",
    "WorkerError",
    "check",
    "evaluate",
    "export",
    "fit",
    "load",
    "predict",
    "restore",
    "sample",
    "tune",
    "write_report",
]

# Loaded on first use: every Ray actor and every `raytrain --help` imports this package.
_LAZY = {
    "fit": "api",
    "tune": "api",
    "evaluate": "inference",
    "predict": "inference",
    "restore": "inference",
    "check": "checking",
    "sample": "sampling",
    "export": "exporting",
    "write_report": "report",
    "Callback": "watching",
    "Evaluation": "watching",
    "Config": "config",
    "ParquetDataset": "tables.parquet",
    "Run": "results",
    "Sweep": "results",
    "load": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(import_module(f"raytrain.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
