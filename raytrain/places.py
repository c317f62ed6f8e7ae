"""A submitted job starts in a copy of its files, which Ray deletes afterwards."""

import os
import re

_JOB_FOLDER = re.compile(r".*/runtime_resources/working_dir_files/[^/]+/?")


def in_job_folder() -> bool:
    return bool(_JOB_FOLDER.match(os.getcwd()))


def lasting_place(location: str) -> str:
    """In a job, a relative path, or any other that leads into its files, goes to ~/ray_results."""
    if "://" in location or not in_job_folder():
        return location
    path = _JOB_FOLDER.sub("", os.path.expanduser(location))
    return os.path.join(os.path.expanduser("~/ray_results"), path)
