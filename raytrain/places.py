"""What kind of place a path is."""

import os
import re
from pathlib import Path

_JOB_FOLDER = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")


def is_installed(file: Path) -> bool:
    """Whether it belongs to Python or a package, and not to the user's project."""
    in_python = file.is_relative_to(os.path.dirname(os.__file__))
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def in_job_folder() -> bool:
    """A submitted job starts in a copy of its files, which Ray deletes afterwards."""
    return bool(_JOB_FOLDER.match(os.getcwd()))


def lasting_place(location: str) -> str:
    """In a job, a relative path, or any other that leads into its files, goes to ~/ray_results."""
    if "://" in location or not in_job_folder():
        return location
    path = _JOB_FOLDER.sub("", os.path.expanduser(location))
    return os.path.join(os.path.expanduser("~/ray_results"), path)
