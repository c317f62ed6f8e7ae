"""Completion in bash. The scripts that cyclopts writes know options, not `key=value` words."""

import glob
import os
import re
from collections.abc import Sequence

from raytrain.cli.reference import SCHEMAS, settings_of
from raytrain.recipe.finding import BUILT_IN

# Where this offers nothing, bash completes a file's name.
SCRIPT = "complete -o default -o nospace -C 'raytrain __complete_line' raytrain"


def complete(commands: Sequence[str]) -> None:
    """Print what may replace the text before the cursor, as `complete -C` expects it."""
    line = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT", 0))]
    *before, word = re.split(r"(?<!\\)\s+", line.lstrip())
    typed = word.rpartition("=")[2]  # bash replaces only what follows an equals sign
    for candidate in _candidates(commands, before[1:], word):
        if candidate.startswith(typed):
            print(candidate if candidate.endswith(("=", "/")) else f"{candidate} ")


def _candidates(commands: Sequence[str], before: list[str], word: str) -> Sequence[str]:
    if not before:
        return commands
    command, *given = before
    settings = [setting for setting in settings_of(command) if "." not in setting.name]
    key, equals, _ = word.partition("=")
    if equals:
        return [choice for s in settings if s.name == key for choice in s.choices]
    if word.startswith("-"):
        return ["--help"]
    if command in SCHEMAS and all("=" in one for one in given):
        built_in = [name for name in BUILT_IN if name.startswith(word)]
        return built_in and built_in + _paths(word, "*.py", "*.toml", "*/")
    if not given:  # a run
        return []
    return [f"{setting.name}=" for setting in settings]


def _paths(start: str, *patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in glob.glob(glob.escape(start) + pattern))
    return [re.sub(r"([^\w./-])", r"\\\1", path) for path in found if path.isprintable()]
