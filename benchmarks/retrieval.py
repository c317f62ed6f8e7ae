"""Retrieval's evaluation beside a loop over single queries, and the memory that it takes.

    python benchmarks/retrieval.py [speed] [memory]   # both, if neither is named
    python benchmarks/retrieval.py batch              # the memory of a training batch's scores

The encoders are look-ups, so that the scoring is what is timed. Some of a caption's words stand
for regions of its image, so that the ranks are spread like a trained model's.
"""

import argparse
import resource
import sys
import time

import numpy as np
import torch
from timing import isolated
from torch import nn
from torch.nn import functional as F

from raytrain.config import Config
from raytrain.engine.workbench import Bench
from raytrain.engine.worker.group import Group
from raytrain.tasks.retrieval import Retrieval, WordToRegion
from raytrain.tasks.retrieval.pairs import Pair, Regions
from raytrain.tasks.retrieval.ranking import TIE

WORDS, BATCH_SIZE = 10_000, 128


class Features(nn.Module):
    def forward(self, features, boxes):
        return features


class Words(nn.Embedding):
    def forward(self, tokens, mask):
        return super().forward(tokens)


class LookedUp(Retrieval):
    def image_encoder(self):
        return Features()

    def text_encoder(self):
        return Words(WORDS, self.width)

    def tokenize(self, texts):
        rows = [torch.tensor([int(word) for word in text.split()]) for text in texts]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return tokens.clamp(min=0), tokens >= 0


def problem(images, captions, regions, width):
    """A task, its model, and batches of captions that have 3 to 60 words, 12 on average."""
    task = LookedUp("", width=width)
    task.load_state_dict({"boxes": False})
    Bench(task, Config(), Group())
    model, rng = task.model().eval(), np.random.default_rng(0)
    shown = rng.integers(WORDS, size=(images, regions))
    features = model.text_encoder.weight.detach()[shown]
    features.add_(torch.randn_like(features), alpha=2)
    named = [(str(image), Regions(rows, None)) for image, rows in enumerate(features)]

    def pair(number):
        image, length = number * images // captions, int(np.clip(rng.lognormal(2.45, 0.4), 3, 60))
        apt = rng.random(length) < 0.25
        words = np.where(apt, rng.choice(shown[image], length), rng.integers(WORDS, size=length))
        return Pair(" ".join(map(str, words)), *named[image])

    pairs = [pair(number) for number in range(captions)]
    return (
        task,
        model,
        (task.collate(pairs[i : i + BATCH_SIZE]) for i in range(0, captions, BATCH_SIZE)),
    )


def in_blocks(task, model, batches):
    with torch.no_grad():
        rows = task.evaluate(model, batches)["predictions"]
    return [row["rank"] for row in rows if row["direction"] == "text_to_image"]


def one_query_at_a_time(task, model, batches):
    """With gradients on, attended vectors, a copy to the host and a full sort for each query.

    In its favour, it gets no padding, normalises the regions once, and ranks in one direction.
    It also gives the best and the worst rank that rounding could explain.
    """
    images, queries = {}, []
    for batch in batches:
        encoded = model.image_encoder(batch.features, batch.boxes)
        images.update(zip(dict.fromkeys(batch.images), encoded, strict=True))
        words = model.text_encoder(batch.tokens, batch.mask)
        queries += zip(words, batch.mask, map(int, batch.images), strict=True)
    regions, ranks = F.normalize(torch.stack([*images.values()]), dim=-1), []
    for words, mask, owner in queries:
        words = F.normalize(words[mask], dim=-1)
        attention = ((regions @ words.T).mT / task.attention_temperature).softmax(dim=-1)
        scores = F.cosine_similarity(attention @ regions, words, dim=-1).mean(dim=1)
        scores = scores.detach().cpu().numpy()
        bars = scores[owner] - np.array([TIE, 0.5 * TIE, 1.5 * TIE])
        ranks.append(len(scores) - np.searchsorted(np.sort(scores), bars))
    return np.array(ranks).T


def speed(*sizes):
    seconds, ranks = [], []
    for side in one_query_at_a_time, in_blocks:
        given, began = problem(*sizes), time.perf_counter()
        ranks.append(side(*given))
        seconds.append(time.perf_counter() - began)
        print(f"  {side.__name__.replace('_', ' '):<22}{seconds[-1]:8.2f} s", flush=True)
    (theirs, best, worst), ours = ranks[0], np.array(ranks[1])
    print(f"  {seconds[0] / seconds[1]:.1f} times as fast (target: 5)")
    same, hits = (ours == theirs).sum(), np.mean(ours == 1)
    print(f"  Identical ranks: {same} of {len(ours)}; top-1 {hits:.3f}")
    if wrong := ((ours < best) | (ours > worst)).sum():
        sys.exit(f"{wrong} ranks differ by more than rounding.")


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def evaluation_peak(storage, *sizes):
    task, model, batches = problem(*sizes)
    with torch.no_grad():
        task.evaluate(model, batches)
    return peak_megabytes()


def memory(images, captions, *rest):
    counts, peaks = (captions, 10 * captions), []
    for count in counts:
        peaks.append(isolated("retrieval", "evaluation_peak", images, count, *rest))
        print(f"  {count:>7,} captions: the process peaks at {peaks[-1]:.0f} MB", flush=True)
    print(f"  {peaks[1] / peaks[0]:.2f} times as much (target: flat)")


def batch_peak(storage, count, words, regions, width):
    encoded = [torch.randn(count, n, width, requires_grad=True) for n in (words, regions)]
    scores = WordToRegion()(encoded[0], torch.ones(count, words, dtype=torch.bool), encoded[1])
    F.cross_entropy(scores / 0.07, torch.arange(count)).backward()
    return peak_megabytes()


def batch(images, captions, regions, width):
    peak = isolated("retrieval", "batch_peak", 1024, 32, regions, width)
    print(f"  1,024 texts of 32 words, with backward: a peak of {peak:.0f} MB (target: 4,000)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in (speed, memory, batch)}
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    usual = {"images": 1000, "captions": 5000, "regions": 36, "width": 256}
    for name, size in usual.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    arguments = vars(parser.parse_args())
    names = arguments.pop("parts") or ["speed", "memory"]
    if set(names) - parts.keys() or arguments["captions"] < arguments["images"]:
        parser.error(f"Choose from {', '.join(parts)}, with a caption for each image at least.")
    print(", ".join(f"{name} {size}" for name, size in arguments.items()), end="; ")
    print(f"{torch.get_num_threads()} threads")
    # Memory first: a new process starts with its parent's peak.
    for name in sorted(names, key=lambda name: name == "speed"):
        print(name)
        parts[name](*arguments.values())
