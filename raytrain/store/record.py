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
HELD_SHUFFLE = "held_shuffle"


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
    return _migrated(record)


def _migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored URIs as they were given, and held every shuffle in memory."""
    if "task" in record and "reference" not in record["task"]:
        record[HELD_SHUFFLE] = True
    return public_values(record)


def write_record(folder: Folder, name: str, **fields: Any) -> None:
    folder.write_json(name, {"format": FORMAT, **fields})


def update_run_record(folder: Folder, **fields: Any) -> dict[str, Any]:
    """For a worker, which keeps what the driver has written. Returns the whole record."""
    record = (read_record(folder, RUN) or {}) | fields
    record.pop("pruned", None)  # a stopped trial may be revived
    write_record(folder, RUN, **record)
    return record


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
