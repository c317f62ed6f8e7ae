"""`run.json` and `sweep.json`: what a folder holds, and in which version of the format."""

from typing import Any

from raytrain.config import Config
from raytrain.credentials import public_values
from raytrain.errors import InputError, StorageError
from raytrain.store.folder import Folder

FORMAT = 1
RUN = "run.json"
SWEEP = "sweep.json"
BEST = "best.toml"
TRACKERS = "trackers"


def read_record(folder: Folder, name: str) -> Any:
    """The record as a dict, or None if the folder has none."""
    if not folder.exists(name):
        return None
    record = folder.read_json(name)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise StorageError(f"{folder / name} was not written by raytrain.")
    if record["format"] > FORMAT:
        raise StorageError(
            f"{folder} has format {record['format']}, and this raytrain reads up to {FORMAT}. "
            "Upgrade raytrain to open it."
        )
    return public_values(record)  # an earlier release stored a task's URIs as they were given


def write_record(folder: Folder, name: str, **fields: Any) -> None:
    folder.write_json(name, {"format": FORMAT, **fields})


def rewrite_run_record(folder: Folder, **fields: Any) -> None:
    """For a worker. It keeps the provenance, which is the driver's to write."""
    kept = {k: v for k, v in (read_record(folder, RUN) or {}).items() if k == "provenance"}
    write_record(folder, RUN, **fields, **kept)


def claim(folder: Folder, name: str) -> dict[str, Any] | None:
    """The record of a folder that is about to be written to. Refuses other people's folders."""
    record = read_record(folder, name)
    contents = [entry for entry in folder.names() if not entry.startswith(".")]
    if record is None and contents:
        what = "a sweep" if SWEEP in contents else "a run" if RUN in contents else "other files"
        raise InputError(f"{folder} already holds {what}. Choose another name.")
    return record


def stored(config: Config) -> dict[str, Any]:
    """Settings as JSON. Credentials are left out, and so is the storage: folders move."""
    return public_values(config.model_dump(mode="json", exclude={"storage"}))
