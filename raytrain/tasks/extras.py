"""Saying what to install when a task's optional packages are missing."""

from importlib.util import find_spec

import raytrain

_PACKAGE_OF = {"PIL": "pillow", "sklearn": "scikit-learn"}


def require(user: str, *modules: str) -> None:
    """Check, without importing them, that `modules` are there. `user` begins the message."""
    if missing := [_PACKAGE_OF.get(name, name) for name in modules if find_spec(name) is None]:
        raise raytrain.InputError(
            f"{user} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}"
        )
