"""What a run has learned from running out of memory."""

from raytrain.config import Config
from raytrain.store.folder import Folder

MEMORY = "memory.json"


def remember_size(folder: Folder, asked: int | None, size: int) -> None:
    folder.write_json(MEMORY, {"asked": asked, "micro_batch_size": size})


def remembered_size(folder: Folder, config: Config) -> int | None:
    """The micro-batch size to use instead, unless the user has since asked for another."""
    if not folder.exists(MEMORY):
        return None
    memory = folder.read_json(MEMORY)
    return memory["micro_batch_size"] if memory["asked"] == config.micro_batch_size else None
