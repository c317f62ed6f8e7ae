"""Record a dense grid of learning curves for each problem that has none yet."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import problems

import raytrain

CURVES = Path(__file__).parent / "curves"
RATES = np.logspace(-4.5, -1.5, 13)  # 30 times either side of the usual 1e-3
WARMUPS = np.array([0, 0.005, 0.015, 0.04, 0.1, 0.25])
DECAYS = np.array([0.5, 0.8, 0.9, 0.97, 0.99, 0.997])
EVALUATIONS = 20


def record(problem):
    """Losses by rate, warm-up, evaluation and weights: the live ones, then each decay."""
    steps = problem.defaults["steps"]
    data = {split: problem().dataset(split) for split in ("train", "val")}
    losses = np.full((len(RATES), len(WARMUPS), EVALUATIONS, 1 + len(DECAYS)), np.nan, np.float32)
    names = ["val/loss", *(f"ema_{decay}/val/loss" for decay in DECAYS)]
    for (i, lr), (j, warmup) in itertools.product(enumerate(RATES), enumerate(WARMUPS)):
        task = problem()
        task.dataset = data.get
        with tempfile.TemporaryDirectory() as storage:
            try:
                raytrain.fit(
                    task,
                    lr=lr,
                    warmup_share=warmup,
                    ema_decay=DECAYS.tolist(),
                    eval_every=steps // EVALUATIONS,
                    workers=0,
                    cpus_per_worker=1,
                    name="run",
                    storage=storage,
                )
            except raytrain.DivergedError as error:
                print(error)
            run = raytrain.load(Path(storage, "run"))
            for row in run.history.to_pylist():
                if row["name"] in names and row["step"] % (steps // EVALUATIONS) == 0:
                    losses[
                        i, j, row["step"] * EVALUATIONS // steps - 1, names.index(row["name"])
                    ] = row["value"]
    np.savez_compressed(
        CURVES / problem.__name__,
        losses=losses,
        rates=RATES,
        warmups=WARMUPS,
        decays=DECAYS,
        steps=steps,
        # A forward pass counts as a third of a training example.
        evaluation_cost=len(data["val"]) / 3 / (steps * run.config.batch_size),
    )


if __name__ == "__main__":
    for problem in problems.CHOSEN_ON + problems.JUDGED_ON:
        wanted = problem.__name__ in sys.argv[1:] or not sys.argv[1:]
        if wanted and not (CURVES / f"{problem.__name__}.npz").exists():
            record(problem)
