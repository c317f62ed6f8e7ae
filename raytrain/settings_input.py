"""Settings as people give them: TOML files and `key=value` words."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from raytrain.config import overlay
from raytrain.errors import InputError


class Word(str):
    """A value typed on the command line. The type of its setting decides what it means."""

    def literal(self) -> Any:
        """The number, boolean or list that it spells, else the text."""
        try:
            return tomllib.loads(f"value = {self}")["value"]
        except tomllib.TOMLDecodeError:
            spelled = {"true": True, "false": False, "none": None, "null": None}
            return spelled.get(self.lower(), str(self))


def read_file(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_toml(path: str | Path, read: Callable[[str], bytes] = read_file) -> dict[str, Any]:
    try:
        return tomllib.loads(read(str(path)).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def flatten_task(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a `task` table into `task.*` keys."""
    flat = dict(values)
    if isinstance(flat.get("task"), Mapping):
        flat.update({f"task.{key}": value for key, value in flat.pop("task").items()})
    return flat


def read_settings(path: str | Path, read: Callable[[str], bytes] = read_file) -> dict[str, Any]:
    """A settings file. The task is `task = "..."`, or `class = "..."` in the `[task]` table."""
    values = flatten_task(read_toml(path, read))
    if "task.class" in values:
        values["task"] = values.pop("task.class")
    for key in ("task", "space"):
        # A task or space that is named in a file is looked for beside that file first.
        beside = os.path.join(os.path.dirname(path), str(values.get(key)))
        if os.path.isfile(beside.rsplit(":", 1)[0]):
            values[key] = beside
    # TOML has no null.
    return {key: _value(key, value) if value == "none" else value for key, value in values.items()}


def parse_words(words: Iterable[str], read: Callable[[str], bytes] = read_file) -> dict[str, Any]:
    """Settings from a command line: a task, TOML files, and overrides, which win over files."""
    files, overrides = [], {}
    for word in words:
        key, equals, text = word.partition("=")
        if word.startswith("-"):
            key = key.lstrip("-").replace("-", "_")
            raise InputError(f"Settings are written as {key}={text or 'VALUE'}, not as {word}.")
        uri = re.match(r"\w+://", word)  # its query may hold an equals sign
        if equals and not (uri or os.path.isfile(word)):
            overrides[key] = _value(key, text)
        elif uri or word.lower().endswith(".toml"):
            files.append(read_settings(word, read))
        elif "task" in overrides:
            raise InputError(
                f"Cannot place {word!r}: the task is already {overrides['task']!r}. "
                "Settings are written as key=value, with no spaces."
            )
        else:
            overrides["task"] = word
    return overlay(*files, overrides)


def _value(key: str, text: str) -> Any:
    word = Word(text)
    if key.startswith("task."):
        return word
    spelled_out = word.literal() is None or text.startswith(("[", "{", '"'))
    return word.literal() if spelled_out else text
