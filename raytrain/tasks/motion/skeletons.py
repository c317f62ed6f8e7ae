"""Which joints a set's features describe, and where they are."""

from dataclasses import dataclass

import numpy as np

ROOT_FEATURES = 4
"""The turn, the step in x and z, and the height. The other joints' positions follow them."""


@dataclass(frozen=True)
class Skeleton:
    chains: tuple[tuple[int, ...], ...]
    """Joints that are linked in a row: the spine, the left arm and leg, the right arm and leg."""
    fps: float = 20.0
    min_frames: int = 40

    def joints(self, motion: np.ndarray) -> np.ndarray:
        """Features [T, F] in the data's own units to positions [T, joints, 3], with Y up."""
        others = max(map(max, self.chains))
        motion = motion.astype(np.float64)
        # A frame's features lead to the next frame, and the turn is stored as minus half of it.
        moves = np.vstack([np.zeros(3), motion[:-1, :3]])
        turned = np.exp(2j * moves[:, 0].cumsum())
        root = ((moves[:, 1] + 1j * moves[:, 2]) * turned).cumsum()
        local = np.zeros((len(motion), 1 + others, 3))
        local[:, 0, 1] = motion[:, 3]
        local[:, 1:] = motion[:, ROOT_FEATURES : ROOT_FEATURES + 3 * others].reshape(-1, others, 3)
        ground = (local[..., 0] + 1j * local[..., 2]) * turned[:, None] + root[:, None]
        return np.stack([ground.real, local[..., 1], ground.imag], -1)


HUMAN_ML3D = Skeleton(
    (
        (0, 3, 6, 9, 12, 15),
        (9, 13, 16, 18, 20),
        (0, 1, 4, 7, 10),
        (9, 14, 17, 19, 21),
        (0, 2, 5, 8, 11),
    )
)
KIT_ML = Skeleton(
    (
        (0, 1, 2, 3, 4),
        (3, 8, 9, 10),
        (0, 16, 17, 18, 19, 20),
        (3, 5, 6, 7),
        (0, 11, 12, 13, 14, 15),
    ),
    fps=12.5,
    min_frames=24,
)
CMU = Skeleton(
    ((0, 1, 2, 3), (1, 4, 5, 6, 7), (0, 12, 13, 14, 15), (1, 8, 9, 10, 11), (0, 16, 17, 18, 19))
)
BY_FEATURES = {263: HUMAN_ML3D, 251: KIT_ML, 61: CMU}
