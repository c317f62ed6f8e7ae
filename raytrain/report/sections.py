"""The sections that a run's page and a sweep's have in common."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.credentials import masked
from raytrain.report.markup import Html, card, folded, grid, pairs, section, table, tag, warning
from raytrain.report.stored import read_previews
from raytrain.store.folder import Folder

_MOST_PREVIEW_STEPS = 5
_MOST_PREVIEW_BYTES = 4 * 2**20
_MOST_MESSAGES = 200
_OFF_IF_NONE = ("clip_norm", "ema_decay")  # for the others, none means unset
_PROGRESS = re.compile(r"step \d+/\d+|trial \d+ [a-z ]+ at step \d+")


def previews(title: str, folder: Folder) -> Html | None:
    """The newest, and folded away a few from all along the run, as far as they are small."""
    stored = read_previews(folder)
    steps = sorted(stored, reverse=True)
    shares = (index / (_MOST_PREVIEW_STEPS - 1) for index in range(_MOST_PREVIEW_STEPS))
    chosen = dict.fromkeys(steps[round(share * (len(steps) - 1))] for share in shares if steps)
    parts: list[Html] = []
    size = 0
    for step in chosen:
        size += sum(map(len, stored[step].values()))
        if parts and size > _MOST_PREVIEW_BYTES:
            break
        cards = grid((_preview(*item) for item in stored[step].items()), "wide")
        label = f"Step {step:,}"
        parts.append(folded(label, cards) if parts else tag("div", tag("p", label), cards))
    if left_out := len(steps) - len(parts):
        parts.append(tag("p", f"TensorBoard has those of {left_out:,} more steps."))
    return section(title, parts)


def _preview(name: str, item: str | bytes) -> Html:
    if isinstance(item, str):
        return card(name, tag("pre", item))
    source = f"data:image/png;base64,{base64.b64encode(item).decode()}"
    return card(name, tag("img", src=source, alt=name))


def messages(log: Sequence[tuple[str, str]]) -> Html | None:
    """What the log says besides progress: starts, faults, warnings and hints."""
    rows = [(time, text) for time, text in log if not _PROGRESS.match(text)]
    if not rows:
        return None
    left_out = len(rows) - _MOST_MESSAGES
    note = tag("p", f"The log has {left_out:,} earlier messages.") if left_out > 0 else None
    return section("Log", note, tag("div", table((), rows[-_MOST_MESSAGES:]), class_="log"))


def settings(record: Mapping[str, Any], *more: Html | None) -> Html | None:
    given = {k: v for k, v in record["config"].items() if v is not None or k in _OFF_IF_NONE}
    task = {key: record["task"].get(key) for key in ("class", "reference")}
    task |= {"task": masked(record["task"]["settings"]), "examples": record.get("lengths")}
    provenance = (record.get("provenance") or {}).items()
    cards = (
        pairs("Run", given),
        pairs("Task", {name: value for name, value in task.items() if value}),
        *more,
        # Short entries first, so that the commit is not under a long list of packages.
        pairs("Provenance", dict(sorted(provenance, key=lambda item: len(str(item[1]))))),
    )
    return section("Settings", grid(cards))


def unreadable(errors: Sequence[Exception]) -> Html | None:
    if not errors:
        return None
    others = f" So are {len(errors) - 1} more files." if errors[1:] else ""
    return warning(f"Curves are missing. {errors[0]}{others}")
