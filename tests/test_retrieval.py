"""The retrieval task: its files, its loss, and its figures against a brute-force ranking."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image
from test_retrieval_scores import attended_scores, sorted_ranks
from toys import Regression

import raytrain
from raytrain.engine.nested import map_tensors
from raytrain.tasks.retrieval import Retrieval
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

ROOT = Path(__file__).parents[1]
THINGS = ["cat", "dog", "sea", "hat", "sun", "car", "pie", "owl"]
FORMS = ["{} {}", "a {} and a {}", "the {} by the old {}", "see {} with {}", "{}, #1 {} là"]
TINY = {"task.width": 32, "batch_size": 16}


def write(folder, split, count, seed=0):
    """Images of two things each among four regions, with five captions that name them."""
    rng = np.random.default_rng(seed)
    pairs = rng.permutation([(a, b) for a in range(8) for b in range(a)])[np.arange(count) % 28]
    features = rng.normal(0, 0.1, (count, 4, 8)).astype(np.float32)
    features[:, :2] += np.eye(8)[pairs]
    np.save(folder / f"{split}_ims.npy", features)
    np.save(folder / f"{split}_boxes.npy", rng.uniform(0, 640, (count, 4, 4)))
    captions = [form.format(THINGS[a], THINGS[b]) for a, b in pairs for form in FORMS]
    (folder / f"{split}_caps.txt").write_text("\n".join(captions) + "\n", "utf-8")
    return features, captions


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    for seed, (split, count) in enumerate({"train": 28, "dev": 20, "test": 57, "few": 2}.items()):
        write(folder, split, count, seed)
    return folder


@pytest.fixture
def data(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "data")


@pytest.fixture(scope="module")
def run(shared, tmp_path_factory):
    settings = {"steps": 60, "lr": 5e-3, "eval_every": 30, "metrics_every": 60, **TINY}
    place = {"workers": 0, "gpus_per_worker": 0, "storage": tmp_path_factory.mktemp("runs")}
    return raytrain.fit("retrieval", **{"task.data": shared}, **settings, **place)


def examples(data, split):
    pairs = Retrieval(data).dataset(split)
    return [pairs[index] for index in range(len(pairs))]


def test_it_learns(run):
    assert run.score == run.metrics["val/top1"] > 0.8  # chance is 0.05
    assert run.metrics["val/image_to_text_top1"] > 0.8


# "test" has captions that two or three images share, and two strips of texts. "few" is one batch.
@pytest.mark.parametrize(("split", "workers"), [("test", 0), ("few", 0), ("test", 3)])
def test_figures_and_matches_are_a_brute_force_rankings(run, request, monkeypatch, split, workers):
    task, model = raytrain.restore(run, gpus_per_worker=0)
    pairs = examples(task.data, split)
    texts, batch = [pair.text for pair in pairs], task.collate(pairs)
    with torch.no_grad():
        words = model.text_encoder(batch.tokens, batch.mask)
        regions = model.image_encoder(batch.features, batch.boxes)
    scores = attended_scores(words.double(), batch.mask, regions.double())
    right = torch.tensor([[t in texts[n : n + 5] for n in range(0, len(texts), 5)] for t in texts])
    of_texts, of_images = sorted_ranks(scores, right), sorted_ranks(scores.T, right.T)

    settings = {"split": split, "workers": workers, "gpus_per_worker": 0}
    if workers:
        request.getfixturevalue("cluster")
        # Two batches for three workers, with one image's captions in both.
        monkeypatch.setattr(run, "config", run.config.replace(batch_size=3 * 143))
    else:
        figures = raytrain.evaluate(run, **settings)
        for prefix, ranks in ("", of_texts), ("image_to_text_", of_images):
            for k in 1, 5, 10:
                assert figures[f"{split}/{prefix}top{k}"] == np.mean(np.array(ranks) <= k)

    table = pq.read_table(raytrain.predict(run, **settings, **{"task.matches": 3})).to_pydict()
    assert table["rank"] == of_texts + [rank if rank <= 10 else None for rank in of_images]
    assert table["query"] == texts + [str(n) for n in range(len(regions))]
    assert table["index"] == [*range(len(texts)), *range(len(regions))]
    assert (table["truth"][6], table["truth"][-1]) == (["1"], texts[-5:])
    for row, found in zip([*scores, *scores.T], table["scores"], strict=True):
        assert found == pytest.approx(row.sort(descending=True).values[:3].tolist(), abs=1e-5)
    assert [int(names[0]) for names in table["matches"][: len(texts)]] == scores.argmax(1).tolist()
    assert table["matches"][-1][0] == texts[scores[:, -1].argmax()]


def test_evaluation_encodes_everything_once_and_nan_scores_nothing(run):
    task, model = raytrain.restore(run, gpus_per_worker=0)
    pairs, counts = examples(task.data, "val"), {model.image_encoder: 0, model.text_encoder: 0}
    for encoder in counts:
        encoder.register_forward_hook(lambda m, _, out: counts.update({m: counts[m] + len(out)}))
    with torch.no_grad():
        model.image_encoder.boxes.bias.fill_(math.nan)
        figures = task.evaluate(model, (task.collate(pairs[n : n + 7]) for n in range(0, 100, 7)))
    assert list(counts.values()) == [20, 100]
    assert {(row["rank"], *row["matches"]) for row in figures.pop("predictions")} == {(None,)}
    assert set(figures.values()) == {0}


def test_right_pairs_are_no_negatives(shared):
    task, pairs = Retrieval(shared, width=32), examples(shared, "train")
    # Image 0 twice, image 1 with the words of image 0's first caption, and image 2.
    chosen = [pairs[0], pairs[1], pairs[5]._replace(text=pairs[0].text.upper()), pairs[10]]
    model = task.model().eval()
    encoded = task.encode(model, task.collate(chosen))
    logits = attended_scores(encoded["words"], encoded["mask"], encoded["regions"]) / 0.07
    images_for_text = [[0, 3], [1, 2, 3], [2, 3], [0, 1, 2, 3]]
    texts_for_image = [[0, 3], [1, 3], [1, 2, 3], [0, 1, 2, 3]]
    terms = [logits[n, rivals].logsumexp(0) for n, rivals in enumerate(images_for_text)]
    terms += [logits[rivals, n].logsumexp(0) for n, rivals in enumerate(texts_for_image)]
    expected = sum(terms) / 8 - logits.diagonal().mean()
    torch.testing.assert_close(task.contrast(model, encoded)["loss"], expected)


def test_micro_batches_change_nothing(fit, shared):
    task = Retrieval(shared, dropout=0)
    whole, split = (fit(task, steps=2, micro_batch_size=size, **TINY) for size in (None, 5))
    for name in "train/loss", "val/loss":
        assert split.metrics[name] == pytest.approx(whole.metrics[name], rel=1e-4)


def test_a_training_step_reads_no_value(shared):
    task = Retrieval(shared, width=32)
    batch = map_tensors(lambda t: t.to("meta"), task.collate(examples(shared, "train")[:8]))
    model = task.model().to("meta")  # whose tensors have no values to read
    task.loss(model, batch)["loss"].backward()
    assert all(p.grad is not None for p in model.parameters())


def test_scans_repeated_rows_are_one_image(data):
    plain = examples(data, "val")
    for name in "dev_ims.npy", "dev_boxes.npy":
        np.save(data / name, np.load(data / name).repeat(5, axis=0))
        repeated = examples(data, "val")
        assert [pair.image for pair in repeated] == [str(n // 5 * 5) for n in range(100)]
        torch.testing.assert_close([p.regions for p in repeated], [p.regions for p in plain])
    rows = np.load(data / "dev_ims.npy")
    rows[-1] += 1
    np.save(data / "dev_ims.npy", rows)
    assert len({pair.image for pair in examples(data, "val")}) == 100


def test_flat_features_and_named_sets(tmp_path):
    for split in "train", "val_near", "dev_far":
        np.save(tmp_path / f"{split}_ims.npy", np.arange(6, dtype=np.float16).reshape(2, 3))
        (tmp_path / f"{split}_caps.txt").write_text("one\ntwo")
    sets = Retrieval(tmp_path).dataset("val")
    text, image, (features, boxes) = sets["far"][1]
    assert (sorted(sets), text, image) == (["far", "near"], "two", "1")
    assert (features.tolist(), boxes) == ([[3, 4, 5]], None)
    assert len(Retrieval(tmp_path).dataset("dev_far")) == 2


@pytest.mark.parametrize(
    ("end", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), (" \n\n", "utf-16")]
)
def test_captions_as_people_save_them(data, end, encoding):
    _, captions = write(data, "dev", 2)
    captions[1] = "one\u2028caption\x0cstill"
    (data / "dev_caps.txt").write_bytes((end.join(captions) + 3 * end).encode(encoding))
    assert [pair.text for pair in examples(data, "val")] == captions


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("dev_caps.txt", "a\n" * 40, r"dev_caps.txt has 40 captions.*20 \(one each\) or 100"),
        ("dev_caps.txt", "a\n\n" + "a\n" * 98, "99 captions.*Line 2 is blank"),
        ("dev_caps.txt", "", "dev_caps.txt has 0 captions"),
        ("dev_caps.txt", "a\n" * 19 + "cat " * 600, r"line 20 has a caption of 602 tokens"),
        ("dev_caps.txt", None, "dev_ims.npy needs dev_caps.txt"),
        ("dev_ims.npy", None, "dev_caps.txt needs dev_ims.npy"),
        ("dev_ims.npy", np.ones((20, 4, 9)), "dev_ims.npy gives 9 features.*gave 8"),
        ("dev_ims.npy", np.ones((0, 4, 8)), r"dev_ims.npy has the shape \(0, 4, 8\)"),
        ("dev_ims.npy", np.ones((20, 4, 2, 4)), "dev_ims.npy has the shape"),
        ("dev_ims.npy", np.full((20, 4, 8), np.nan), "dev_ims.npy has NaN or infinity in row 0"),
        ("dev_ims.npy", np.array([{}] * 20), "Cannot read .*dev_ims.npy"),
        ("dev_ims.npy", np.array(["a"] * 20), "dev_ims.npy holds <U1"),
        ("dev_ims.npy", "", "Cannot read .*dev_ims.npy"),
        ("dev_boxes.npy", np.ones((20, 3, 4)), r"dev_boxes.npy has the shape.*\(20, 4, 4\)"),
        ("dev_boxes.npy", None, "dev_ims.npy has no file of boxes"),
        ("dev_ims_bbx.npy", np.ones((20, 4, 4)), "Both .* hold boxes"),
        ("val_ims.npy", np.ones((20, 4, 8)), r"Both dev_\* and val_\*"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_files_are_named(data, name, content, message):
    if content is None:
        (data / name).unlink()
    elif isinstance(content, str):
        (data / name).write_text(content)
    else:
        np.save(data / name, content)
    with pytest.raises(raytrain.InputError, match=message):
        examples(data, "val")


def test_long_captions_are_cut_only_if_asked(data):
    (data / "dev_caps.txt").write_text("a\n" * 19 + "cat " * 600)
    task = Retrieval(data, max_length=9)
    batch = task.collate(task.dataset("val").__getitems__([0, 19]))
    assert batch.mask.sum(dim=1).tolist() == [3, 9]


def test_plain_images_become_patches(fit, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 4, 4, 3), dtype=np.uint8)
    for split in "train", "val":
        (tmp_path / split).mkdir()
        for n, image in enumerate(pixels):
            Image.fromarray(image).save(tmp_path / split / f"{n}.png")
        rows = [(0, ["a", "b"]), (1, "c"), (2, "d"), (0, "e")]
        lines = [json.dumps({"file_name": f"{n}.png", "caption": text}) for n, text in rows]
        (tmp_path / split / "metadata.jsonl").write_text("\n".join(lines))
    settings = {"task.data": tmp_path, "task.image_size": 4, "task.grid": 2, **TINY}
    run = fit("retrieval", steps=1, precision="bf16", **settings)
    assert run.metrics["val/top5"] == run.metrics["val/image_to_text_top5"] == 1

    pairs = Retrieval(tmp_path, image_size=4, grid=2).dataset("val")
    assert (pairs.texts, pairs.owners) == (list("abcde"), [0, 0, 1, 2, 0])
    features, boxes = pairs[2].regions
    top_right = pixels[1, :2, 2:].transpose(2, 0, 1).flatten() / 127.5 - 1
    assert features[1].tolist() == pytest.approx(top_right, abs=1e-6)
    assert boxes[1].tolist() == [0.5, 0, 1, 0.5]

    (tmp_path / "val/metadata.jsonl").write_text(f'{lines[0]}\n{{"file_name": "1.png"}}')
    with pytest.raises(raytrain.InputError, match="line 2 has no caption"):
        Retrieval(tmp_path).dataset("val")


@pytest.mark.parametrize("rate", [0, 1e-5])
def test_a_pretrained_text_encoder_has_its_own_rate(fit, shared, tmp_path, rate):
    tokenizer = tokenizer_for(learn_vocabulary(THINGS * 2))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(tokenizer), intermediate_size=8, **sizes)
    bert = transformers.BertModel(config)
    for part in bert, tokenizer:
        part.save_pretrained(tmp_path / "bert")
    task = Retrieval(shared, model=str(tmp_path / "bert"), encoder_lr=rate)
    weights = fit(task, steps=1, warmup_steps=0, schedule="constant", **TINY).weights()
    moved = weights["text_encoder.network.embeddings.LayerNorm.bias"].abs().max()
    assert moved.item() == pytest.approx(rate, rel=0.01)  # Adam's first step is its rate


def test_the_documented_subclass_learns(fit, shared):
    code = (ROOT / "docs/retrieval.md").read_text().split("```python\n")[1].split("```")[0]
    namespace = {"__name__": "mine"}
    exec(code, namespace)
    run = fit(namespace["MyRetrieval"](shared), steps=60, lr=0.02, eval_every=60, **TINY)
    assert run.score > 0.5


def test_predict_says_when_evaluate_gives_no_rows(fit):
    class Counted(Regression):
        def evaluate(self, model, batches):
            return {"predictions": torch.tensor(3)}

    run = fit(Counted(), steps=1)
    assert run.metrics["val/predictions"] == 3
    with pytest.raises(raytrain.InputError, match="returns a list under 'predictions'"):
        raytrain.predict(run, Counted, split="val", workers=0)
