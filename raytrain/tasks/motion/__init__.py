"""Generating human motion from text."""

from raytrain.tasks.motion.diffusion import MotionDiffusion
from raytrain.tasks.motion.masked import MaskedMotion

__all__ = ["MaskedMotion", "MotionDiffusion"]
