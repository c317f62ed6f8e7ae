"""Real default sweeps beside their replay: `python confirm.py [FashionMlp] [FashionDiffusion]`."""

import itertools
import sys
import tempfile

import numpy as np
import replay
from problems import FashionDiffusion, FashionMlp

import raytrain

TRIALS, SEEDS = 32, 15


class Metered:
    """Counts the examples that it sees, and notes the count at each full-length trial's end."""

    examples = 0.0
    examples_at_end = {}  # noqa: RUF012

    def loss(self, model, batch):
        count = len(batch[0] if isinstance(batch, list) else batch)
        Metered.examples += count if model.training else count / 3
        if self.step == self.config.steps:
            Metered.examples_at_end[self.config.lr, self.config.warmup_steps] = Metered.examples
        return super().loss(model, batch)


class Classifier(Metered, FashionMlp):
    pass


class Diffusion(Metered, FashionDiffusion):
    pass


def real(task, curves, seed):
    Metered.examples = 0.0
    with tempfile.TemporaryDirectory() as storage:
        options = {"workers": 0, "cpus_per_worker": 1, "storage": storage}
        sweep = raytrain.tune(task, trials=TRIALS, search_seed=seed, **options)
        rows, config = sweep.trials.to_pylist(), sweep.config
    counts = [
        Metered.examples_at_end[row["lr"], row["warmup_steps"]]
        for row in rows
        if row["status"] == "finished" and curves.good(row["score"])
    ]
    return min(counts, default=np.inf) / (config.steps * config.batch_size)


def replayed(task, curves, seed):
    search = replay.raytrain_search(curves, seed, trials=TRIALS)
    return next((cost for cost, score in search if curves.good(score)), np.inf)


def main(wanted):
    for task, way in itertools.product((Classifier, Diffusion), (replayed, real)):
        name = task.__bases__[1].__name__
        if wanted and name not in wanted:
            continue
        costs = np.array([way(task, replay.Curves(name), seed) for seed in range(SEEDS)])
        good = f"{np.isfinite(costs).sum()} of {SEEDS} sweeps of {TRIALS} trials came within 1%"
        print(f"{name}, {way.__name__}: median {np.median(costs):.1f} full runs; {good}")


if __name__ == "__main__":
    import confirm  # the sweep imports the task by this name, and the counts must be the same ones

    confirm.main(sys.argv[1:])
