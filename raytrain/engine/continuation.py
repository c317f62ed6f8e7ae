"""Whether a name that was used before may be continued with these settings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.config import OPERATIONAL, Config
from raytrain.credentials import storable
from raytrain.engine.learning.schedule import rate_factor, resolve
from raytrain.errors import ContinuationError
from raytrain.store.folder import Folder
from raytrain.store.record import stored

# Compared through the rates that they give, or only once the worker has resolved them.
_LENGTH = frozenset({"steps", "epochs", "warmup_share"})


def differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A line for each key whose value changed."""
    return [
        f"  {prefix}{key}: was {before.get(key)!r}, now {now.get(key)!r}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]


def task_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    # A constructor may gain or lose an argument between two sittings; the source's hash shows that.
    was = {key: _at_home(value) for key, value in storable(before["settings"]).items()}
    shared = {key: _at_home(now["settings"].get(key, value)) for key, value in was.items()}
    return differences({"task": before["class"]}, {"task": now["class"]}) + differences(
        was, shared, "task."
    )


def _at_home(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str) else value


def refuse_if_any(folder: Folder, changes: list[str]) -> None:
    if changes:
        raise ContinuationError(
            f"Cannot continue {folder}, which was started differently:\n"
            + "\n".join(changes)
            + "\nPut these back, or choose another name."
        )


def check_continuation(
    folder: Folder,
    record: Mapping[str, Any],
    done: int,
    task: Mapping[str, Any],
    config: Config,
    steps: int | None = None,
    of_data: Sequence[str] = (),
) -> None:
    """Raise unless `config` continues the run that `record` describes after `done` steps.

    The driver calls this first, and a worker again once it knows `steps` and how the data differs.
    """
    before = Config(**record["config"])
    length_known = steps is not None or config.epochs is None
    now = resolve(config, steps if length_known else before.steps, before)
    ignored = OPERATIONAL | _LENGTH | {"ema_decay", "minimize", "maximize"}

    def comparable(config: Config) -> dict[str, Any]:
        settings = {key: value for key, value in stored(config).items() if key not in ignored}
        return settings | {"ema_decay": config.decays}

    changes = task_differences(record["task"], task)
    changes += differences(comparable(before), comparable(now))
    if now.minimize or now.maximize:
        goal, new_goal = ({"minimize": c.minimize, "maximize": c.maximize} for c in (before, now))
        changes += differences(goal, new_goal)
    refuse_if_any(folder, [*changes, *of_data])

    assert now.steps is not None
    if now.steps == before.steps:
        return
    if now.steps <= done:
        raise ContinuationError(
            f"{folder} has already done {done} steps, so it cannot end at steps={now.steps}. "
            f"Keep steps={before.steps} or raise it, or choose another name."
        )
    if any(rate_factor(before, i) != rate_factor(now, i) for i in reversed(range(done))):
        raise ContinuationError(
            f"Cannot change {folder} from steps={before.steps} to {now.steps}: under "
            f"schedule={now.schedule}, the {done} steps already done would have had other learning "
            f"rates. Keep steps={before.steps}, or choose another name."
        )
