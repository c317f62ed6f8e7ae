"""Which code and packages a run or a sweep was trained with, as its driver sees them."""

import platform
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from raytrain.places import is_installed


def provenance_of(task: object, earlier: dict[str, Any] | None = None, steps: int = 0) -> Any:
    """A continued run keeps its `earlier` one, and lists what was different after `steps`."""
    now = {"python": platform.python_version(), "packages": _packages(), "git": _git(task)}
    if not steps:
        return now
    earlier = earlier or dict.fromkeys(now)
    later = earlier.get("later", [])
    newest = later[-1] if later else earlier
    if all(newest[key] == value for key, value in now.items()):
        return earlier
    return earlier | {"later": [*later, {"after_steps": steps, **now}]}


def _packages() -> dict[str, str]:
    # The folders' names say it all. importlib.metadata would parse every package's whole README.
    folders = (folder for path in reversed(sys.path) for folder in Path(path).glob("*.dist-info"))
    names = (folder.stem.partition("-") for folder in folders)
    return dict(sorted({name.lower(): version for name, _, version in names}.items()))


def _git(task: object) -> dict[str, Any] | None:
    """Of the task's file, or of the working directory if it has none, as in a notebook."""
    file = getattr(sys.modules.get(type(task).__module__), "__file__", None)
    if file and is_installed(Path(file)):
        return None  # an environment inside a checkout is no part of it
    folder = Path(file).parent if file else Path()
    run = partial(subprocess.run, cwd=folder, capture_output=True, text=True, timeout=10)
    try:
        head = run(["git", "rev-parse", "--verify", "HEAD"], check=True)
        changes = run(["git", "--no-optional-locks", "status", "--porcelain", "-uno"], check=True)
        untracked = file and not run(["git", "ls-files", "--", Path(file).name]).stdout
    except (OSError, subprocess.SubprocessError, UnicodeError):
        return None
    return {"commit": head.stdout.strip(), "dirty": bool(changes.stdout or untracked)}
