"""How much training each search strategy needs to come within 1% of a dense grid's best.

raytrain's own tournament, policy and proposer run here as they do in a sweep, and so do Tune's ASHA
and Optuna's TPE. Only the training is replaced, by the nearest recorded curve. One trial runs at a
time, and the cost is in full training runs, evaluation included.
"""

import itertools
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optuna
from ray.tune.schedulers import ASHAScheduler

from raytrain import Config
from raytrain.engine.jobs import Report
from raytrain.engine.learning.schedule import candidate_decays, resolve, rung_step
from raytrain.search.policies import Halving
from raytrain.search.proposals import DefaultProposer
from raytrain.search.space import load_space
from raytrain.search.tournament import Tournament

CHOSEN_ON = ["DigitsMlp", "DigitsFlow", "DocsTransformer", "DocsGruCosine"]
JUDGED_ON = ["FashionMlp", "FashionDiffusion", "PronunciationTransformer", "FashionConvCosine"]
GIVE_UP = 100  # full runs
EVALUATIONS = 10  # the default, which is every second recorded one


class Curves:
    def __init__(self, name):
        file = np.load(Path(__file__).parent / "curves" / f"{name}.npz")
        self.rates, self.warmups, self.steps = file["rates"], file["warmups"], int(file["steps"])
        self.evaluation_cost = float(file["evaluation_cost"])
        self.decays = candidate_decays(self.steps)
        columns = [0, *(1 + file["decays"].tolist().index(decay) for decay in self.decays)]
        self.every_evaluation = np.nan_to_num(file["losses"][..., columns], nan=np.inf)
        losses = self.every_evaluation[:, :, 1::2]
        self.space = load_space("default", None, Config(), set())
        # The grid's best is among the points that the space can reach, at the default evaluations.
        self.reachable = self.warmups <= self.space.axes["warmup_share"].high
        self.best = losses[:, self.reachable].min()

    def curve(self, settings):
        """Losses by recorded evaluation and by weights: the live ones, then each decay."""
        return self.every_evaluation[self.nearest(settings)]

    def nearest(self, settings):
        rate, share = np.abs(np.log(self.rates / settings["lr"])).argmin(), settings["warmup_share"]
        return rate, 1 + np.abs(np.log(self.warmups[1:] / share)).argmin() if share else 0

    def good(self, score):
        return score <= 1.01 * self.best


def raytrain_search(curves, seed, policy=None, proposer=DefaultProposer, trials=10**6):
    """Yields the cost so far and the score, whenever a trial has run to its end."""
    tournament = Tournament(
        policy or Halving(), proposer(curves.space, seed, 1), trials, [], lambda changed: None
    )
    cost, steps = 0.0, curves.steps
    recorded, period = np.arange(1, 21) * steps // 20, steps // EVALUATIONS
    while trial := tournament.peek():
        warmup = curves.warmups[curves.nearest(trial.settings)[1]]
        config = resolve(Config(steps=steps, warmup_share=warmup))
        step = rung_step(config, tournament.start(trial))
        losses = curves.curve(trial.settings).min(axis=1)
        evaluations = math.ceil(step / period) - trial.steps // period
        cost += (step - trial.steps) / steps
        cost += evaluations * (1 + len(curves.decays)) * curves.evaluation_cost
        score = float(losses[1::2][: step // period].min(initial=np.inf))
        present = float(np.interp(step, recorded, losses))  # a rung may lie between two records
        report = Report(
            step, steps, diverged=not math.isfinite(present), score=score, present_score=present
        )
        tournament.report(trial, report)
        yield cost, score if trial.status == "finished" else math.inf


def stock_search(curves, seed, tpe, asha):
    """The decay is a third dimension, and a trial evaluates its one average and nothing else."""
    sampler = (optuna.samplers.TPESampler if tpe else optuna.samplers.RandomSampler)(seed=seed)
    study, cost = optuna.create_study(sampler=sampler), 0.0
    scheduler = ASHAScheduler("epoch", "loss", "min", max_t=EVALUATIONS, reduction_factor=3)
    for number in itertools.count():
        asked = study.ask()
        point = [asked.suggest_float(name, 0, 1) for name in curves.space.axes]
        decay = asked.suggest_int("decay", 1, len(curves.decays))
        losses = np.minimum(curves.curve(curves.space.settings(point))[1::2, decay], 1e30)
        trial = SimpleNamespace(trial_id=number)
        scheduler.on_trial_add(None, trial)
        for epoch, loss in enumerate(losses, 1):
            cost += 1 / EVALUATIONS + curves.evaluation_cost
            if (
                asha
                and scheduler.on_trial_result(None, trial, {"epoch": epoch, "loss": loss}) == "STOP"
            ):
                break
        study.tell(asked, losses[:epoch].min())
        yield cost, losses.min() if epoch == EVALUATIONS else math.inf


STRATEGIES = {
    "raytrain": raytrain_search,
    "random": lambda curves, seed: stock_search(curves, seed, tpe=False, asha=False),
    "random + ASHA": lambda curves, seed: stock_search(curves, seed, tpe=False, asha=True),
    "TPE + ASHA": lambda curves, seed: stock_search(curves, seed, tpe=True, asha=True),
}


def costs(curves, strategy, seeds):
    def first_good(seed):
        steps = itertools.takewhile(lambda step: step[0] < GIVE_UP, strategy(curves, seed))
        return next((cost for cost, score in steps if curves.good(score)), GIVE_UP)

    return np.array([first_good(seed) for seed in range(seeds)])


def main(seeds):
    print(f"Full runs to come within 1%: median (90th percentile) of {seeds} seeds\n")
    print(f"| Problem | {' | '.join(STRATEGIES)} | best stock / raytrain |")
    print("|---" * (2 + len(STRATEGIES)) + "|")
    for name in CHOSEN_ON + JUDGED_ON:
        curves = Curves(name)
        results = [np.percentile(costs(curves, s, seeds), [50, 90]) for s in STRATEGIES.values()]
        cells = [f"{median:.1f} ({tail:.1f})".replace("100.0", "100+") for median, tail in results]
        ratio = min(median for median, _ in results[1:]) / results[0][0]
        print(f"| {name} | {' | '.join(cells)} | {ratio:.1f} |", flush=True)


optuna.logging.set_verbosity(optuna.logging.ERROR)
if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
