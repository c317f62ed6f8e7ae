"""A sweep's page."""

import shlex
from collections import Counter
from collections.abc import Sequence

from raytrain.credentials import masked
from raytrain.report import sections
from raytrain.report.entries import Comparison, Entry, comparisons, read_entries
from raytrain.report.markup import (
    Html,
    card,
    exact,
    folded,
    grid,
    page,
    pairs,
    section,
    table,
    tag,
    warning,
    weights_name,
)
from raytrain.report.stored import read_log
from raytrain.report.sweep_charts import SweepCharts, what_mattered
from raytrain.results import Sweep
from raytrain.store.record import BEST, SWEEP, read_record
from raytrain.store.trials import Trial, trial_folder

_MOST_FACTS_OF_SETTINGS = 4
_MOST_ERRORS = 10
_POPULATION_BASED = ("pbt", "PopulationBasedTraining", "PB2")


def sweep_page(sweep: Sweep) -> str:
    folder, config = sweep.folder, sweep.config
    record, entries = read_record(folder, SWEEP), read_entries(sweep)
    search = record["search"]
    winner = next((entry.trial for entry in entries if entry.outcome == "winner"), None)
    charts = SweepCharts(entries, config, search)
    inherits = search["scheduler"] in _POPULATION_BASED
    if inherits:
        scored = [entry for entry in entries if entry.trial.score is not None]
        costs = [config.sign * (entry.trial.score or 0.0) for entry in scored]
        compared = [Comparison("by their best score, at their last settings", scored, costs)]
        why = "Trials took over each other's weights, so a score is not the work of its settings."
        mattered = [tag("h3", f"Population-based training cannot tell. {why}")]
    else:
        compared = comparisons(entries, config, search["rungs"])
        mattered = what_mattered(compared)
    counts = Counter(entry.trial.status for entry in entries)
    states = ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "no trials"
    main = [charts.landscape(compared[0]), charts.scores(), charts.decays()]
    has_secrets = masked(record["task"]["settings"]) != record["task"]["settings"]
    return page(
        folder.name,
        f"Sweep of {record['task']['class']} · {states}",
        _facts(config.metric, winner),
        sections.unreadable([entry.damage for entry in entries if entry.damage]),
        section("Search", grid([*main, card("Which setting mattered", mattered)], "wide")),
        section("The winner", _winner(sweep, winner, inherits, has_secrets)),
        section("In detail", grid([*charts.by_setting(), charts.losses()])),
        winner and sections.previews("The winner's previews", trial_folder(folder, winner.number)),
        section("Trials", _trials(entries, config.metric), _errors(entries)),
        sections.messages(read_log(folder)),
        sections.settings(
            record, pairs("Search", {k: exact(v) for k, v in masked(search).items()})
        ),
    )


def _facts(metric: str, winner: Trial | None) -> dict[str, str]:
    best = f"Best {metric}"
    if winner is None:
        return {best: "none"}
    settings = list(winner.settings.items())[:_MOST_FACTS_OF_SETTINGS]
    return (
        {best: f"{winner.score:.6g}"}
        | {name: exact(value) for name, value in settings}
        | {"Weights": weights_name(winner.ema_decay), "Trial": str(winner.number)}
    )


def _winner(sweep: Sweep, winner: Trial | None, inherits: bool, has_secrets: bool) -> list[Html]:
    if winner is None:
        return [warning("There is none: no trial has run to its end with a finite score.")]
    folder = sweep.folder
    settings = (folder.read_if_there(BEST) or b"").decode(errors="replace")
    # A sweep that was extended, and has not ended again, still has its earlier winner's file.
    if settings.startswith(f"# Trial {winner.number}:"):
        # Only raytrain's own population keeps a record of who took over from whom.
        changed = winner.schedule or (inherits and not any(t.schedule for t in sweep.records))
        last = "Its settings changed on the way, so training with the last will not repeat it:"
        parts = [
            tag("p", last if changed else "Train it again:"),
            tag("pre", sweep.command, class_="command"),
        ]
        parts += [] if has_secrets else [folded(BEST, tag("pre", settings))]
    else:
        parts = [warning(f"Trial {winner.number} leads. {BEST} is written when the sweep ends.")]
    if winner.schedule:
        names = list(winner.settings)
        stages = (
            (f"{stage['step']:,}", str(stage["trial"]), *(exact(stage.get(n)) for n in names))
            for stage in winner.schedule
        )
        parts += [tag("p", "Its line of settings:"), table(("from step", "trial", *names), stages)]
    own = f"raytrain report {shlex.quote(str(trial_folder(folder, winner.number)))}"
    return [*parts, tag("p", "Write its own report:"), tag("pre", own, class_="command")]


def _trials(entries: Sequence[Entry], metric: str) -> Html | None:
    if not entries:
        return None
    trials = [entry.trial for entry in entries]
    names = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    rows = (
        (
            str(t.number),
            *(exact(t.settings.get(name)) for name in names),
            "-" if t.score is None else weights_name(t.ema_decay),
            f"{t.steps:,}",
            "-" if t.score is None else f"{t.score:.6g}",
            t.state,
        )
        for t in trials
    )
    headings = ("trial", *names, "weights", "steps", metric, "status")
    return table(headings, rows, marked=0 if entries[0].outcome == "winner" else None)


def _errors(entries: Sequence[Entry]) -> list[Html]:
    alike: dict[str, list[Trial]] = {}
    for entry in entries:
        if error := (entry.trial.error or "").strip():
            alike.setdefault(error.splitlines()[-1], []).append(entry.trial)
    return [
        folded(
            f"Trial {first.number}{f' and {len(more)} more' * bool(more)}: {cause}",
            tag("pre", first.error),
        )
        for cause, (first, *more) in list(alike.items())[:_MOST_ERRORS]
    ]
