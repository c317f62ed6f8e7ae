"""Whether a motion task learns, and what a sweep adds: the figures of docs/motion.md.

    python benchmarks/motion.py masked-motion DATA STORAGE

It sweeps the task's example, trains the usual settings for as many steps, and examines both.
Runs that STORAGE holds already are not trained again.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raytrain
from raytrain.settings_input import read_settings
from raytrain.tasks.motion import MaskedMotion, MotionDiffusion, drawing

TASKS = {"masked-motion": MaskedMotion, "motion-diffusion": MotionDiffusion}
REAL_CAPTIONS = {
    "walk": {"walk"},
    "run": {"run", "start run", "run stop run", "run duck underneath"},
    "jump": {"jump"},
}
TRIALS, DRAWS, SAMPLES = 8, 20, 16


def train(name, data, storage):
    example = read_settings(Path(__file__).parents[1] / "examples" / f"{name}.toml")
    del example["task"]
    example |= {"task.data": data, "storage": storage, "workers": 0, "cpus_per_worker": 1}
    example["metrics_every"] = example["steps"]
    runs = {"sweep": raytrain.tune(name, **example, trials=TRIALS, name=f"{name}-sweep").best}
    usual = {"ema_decay": None} | TASKS[name].usual | {"steps": example["steps"]}
    # A warm-up of the usual length would outlast the run, so it is left at the example's share.
    share = {"warmup_share": example["warmup_share"] if usual.pop("warmup_steps", 0) else 0}
    del usual["space"]
    return runs | {"usual": raytrain.fit(name, **example | usual | share, name=f"{name}-usual")}


@torch.no_grad()
def losses(task, model, split):
    """With the right captions and with shuffled ones, for each draw of the noise."""
    batch = task.collate(list(task.dataset(split)))

    def loss(text, seed):
        torch.manual_seed(seed)
        terms = task.loss(model, dataclasses.replace(batch, text=text))
        return float(terms["root_loss"] + terms["pose_loss"])

    orders = [np.random.default_rng(seed).permutation(len(batch.text)) for seed in range(DRAWS)]
    pairs = [(loss(batch.text, i), loss(batch.text[order], i)) for i, order in enumerate(orders)]
    return np.array(pairs).T


def describe(motions, fps):
    """Means across motions. The rise is the root's highest point over its median height."""
    rows = [
        (
            np.hypot(m[:, 1], m[:, 2]).mean() * fps,
            m[:, 3].mean(),
            m[:, 3].max() - np.median(m[:, 3]),
            np.abs(np.diff(m[:, 4:], 2, axis=0)).mean() * 1000,
        )
        for m in motions
    ]
    form = "speed {:.2f} m/s, height {:.2f} m, rise {:.2f} m, jitter {:.0f} mm"
    return form.format(*np.mean(rows, 0))


def examine(run):
    task, model = raytrain.restore(run, gpus_per_worker=0)
    config = run.config
    print(f"\n{run.path}\nlr {config.lr:.2g}, warm-up {config.warmup_steps}")
    print(f"val/loss {run.score:.4f} at step {run.best_step}, decay {run.ema_decay}")
    history = run.history.to_pylist()
    for prefix in ("", *(f"ema_{decay}/" for decay in config.decays)):
        curve = [row["value"] for row in history if row["name"] == f"{prefix}val/loss"]
        print(f"  {prefix or 'live/'}val/loss: best {min(curve):.4f}, last {curve[-1]:.4f}")
    for split in ("val", "test"):
        right, shuffled = losses(task, model, split)
        print(
            f"{split}: right captions {right.mean():.4f}, shuffled {shuffled.mean():.4f}; "
            f"lower in {(right < shuffled).sum()} of {DRAWS} draws"
        )

    clips, pictures = task.dataset("train").clips, []
    for text, captions in REAL_CAPTIONS.items():
        real = [clip.frames() for clip in clips if clip.captions[0].text in captions]
        torch.manual_seed(0)
        seconds = np.median([len(motion) for motion in real]) / task.fps
        generated = task.motions_for(model, [text] * SAMPLES, seconds).numpy()
        print(f"{text}: {len(real)} real clips: {describe(real, task.fps)}")
        print(f"{text}: {SAMPLES} samples: {describe(generated, task.fps)}")
        pictures += [
            (f"real: {text}", real[0]),
            *((f"generated: {text}", m) for m in generated[:2]),
        ]
    return drawing.strips(pictures, task.skeleton).permute(1, 2, 0).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data")
    parser.add_argument("storage")
    arguments = parser.parse_args()
    for name, run in train(arguments.task, arguments.data, arguments.storage).items():
        picture = Image.fromarray((255 * examine(run)).round().astype("uint8"))
        picture.save(Path(arguments.storage, f"{arguments.task}-{name}.png"))


if __name__ == "__main__":
    main()
