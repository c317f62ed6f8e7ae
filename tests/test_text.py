"""The text tasks, against transformers' own loss, scikit-learn and sacrebleu."""

import csv
import json
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import sacrebleu
import torch
from sklearn.metrics import accuracy_score, f1_score
from toys import values
from transformers import BertTokenizer

import raytrain
from raytrain import InputError
from raytrain.cli.summaries import describe_run
from raytrain.recipe.arguments import make_task
from raytrain.tasks.text import Seq2Seq, TextClassification, TokenClassification
from raytrain.tasks.text.scores import entity_f1, word_error_rate

SMALL = {"model": "small", "width": 32, "layers": 1, "dropout": 0.0}
TAGS = {"red": "colour", "grün": "colour", "猫": "animal", "dog": "animal", "and": "-100"}
SIZES = {"train": 16, "val_a": 7, "val_b": 5}
KINDS = [TextClassification, TokenClassification, Seq2Seq]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def prepare(kind, folder):
    """A task on texts of very uneven length, and its rows by split."""
    rng, rows = random.Random(0), {}
    for split, size in SIZES.items():
        texts = [rng.choices(list(TAGS), k=rng.choice([1, 2, 5, 40])) for _ in range(size)]
        rows[split] = [
            {
                "text": " ".join(words),
                "label": [TAGS[w] for w in words]
                if kind is TokenClassification
                else TAGS[words[0]],
                "source": " ".join(words),
                "target": " ".join(words[:6]),
            }
            for words in texts
        ]
        write(folder / f"{split}.jsonl", rows[split])
    return kind(folder, **SMALL, **({"max_new_tokens": 8} if kind is Seq2Seq else {})), rows


def whole_batch(task, rows):
    """The model's arguments for all these rows, by the tokenizer's own padding."""
    tokenizer, options = task.tokenizer, {"padding": True, "return_tensors": "pt"}
    numbers = {"animal": 0, "colour": 1, "-100": -100}
    if isinstance(task, TokenClassification):
        batch = tokenizer([r["text"].split() for r in rows], is_split_into_words=True, **options)
        labels = torch.full_like(batch["input_ids"], -100)
        for i, row in enumerate(rows):
            for word, tag in enumerate(row["label"]):
                labels[i, batch.word_to_tokens(i, word).start] = numbers[tag]
        return {**batch, "labels": labels}
    if isinstance(task, Seq2Seq):
        targets = tokenizer([row["target"] for row in rows], **options)
        labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    else:
        labels = torch.tensor([numbers[row["label"]] for row in rows])
    return {**tokenizer([row["text"] for row in rows], **options), "labels": labels}


@torch.no_grad()
def expected_figures(task, model, rows):
    """The loss, then the headline, then others."""
    batch = whole_batch(task, rows)
    output, labels = model(**batch), batch.pop("labels")
    if isinstance(task, Seq2Seq):
        written = model.generate(**batch, max_new_tokens=8)
        texts = [t.strip() for t in task.tokenizer.batch_decode(written, skip_special_tokens=True)]
        targets = [row["target"] for row in rows]
        figures = {
            "chrf": sacrebleu.corpus_chrf(texts, [targets]).score,
            "bleu": sacrebleu.corpus_bleu(texts, [targets]).score,
            "exact_match": accuracy_score(targets, texts),
        }
    else:
        pair = labels[labels != -100], output.logits.argmax(-1)[labels != -100]
        figures = {"accuracy": accuracy_score(*pair), "macro_f1": f1_score(*pair, average="macro")}
    return {"loss": output.loss.item(), **figures}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_metrics_equal_those_of_the_whole_batch(fit, tmp_path, kind, workers):
    task, rows = prepare(kind, tmp_path)
    steps = 20 if kind is Seq2Seq else 3
    run = fit(task, workers, steps=steps, batch_size=16, lr=0.01, log_every=1, eval_every=steps)

    torch.manual_seed(0)
    model = task.model()
    first = model(**whole_batch(task, rows["train"])).loss
    first.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert values(run, "train/loss")[0] == pytest.approx(first.item(), rel=1e-4)
    assert values(run, "train/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-3)

    model.load_state_dict(run.weights("last"))
    headlines = []
    for name in "ab":
        expected = expected_figures(task, model.eval(), rows[f"val_{name}"])
        actual = {key: run.metrics[f"val/{name}/{key}"] for key in expected}
        assert actual == pytest.approx(expected, rel=1e-4)
        headlines.append(list(expected.values())[1])
    assert run.metrics["val/mean"] == pytest.approx(sum(headlines) / 2)
    assert run.metrics["val/mean"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_state_predicts_without_training_data_or_labels(tmp_path, kind):
    trained, _ = prepare(kind, tmp_path)
    write(tmp_path / "new.jsonl", [{"text": t, "source": t} for t in ("red unheard-of dog", "猫")])
    task = make_task(trained, {"data": tmp_path / "new.jsonl"})
    task.setup()
    task.load_state_dict(trained.state_dict())
    model, batch = task.model().eval(), task.collate(task.dataset("test"))
    columns = json.loads(json.dumps(task.predict(model, batch)))
    assert len(columns["prediction"]) == 2
    assert "label" not in columns
    if kind is TokenClassification:
        assert [len(tags) for tags in columns["prediction"]] == [3, 1]
    with pytest.raises(InputError, match=r"needs labels.*Its columns: 'text', 'source'"):
        task.loss(model, batch)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_in_a_folder_is_fine_tuned(fit, tmp_path, kind):
    small, _ = prepare(kind, tmp_path)
    for part in (small.model(), small.tokenizer):
        part.save_pretrained(tmp_path / "saved")
    task = make_task(small, {"model": str(tmp_path / "saved")})
    run = fit(task, steps=1, batch_size=4)
    assert run.config.lr == kind.fine_tuning_lr
    assert "vocabulary" not in task.state_dict()


def test_a_run_does_not_continue_on_other_labels(fit, tmp_path):
    task, _ = prepare(TextClassification, tmp_path)
    settings = {"name": "same", "batch_size": 4, "schedule": "constant", "warmup_steps": 0}
    fit(task, steps=1, **settings)
    for path in tmp_path.glob("*.jsonl"):
        path.write_text(path.read_text().replace("animal", "pet"))
    with pytest.raises(InputError, match="no longer gives the labels"):
        fit(TextClassification(tmp_path, **SMALL), steps=2, **settings)


def test_loss_terms_are_scaled_logged_and_belong_to_one_task(fit, tmp_path):
    task, _ = prepare(TextClassification, tmp_path)
    task.add_loss_term("size", lambda model, batch, output: model.classifier.weight.norm())
    metrics = fit(task, steps=1, batch_size=4, **{"task.layers": 2}).metrics
    total = metrics["train/model_loss"] + 0.001 * metrics["train/size"]
    assert metrics["train/loss"] == pytest.approx(total)
    assert "train/size" not in fit(TextClassification(tmp_path, **SMALL), steps=1).metrics


def test_a_subclass_brings_its_decoding_metric_and_defaults(fit, tmp_path):
    class Own(TextClassification):
        defaults = {"epochs": 1, "minimize": "val/mean"}  # noqa: RUF012

        def decode(self, number):
            return 1

        def decode_label(self, label):
            return len(label)

        def score(self, predictions, labels):
            return {"gap": max(labels) - min(predictions)}

    prepare(TextClassification, tmp_path)
    run = fit(Own(tmp_path, **SMALL), batch_size=8)
    assert (run.step, run.score, run.config.lr) == (2, 5, 1e-3)


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (TextClassification, {"text": "a", "label": "bird"}, "line 1 has the label 'bird'"),
        (TextClassification, {"text": "a " * 600}, "line 1: column 'text' has .*task.truncate"),
        (TokenClassification, {"text": "a b", "label": "animal"}, "2 words but 1 labels"),
        (Seq2Seq, {"input": "a"}, "no column 'source'.*'input'.*task.source_column"),
    ],
)
def test_bad_rows_are_named(tmp_path, kind, row, message):
    task, _ = prepare(kind, tmp_path)
    write(tmp_path / "val_a.jsonl", [row])
    with pytest.raises(InputError, match=message):
        task.dataset("val")


@pytest.mark.parametrize("kind", KINDS)
def test_headings_in_another_case_give_the_same_examples(tmp_path, kind):
    task, rows = prepare(kind, tmp_path)
    used = task.questions[0], task.answers[0]
    read = []
    for spelling in (str.lower, str.title):
        write(tmp_path / "test.jsonl", [{spelling(k): r[k] for k in used} for r in rows["val_a"]])
        read.append(task.dataset("test"))
    assert read[0] == read[1]
    assert "unlabelled" not in task.collate(read[1])


def test_characters_that_the_tokenizer_does_not_know_are_pointed_out(tmp_path, caplog):
    task, _ = prepare(TextClassification, tmp_path)
    task.tokenizer = BertTokenizer({"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "dog": 4})
    write(tmp_path / "test.jsonl", [{"text": "dog"}, {"text": "dog 猫"}])
    task.dataset("test")
    assert re.search(r"line 2.*only as \[UNK\] \(such rows: 1 of 2", caplog.text)


def sheet(path, rows):
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Id", "text", "label"), *rows])
    return path


def test_one_file_is_split_by_class_and_its_training_rows_are_never_scored(fit, tmp_path):
    rows = [(f"#{i}", f"red,\n{i % 50}", "rare" if i % 50 < 10 else "usual") for i in range(100)]
    task = TextClassification(sheet(tmp_path / "a.csv", rows), **SMALL)
    train, val = ([example.row for example in task.dataset(split)] for split in ("train", "val"))
    assert Counter(row["label"] for row in val) == {"rare": 2, "usual": 8}
    assert len(train) == 90
    assert not {row["text"] for row in train} & {row["text"] for row in val}
    shuffled = TextClassification(sheet(tmp_path / "b.csv", rows[::-1]), **SMALL)
    assert {e.row["Id"] for e in shuffled.dataset("val")} == {row["Id"] for row in val}

    run = fit(task, steps=1)
    assert f"With it: val/loss={run.metrics['val/loss']:.4g}  val/accuracy=" in describe_run(run)
    assert raytrain.evaluate(run, split="val", workers=0)["val/mean"] == run.score
    with pytest.raises(InputError, match=r"the file that the run trained on.*split=val"):
        raytrain.evaluate(run, workers=0)
    new = {"task.data": sheet(tmp_path / "new.csv", [("007", "猫", "rare")]), "workers": 0}
    assert "test/accuracy" in raytrain.evaluate(run, **new)
    with open(raytrain.predict(run, out=tmp_path / "out.csv", **new), encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)
    assert (row["Id"], row["text"], row["line"]) == ("007", "猫", "2")
    assert fit(shuffled, steps=1, init_from=run.path).step == 1

    sheet(tmp_path / "a.csv", [("#0", "red,\n1", "rare"), *rows[1:]])  # one text is edited
    with pytest.raises(InputError, match="not the file that this run split"):
        raytrain.evaluate(run, split="val", workers=0)
    with pytest.raises(InputError, match="not the file that this run split"):
        fit(TextClassification(tmp_path / "a.csv", **SMALL), steps=1, name=run.config.name)


def test_slips_in_a_spreadsheet_are_pointed_out(tmp_path):
    labels = ["Positive"] * 3 + ["Negative"] * 3 + ["positive", "positive", "Negatve", "Other"]
    sheet(tmp_path / "train.csv", [(i, "ab"[: i % 3], label) for i, label in enumerate(labels)])
    sheet(tmp_path / "val.csv", [(0, "new", "Other"), (1, "a", "Other")])
    said = "\n".join(raytrain.check(TextClassification(tmp_path, **SMALL)).warnings)
    assert said.count("are two classes") == 2
    for words in ("'positive' (2) and 'Positive' (3)", "'Negatve' (1) and 'Negative' (3)"):
        assert words in said
    assert "line 2: column 'text' is blank (such rows: 4 of 10)" in said
    assert "line 3: column 'text' is in the training split too (such rows: 1 of 2)" in said
    sheet(tmp_path / "val.csv", [(0, "a", "Other"), (1, "b", ""), (2, "c", " ")])
    with pytest.raises(InputError, match=r"line 3: .* \(such rows: 2 of 3\).*-100"):
        TextClassification(tmp_path, **SMALL).dataset("val")


def test_truncation_is_done_when_asked(tmp_path):
    task = make_task(prepare(Seq2Seq, tmp_path)[0], {"max_length": 4, "truncate": True})
    assert max(task.lengths(task.dataset("train"))) == 8


@pytest.mark.parametrize("cell", ["it's red", "[\"it's\", 'red']", "[\"it's\" 'red']"])
def test_words_in_one_cell(tmp_path, cell):
    task, _ = prepare(TokenClassification, tmp_path)
    write(tmp_path / "test.jsonl", [{"text": cell}])
    assert task.dataset("test")[0].row["words"] == ["it's", "red"]


def test_scores_by_hand():
    true = [["B-A", "I-A", "B-A", "O", "S-B"], ["I-B"]]
    predicted = [["B-A", "I-A", "I-A", "O", "S-B"], ["B-B"]]
    assert entity_f1(predicted, true) == pytest.approx(2 * 2 / (3 + 4))
    assert word_error_rate(["a x c d", ""], ["a b c", "e f"]) == pytest.approx(4 / 5)


def test_the_example_files_construct_their_tasks_without_transformers():
    code = """if True:
        import sys, tomllib
        from raytrain import Config
        from raytrain.recipe.arguments import make_task
        for name in ("text-classification", "token-classification", "seq2seq"):
            settings = tomllib.load(open(f"{name}.toml", "rb"))
            task = settings.pop("task")
            make_task(task.pop("class"), task | {"data": "anywhere"}), Config(**settings)
        make_task("pronunciation.py", {"data": "anywhere"})
        assert "transformers" not in sys.modules
    """
    examples = Path(__file__).parents[1] / "examples"
    subprocess.run([sys.executable, "-c", code], cwd=examples, check=True)
