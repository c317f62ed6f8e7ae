"""What the live display shows of a run."""

from collections.abc import Callable

from rich.console import Group, RenderableType
from rich.text import Text

from raytrain.output.log import brief, short
from raytrain.output.status import Status

_BAR_COLUMNS = 20

Statuses = Callable[[], list[Status]]
"""Those of the runs that are training now, or that did last."""


def bar(status: Status) -> Text:
    done = _BAR_COLUMNS * status.step // status.steps
    return Text.assemble(
        ("█" * done, "green"),
        ("░" * (_BAR_COLUMNS - done), "dim"),
        f" step {status.step}/{status.steps}  {status.position()}",
    )


class RunPicture:
    def __init__(self, name: str) -> None:
        self._name = name
        self._status: Status | None = None
        self.statuses: Statuses = list

    def __call__(self) -> RenderableType:
        status = self._status = next(iter(self.statuses()), self._status)
        if status is None:
            return Text.assemble((self._name, "bold"), "  starting")
        saved = f"checkpoint at step {status.checkpoint}" if status.checkpoint else "no checkpoint"
        doing = "" if status.over or status.phase == "idle" else f", {status.phase}"
        scores = brief(status.headline)
        if status.best:
            scores += f"  best={short(status.best['score'])} at step {status.best['step']}"
        return Group(
            Text.assemble((self._name, "bold"), f"  {status.workers}, {saved}{doing}"),
            bar(status),
            *(
                Text(row.strip())
                for row in (brief(status.losses), brief(status.pace()), scores)
                if row
            ),
        )
