"""What a stored run or sweep is shown with: one HTML page, and TensorBoard's HParams view."""

from raytrain.report.hparams import write_hparams
from raytrain.report.writing import write_report

__all__ = ["write_hparams", "write_report"]
