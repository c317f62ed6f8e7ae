"""A sweep from its settings to its winner."""

import json
from collections.abc import Sequence
from typing import Any

from raytrain.config import OPERATIONAL, Config, SweepConfig, split_settings, with_settings
from raytrain.engine.continuation import differences, refuse_if_any, task_differences
from raytrain.engine.jobs import Plan
from raytrain.engine.worker.interrupts import Interrupts
from raytrain.errors import DivergedError, InputError, RaytrainError, WorkerError, did_you_mean
from raytrain.output.leaderboard import Leaderboard
from raytrain.output.live import showing
from raytrain.output.log import show
from raytrain.recipe.arguments import make_task
from raytrain.recipe.shipping import Recipe, recipe_for
from raytrain.results import Sweep
from raytrain.search import policies
from raytrain.search.conductor import Conductor
from raytrain.search.outcome import best_toml, edge_notes
from raytrain.search.proposals import DefaultProposer, Proposer
from raytrain.search.space import Space, load_space
from raytrain.store.folder import Folder
from raytrain.store.holder import held
from raytrain.store.manifests import committed_steps
from raytrain.store.provenance import provenance_of
from raytrain.store.record import (
    BEST,
    RUN,
    SWEEP,
    TRACKERS,
    claim,
    read_record,
    stored,
    write_record,
)
from raytrain.store.trials import ranked, read_trials, trial_folder
from raytrain.task import Task
from raytrain.watching import Callback
from raytrain.watching.feed import feeding, listeners_for, of_trials
from raytrain.watching.rules import packed_rules

DEFAULT_TRIALS = 16


def run_sweep(
    task: Task,
    config: Config,
    options: SweepConfig,
    given: set[str],
    folder: Folder,
    callbacks: Sequence[Callback],
) -> Sweep:
    space = load_space(options.space, task, config, given)
    config, task_settings = with_settings(config, space.fixed)
    task = make_task(task, task_settings)
    recipe = recipe_for(task, stays_here=config.workers == 0)
    seed = config.seed if options.search_seed is None else options.search_seed
    budget = _budget(options, space)
    policy = _policy(options, space, config, budget, seed)
    proposer: Proposer = DefaultProposer(space, seed, config.sign)
    if options.searcher is not None:
        from raytrain.search.foreign import SearcherProposer

        proposer = SearcherProposer(options.searcher, space, config)

    rules = packed_rules(callbacks, stays_here=config.workers == 0)
    listeners = listeners_for(config, callbacks, folder)
    board = Leaderboard(folder, config)
    with held(folder, show):
        if source_changed := _claim(
            folder, task, recipe, config, _describe(options, space, policy, seed)
        ):
            board.note(source_changed)
        board.metric = Sweep(folder).config.metric
        conductor = Conductor(folder, config, policy, proposer, budget, options.max_seconds, board)
        with (
            feeding(listeners, of_trials(folder, conductor.tournament.trials)),
            showing(board.picture, config.progress),
        ):
            if not conductor.over:
                plan = Plan(recipe, config, folder.location, _earlier_record(folder), rules)
                run = _run_here if config.workers == 0 else _run_on_ray
                run(conductor, plan, options, board)
        return _conclude(conductor, task, space, board)


def _budget(options: SweepConfig, space: Space) -> int:
    """No point is run twice: a trial is repeatable, so it would only score the same."""
    trials = options.trials or space.grid_points or DEFAULT_TRIALS
    if trials < space.grid_points:
        raise InputError(
            f"The grid has {space.grid_points} points, more than trials={trials}. Remove trials, "
            "or use choice in place of grid to sample from it."
        )
    return trials if options.searcher is not None else int(min(trials, space.distinct_points))


def _policy(
    options: SweepConfig, space: Space, config: Config, budget: int, seed: int
) -> policies.Policy:
    scheduler = options.scheduler or "none"
    halving = policies.Halving(sign=config.sign)
    if space.grid_points:  # no model guides a grid, so all of its points compete at once
        halving = policies.Halving(sign=config.sign, first_cohort=budget, first_wave=budget)
    named: dict[str, policies.Policy] = {
        "halving": halving,
        "pbt": policies.Population(space, seed, config.sign),
        # A user's searcher learns from each trial before it is asked for the next.
        "none": policies.FullLength(1, 1) if options.searcher else policies.FullLength(),
    }
    needs_tune = options.tune_callbacks or not isinstance(scheduler, str)
    if needs_tune and config.workers == 0:
        raise InputError("Tune's schedulers and callbacks need Ray. Set workers to 1 or more.")
    if hasattr(scheduler, "on_trial_result") and not isinstance(scheduler, type):
        return named["none"]
    if scheduler not in list(named):
        raise InputError(
            f"Unknown scheduler {scheduler!r}.{did_you_mean(str(scheduler), named)} "
            f"Give one of {', '.join(named)}, or a Ray Tune scheduler."
        )
    return named[scheduler]


def _describe(options: SweepConfig, space: Space, policy: policies.Policy, seed: int) -> Any:
    """What must stay the same for a sweep to be continued, as JSON would give it back."""
    scheduler = options.scheduler or "none"
    search = {
        "scheduler": scheduler if isinstance(scheduler, str) else type(scheduler).__name__,
        "search_seed": seed,
        "rungs": policy.rungs,
        "searcher": type(options.searcher).__name__ if options.searcher else "default",
    } | {f"space.{name}": axis for name, axis in space.describe().items()}
    return json.loads(json.dumps(search, default=repr))


def _earlier_record(folder: Folder) -> dict[str, Any] | None:
    records = (read_record(trial_folder(folder, t.number), RUN) for t in read_trials(folder))
    return next(filter(None, records), None)


def _claim(
    folder: Folder, task: Task, recipe: Recipe, config: Config, search: dict[str, Any]
) -> str | None:
    """Record the sweep, or check that it continues the recorded one. Returns a note to show."""

    def fixed(settings: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in stored(Config(**settings)).items() if k not in OPERATIONAL}

    record = claim(folder, SWEEP)
    done = sum(
        trial.steps or max(committed_steps(trial_folder(folder, trial.number)), default=0)
        for trial in read_trials(folder)
    )
    if record and done:
        changes = task_differences(record["task"], recipe.identity)
        changes += differences(fixed(record["config"]), fixed(stored(config)))
        refuse_if_any(folder, changes + differences(record["search"], search))
    else:  # an attempt that trained nothing has no claim on the name
        record = None
        folder.delete("trials")
        folder.delete(TRACKERS)
    provenance = provenance_of(task, record and record.get("provenance"), done)
    facts = {"config": stored(config), "search": search, "provenance": provenance}
    write_record(folder, SWEEP, task=recipe.identity, **facts)
    if record and record["task"]["source"] != recipe.identity["source"]:
        return "Note: the task's source code has changed since this sweep last ran."
    return None


def _run_here(conductor: Conductor, plan: Plan, options: SweepConfig, board: Leaderboard) -> None:
    from raytrain.engine.trials import TrialWorker
    from raytrain.engine.worker.group import Group
    from raytrain.engine.worker.process import local_device

    group = Group(local_device(plan.config))
    worker, board.statuses = TrialWorker(plan, group), group.pulse.statuses
    conductor.announce("one at a time in this process")
    try:
        with Interrupts(group.pulse.ask_to_stop):
            while not group.pulse.order and (trial := conductor.peek()):
                job = conductor.start(trial)
                while trial.status == "running" and not (report := worker.attempt(job)).cancelled:
                    job = job._replace(step=report.step)
                    conductor.report(trial, report)
    finally:
        worker.close()


def _run_on_ray(conductor: Conductor, plan: Plan, options: SweepConfig, board: Leaderboard) -> None:
    from raytrain.runtime import cluster
    from raytrain.runtime.chatter import chatter_to_file
    from raytrain.runtime.worker import Origin

    budget, origin = conductor.tournament.budget, Origin(plan.storage, SWEEP)
    with (
        chatter_to_file(conductor.folder),
        cluster.placed(plan.config, sweep=True) as (config, capacity),
    ):
        from raytrain.runtime.pool import Pool
        from raytrain.search.on_tune import run_on_tune

        most = min(options.concurrency or budget, conductor.open_trials)
        pool = Pool(plan._replace(config=config), origin, capacity, most, board.note)
        board.statuses = pool.statuses
        conductor.announce(f"{pool.size} at a time, with workers={config.workers}")
        try:
            pool.maintain(conductor.open_trials)
            run_on_tune(conductor, pool, config, options)
        finally:
            pool.close()


def _conclude(conductor: Conductor, task: Task, space: Space, board: Leaderboard) -> Sweep:
    folder, trials = conductor.folder, conductor.tournament.trials
    sweep = Sweep(folder)
    if not conductor.tournament.over:
        write_record(folder, SWEEP, **read_record(folder, SWEEP), out_of_time=True)
        board.note(f"The time is up. With name={sweep.config.name}, the same command goes on.")
    if sweep.best is None:
        if errors := [trial.error for trial in trials if trial.error]:
            raise WorkerError(
                f"No winner: {len(errors)} of {len(trials)} trials failed. {errors[0]}"
            )
        if not conductor.tournament.over:
            raise RaytrainError("No winner: no trial ran to its end in time. Raise max_seconds.")
        if any(trial.score is not None for trial in trials):
            raise DivergedError("No winner: every trial diverged or was stopped before its end.")
        raise DivergedError(
            f"No winner: no trial had a finite {sweep.config.metric}. Search lower learning rates, "
            "or look for NaN in the data."
        )
    winner = ranked(trials, sweep.config.sign)[0]
    task = make_task(task, split_settings(winner.settings)[1])
    folder.write(BEST, best_toml(sweep.best, winner, task).encode())
    for note in edge_notes(space, winner, sweep.best.config.decays):
        board.note(note)
    return sweep
