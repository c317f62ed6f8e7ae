"""The built-in tasks with their small models, on random files in their own formats."""

import json
from pathlib import Path

import numpy as np

from raytrain.recipe.arguments import make_task

COUNTS = {"train": 2000, "val": 200}
BATCH_SIZE = 32


def words(rng, median=12):
    count = int(np.clip(median * rng.lognormal(0, 0.6), 2, 5 * median))
    return [f"w{n}" for n in rng.zipf(1.3, count) % 2000]


def sentence(rng):
    return " ".join(words(rng))


def lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def texts(row):
    return lambda folder, split, count, rng: lines(
        folder / f"{split}.jsonl", (row(rng) for _ in range(count))
    )


def tagged(rng):
    tokens = words(rng)
    return {"text": tokens, "label": [f"t{len(token)}" for token in tokens]}


def images(row):
    def write(folder, split, count, rng):
        from PIL import Image

        (folder / split).mkdir()
        for n in range(count):
            pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"{split}/{n}.png")
        rows = ({"file_name": f"{n}.png", **row(rng)} for n in range(count))
        lines(folder / f"{split}/metadata.jsonl", rows)

    return write


def regions(folder, split, count, rng):
    np.save(folder / f"{split}_ims.npy", rng.random((count // 5, 36, 256), np.float32))
    (folder / f"{split}_caps.txt").write_text("".join(sentence(rng) + "\n" for _ in range(count)))


def motions(folder, split, count, rng):
    names = [f"{split}{n}" for n in range(count // 5)]
    for name in ("new_joint_vecs", "texts"):
        (folder / name).mkdir(exist_ok=True)
    for name in names:
        frames = rng.standard_normal((rng.integers(40, 197), 263), np.float32)
        np.save(folder / f"new_joint_vecs/{name}.npy", frames)
        (folder / f"texts/{name}.txt").write_text(f"{sentence(rng)}#a/OTHER#0.0#0.0\n")
    np.save(folder / "Mean.npy", np.zeros(263, np.float32))
    np.save(folder / "Std.npy", np.ones(263, np.float32))
    (folder / f"{split}.txt").write_text("\n".join(names))


WRITERS = {
    "text-classification": texts(lambda r: {"text": sentence(r), "label": f"c{r.integers(4)}"}),
    "token-classification": texts(tagged),
    "seq2seq": texts(lambda r: {"source": sentence(r), "target": sentence(r)}),
    "image-classification": images(lambda r: {"label": f"c{r.integers(4)}"}),
    "captioning": images(lambda r: {"text": sentence(r)}),
    "retrieval": regions,
    "masked-motion": motions,
    "motion-diffusion": motions,
}


def write_data(name, folder):
    for split, count in COUNTS.items():
        WRITERS[name](Path(folder), split, count, np.random.default_rng(count))


def task_on(name, folder):
    return make_task(name, {"data": folder, "model": "small"})
