"""`evaluate` and `predict` on the built-in tasks, with data as people keep it."""

import contextlib
import json
from pathlib import Path

import pytest
from PIL import Image

import raytrain
from raytrain.tasks.labels import Labels, label_name
from raytrain.tasks.records import read_records
from raytrain.tasks.text import TextClassification

ROWS = "text,label\ngood film,yes\nbad film,no\ngood,yes\n"
SMALL = {"task.model": "small", "steps": 2, "batch_size": 2}


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / ".".join(name.rsplit("_", 1))).write_text(text, "utf-8")
    return folder


def images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / name)
    return folder


def predicted(run, tmp_path, **settings):
    out = raytrain.predict(run, out=tmp_path / "out.jsonl", workers=0, **settings)
    rows = [json.loads(line) for line in Path(out).read_text("utf-8").splitlines()]
    Path(out).unlink()
    return rows


def test_a_text_run_is_scored_on_its_own_data_from_anywhere(fit, tmp_path):
    wrong = ROWS.replace("yes", "?").replace("no", "yes").replace("?", "no")
    write(tmp_path / "here/data", train_csv=ROWS, val_csv=ROWS, test_csv=ROWS, test_old_csv=wrong)
    write(tmp_path / "there/data", test_csv=wrong)
    with contextlib.chdir(tmp_path / "here"):
        run = fit("text-classification", **SMALL, **{"task.data": "data"})
    with contextlib.chdir(tmp_path / "there"):
        assert raytrain.evaluate(run, workers=0)["test/accuracy"] == run.score

    other = write(tmp_path, new_csv="text,label\ngood,-1\n\nbad,\n") / "new.csv"
    rows = predicted(run, tmp_path, **{"task.data": other})
    assert [(row["text"], row["line"]) for row in rows] == [("good", 2), ("bad", 4)]
    with pytest.raises(raytrain.InputError, match=r"new\.csv, line"):
        raytrain.evaluate(run, workers=0, **{"task.data": other})
    with pytest.raises(raytrain.InputError, match=r"write task\.data="):
        raytrain.predict(run, str(other), workers=0)


def test_an_added_loss_term_is_not_left_out_in_silence(fit, tmp_path):
    task = TextClassification(write(tmp_path, train_csv=ROWS, val_csv=ROWS), model="small")
    task.add_loss_term("z", lambda model, batch, output: output.logits.square())
    run = fit(task, steps=2, batch_size=2, eval_every=2)
    with pytest.raises(raytrain.InputError, match="added term 'z'"):
        raytrain.evaluate(run, split="val", workers=0)
    scores = raytrain.evaluate(run, task, split="val", workers=0)
    assert scores["val/loss"] == pytest.approx(run.metrics["val/loss"])
    assert len(predicted(run, tmp_path, split="val")) == 3


def test_every_image_is_predicted(fit, tmp_path):
    names = [f"{label}/{n}.png" for label in ("bus", "train") for n in range(2)]
    for split in ("train", "val", "test"):
        images(tmp_path / "data" / split, *names)
    settings = {"task.data": tmp_path / "data", "task.val_batches": 1}
    run = fit("image-classification", **SMALL, **settings)

    def files(folder, **settings):
        rows = predicted(run, tmp_path, **settings)
        return [Path(row["file"]).relative_to(folder).as_posix() for row in rows]

    assert files(tmp_path / "data/val", split="val") == names
    assert files(tmp_path / "data/test", **{"task.data": tmp_path / "data/test"}) == names
    loose = write(images(tmp_path / "loose", "a.png", "test_shots/b.png"), test_notes_csv="x\n1\n")
    assert files(loose, **{"task.data": loose}) == ["a.png", "test_shots/b.png"]

    table = write(loose, list_csv="file_name,class\na.png,bus\n") / "list.csv"
    with pytest.raises(raytrain.InputError, match="columns: 'file_name', 'class'"):
        raytrain.evaluate(run, workers=0, **{"task.data": table})
    write(tmp_path / "data/train/car", a_cr2="")
    with pytest.raises(raytrain.InputError, match="car looks like a class"):
        fit("image-classification", **SMALL, **settings)


def test_stray_quotes_and_a_trailing_tab_lose_no_row(tmp_path):
    write(tmp_path, a_tsv='text\tlabel\n"so\ta\nbig\tb\t\nit is 5"\ta\n')
    assert read_records(tmp_path / "a.tsv").texts("text") == ['"so', "big", 'it is 5"']


def test_what_is_not_a_text_or_not_one_label_is_named(fit, tmp_path):
    write(tmp_path, a_jsonl='{"text": "cut \\ud83d"}\n', train_csv="source,target\na,b\nc,\n")
    with pytest.raises(raytrain.InputError, match=r"line 1.*half of a character"):
        read_records(tmp_path / "a.jsonl").texts("text")
    with pytest.raises(raytrain.InputError, match="line 3: the target has no value"):
        fit("seq2seq", **SMALL, **{"task.data": tmp_path})
    with pytest.raises(raytrain.InputError, match=r"both the labels '1' and '1\.0'"):
        Labels.learn(["0", "1", "1.0"])
    assert label_name("cafe\u0301", "") == "caf\u00e9"
