"""Settings as people give them: TOML files and `key=value` words."""

import datetime
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from raytrain.config import Config, overlay
from raytrain.errors import InputError, did_you_mean

MOST_BYTES = 2**20
MOST_LEVELS = 16

# The parser takes quadratic time over the parts of one key.
_LONG_KEY = re.compile(
    r"""(?:^|[{,\[])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""",
    re.MULTILINE,
)
_SPELLED = {"true": True, "false": False, "none": None, "null": None}


class Word(str):
    """A value typed on the command line. The type of its setting decides what it means."""

    def literal(self) -> Any:
        """The number, boolean or list that it spells, else the text."""
        try:
            # In a table, so that what follows a # is not dropped as a comment.
            value = _parse(f"it = {{ value = {self} }}", "The value")["it"]["value"]
        except tomllib.TOMLDecodeError:
            return _SPELLED.get(self.lower(), str(self))
        return str(self) if isinstance(value, datetime.date | datetime.time) else value

    def readings(self) -> list[Any]:
        """What it may mean, the likeliest first."""
        readings = [self.literal(), str(self)]
        if self and not self.startswith(("[", "{")):
            items = [Word(item.strip()) for item in self.split(",")]
            readings += [[item.literal() for item in items], list(map(str, items))]
        return readings


def check_size(path: str | Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{path} is over {MOST_BYTES // 2**20} MiB, the limit for a settings file. Keep data "
            "in files of its own, and give their paths."
        )


def read_file(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        missing = Path(os.path.expanduser(path))
        others = (other.name for other in missing.parent.glob("*.toml") if other != missing)
        hint = did_you_mean(missing.name, others) if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"Cannot read {path}: {error.strerror}.{hint}") from None
    check_size(path, len(content))
    return content


def read_toml(path: str | Path, read: Callable[[str], bytes] = read_file) -> dict[str, Any]:
    try:
        text = read(str(path)).decode("utf-8-sig")
        return _parse(text, str(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_advice(text, error)}") from None


def _parse(text: str, source: str) -> dict[str, Any]:
    too_deep = InputError(f"{source} is nested more than {MOST_LEVELS} levels deep. Flatten it.")
    if _LONG_KEY.search(text):
        raise too_deep
    try:
        parsed = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise InputError(f"{source} holds a number with too many digits.") from None
    level: list[Any] = [parsed]
    for _ in range(MOST_LEVELS + 1):
        inner = (item for one in level for item in (one.values() if type(one) is dict else one))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return parsed


def _advice(text: str, error: Exception) -> str:
    """The fix for the usual slips, judged by the line at fault."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1].strip()
    key, _, value = (part.strip() for part in line.partition("="))
    if "\0" in text:
        return " Save it as UTF-8."
    if invisible := next((c for c in line if c != "\t" and not c.isprintable()), None):
        return f" The line has the invisible character {invisible!a}. Type it again."
    if len(line) > 200:
        return ""
    if re.match(r"(\[\s*task\s*]|task\.)", line) and re.search(r"(?m)^\s*task\s*=", text):
        return ' With settings of the task, name it as task.class = "...", in place of task.'
    if "overwrite" in str(error) or "twice" in str(error):
        return f" {key} is given twice."
    if value.startswith('"') and "\\" in value:
        return " A backslash needs single quotes around the text, or write / in a path."
    if re.search("[\u2018\u2019\u201c\u201d]", value):
        return ' Write straight quotes (").'
    if re.fullmatch(r"\d*[.,]\d+", value):
        return " Write a fraction as 0.5, and thousands as 10_000."
    if value.lower() in ("true", "false"):
        return f" Write {key} = {value.lower()}."
    if re.fullmatch(r"[\w.-]+", key) and value and value[0] not in "\"'[{":
        return f' Unless it is a number, write {key} = "{value}".'
    return " Each line is key = value." if line and "=" not in line else ""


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
    folder = os.path.dirname(os.path.expanduser(path))
    for key in ("task", "space"):
        # A task or space that is named in a file is looked for beside that file first.
        beside = os.path.join(folder, str(values.get(key)))
        if os.path.isfile(beside.rsplit(":", 1)[0]):
            values[key] = beside
    # TOML has no null.
    return {key: _value(key, value) if value == "none" else value for key, value in values.items()}


def parse_words(words: Iterable[str], read: Callable[[str], bytes] = read_file) -> dict[str, Any]:
    """Settings from a command line: a task, TOML files, and overrides, which win over files."""
    files, overrides = [], {}
    words = [word.removesuffix("\r") for word in words]  # of a script that was saved on Windows
    for word, following in zip(words, [*words[1:], ""], strict=False):
        key, equals, text = word.partition("=")
        if word.startswith(("-", "\u2013", "\u2014")):
            raise _not_an_option(word, following)
        if following.startswith("=") or (equals and not text and not key.startswith("task.")):
            raise InputError(f"{key} has no value. Write {key}=VALUE, with no spaces.")
        uri = re.match(r"\w+://", word)  # its query may hold an equals sign
        if equals and not (uri or os.path.isfile(word)):
            overrides[key] = _value(key, text)
        elif uri or word.lower().endswith(".toml"):
            files.append(read_settings(word, read))
        elif word.lower().endswith((".yaml", ".yml", ".json", ".ini", ".toml.txt")):
            raise InputError(f"Cannot use {word}: a settings file is TOML, and ends in .toml.")
        elif "task" in overrides:
            raise InputError(
                f"Cannot place {word!r}: the task is already {overrides['task']!r}. "
                "Settings are written as key=value, with quotes around a value that has spaces."
            )
        else:
            overrides["task"] = word
    return overlay(*files, overrides)


def _not_an_option(word: str, following: str) -> InputError:
    key, equals, text = word.lstrip("-\u2013\u2014").partition("=")
    key, field = key.replace("-", "_"), Config.model_fields.get(key.replace("-", "_"))
    if not equals and field and isinstance(field.default, bool):
        named = following.lower() in ("true", "false", "graph", "both")
        text = following if named else "true"
    elif not equals and not re.match(r"--|[\w.]+=|$", following):
        word, text = f"{word} {following}", following
    if not (text or field):
        return InputError(f"There is no option {word}. Settings are written as key=value.")
    return InputError(f"Settings are written as {key}={text or 'VALUE'}, not as {word}.")


def _value(key: str, text: str) -> Any:
    word = Word(text)
    if key.startswith("task."):
        return word
    spelled_out = word.literal() is None or text.startswith(("[", "{", '"'))
    return word.literal() if spelled_out else text
