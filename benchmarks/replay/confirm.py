"""Real default sweeps beside their replay, on one problem: `python confirm.py [SEEDS]`."""

import sys
import tempfile

import numpy as np
import replay
from problems import FashionMlp

import raytrain

TRIALS = 32


class Metered(FashionMlp):
    """Counts the examples that it sees, and notes the count at each full-length trial's end."""

    examples = 0.0
    examples_at_end = {}  # noqa: RUF012

    def loss(self, model, batch):
        Metered.examples += len(batch[0]) if model.training else len(batch[0]) / 3
        if self.step == self.config.steps:
            Metered.examples_at_end[self.config.lr, self.config.warmup_steps] = Metered.examples
        return super().loss(model, batch)


def real(curves, seed):
    Metered.examples = 0.0
    with tempfile.TemporaryDirectory() as storage:
        options = {"workers": 0, "cpus_per_worker": 1, "storage": storage}
        sweep = raytrain.tune("confirm:Metered", trials=TRIALS, search_seed=seed, **options)
        rows, config = sweep.trials.to_pylist(), sweep.config
    counts = [
        Metered.examples_at_end[row["lr"], row["warmup_steps"]]
        for row in rows
        if row["status"] == "finished" and curves.good(row["score"])
    ]
    return min(counts, default=np.inf) / (config.steps * config.batch_size)


def replayed(curves, seed):
    search = replay.raytrain_search(curves, seed, trials=TRIALS)
    return next((cost for cost, score in search if curves.good(score)), np.inf)


def main(seeds):
    curves = replay.Curves("FashionMlp")
    for way in (replayed, real):
        costs = np.array([way(curves, seed) for seed in range(seeds)])
        print(
            f"{way.__name__}: median {np.median(costs):.1f} full runs; {np.isfinite(costs).sum()} "
            f"of {seeds} sweeps of {TRIALS} trials came within 1%"
        )


if __name__ == "__main__":
    import confirm  # the sweep imports the task by this name, and the counts must be the same ones

    confirm.main(int(sys.argv[1]) if sys.argv[1:] else 15)
