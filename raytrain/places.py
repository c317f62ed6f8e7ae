"""Where relative paths lead in a submitted job."""

import os
from pathlib import Path


def in_job_folder() -> bool:
    """A submitted job starts in a copy of its files, which Ray deletes afterwards."""
    return {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)


def lasting_place(location: str) -> str:
    """In a job, a relative path goes under ~/ray_results."""
    if "://" in location or not in_job_folder():
        return location
    return os.path.join(os.path.expanduser("~/ray_results"), os.path.expanduser(location))
