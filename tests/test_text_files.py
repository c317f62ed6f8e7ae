"""Splits, tables, labels and the vocabulary, from files as people save them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain import InputError
from raytrain.tasks.extras import require
from raytrain.tasks.labels import Labels, label_name
from raytrain.tasks.records import SUFFIXES, read_records
from raytrain.tasks.splits import load_split
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

ROWS = [{"text": "café; 你好, да", "label": "007"}, {"text": "b", "label": "NA"}]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"café; 你好, да",007\nb,NA'),
        ("a.CSV", '\ufeff\r\ntext; label\r\n"café; 你好, да";007\r\n;\r\n\r\nb;NA\r\n'),
        ("a.tsv", "text\tlabel\ncafé; 你好, да\t007\nb\tNA\n".encode("utf-16")),
        (
            "a.jsonl",
            '\ufeff{"text":"café; 你好, да","label":"007"}\r\n\r\n{"text":"b","label":"NA"}',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read_records(saved(tmp_path, name, content)).rows == ROWS


def test_the_very_name_goes_before_one_in_another_case(tmp_path):
    records = read_records(saved(tmp_path, "a.csv", "Text,text,Caption,words\na,b,c,d"))
    assert [records.texts(name) for name in ("Text", "text", "caption")] == [["a"], ["b"], ["c"]]
    assert records.heading("caption", "words") == "words"


def test_parquet_names_its_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist([*ROWS, {"label": "x"}]), tmp_path / "a.parquet")
    records = read_records(tmp_path / "a.parquet")
    assert records.rows[:2] == ROWS
    with pytest.raises(InputError, match="row 3: column 'text' has no value"):
        records.texts("text")


@pytest.mark.parametrize(
    ("body", "texts"),
    [('"a\t1\nb\t0\nc"\t1', ['"a', "b", 'c"']), ('"a ""b""\nc"\t1', ['a "b"\nc'])],
)
def test_tsv_is_read_with_or_without_quoting(tmp_path, body, texts):
    assert read_records(saved(tmp_path, "a.tsv", f"text\tlabel\n{body}")).texts("text") == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",1\n\nc,d,1', "a.csv, line 5 has 3 fields"),
        ("a.csv", 'text,label\na,1\n"b,1\nc,0', "line 3 cannot be read"),
        ("a.csv", "text,label\na,1\né,0".encode("latin-1"), "line 3 is not valid UTF-8"),
        ("a.csv", "review,label\na,1", "no column 'text'. Its columns: 'review', 'label'"),
        ("a.csv", "Text,TEXT\na,b", "no column 'text'. Its columns: 'Text', 'TEXT'"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        ("a.parquet", "text", "cannot be read as Parquet"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_records(saved(tmp_path, name, content)).texts("text")


def test_splits_are_found_by_any_usual_name(tmp_path):
    def names(split, data=tmp_path):
        return load_split(data, split, lambda path: path.name, SUFFIXES)

    for name in ("Train.CSV", ".DS_Store", "._train.csv", "train.txt", "values.csv"):
        saved(tmp_path, name, "")
    assert (names("train"), names("val")) == ("Train.CSV", None)
    with pytest.raises(InputError, match=r"no test split.*Train\.CSV"):
        names("test")
    assert names("test", tmp_path / "values.csv") == "values.csv"
    saved(tmp_path, "dev.tsv", "")
    assert names("val") == "dev.tsv"
    saved(tmp_path, "valid_News.csv", "")
    assert names("val") == {"val": "dev.tsv", "news": "valid_News.csv"}
    saved(tmp_path, "val.csv", "")
    with pytest.raises(InputError, match=r"Both .*dev\.tsv and .*val\.csv"):
        names("val")


def test_labels_are_the_same_from_any_format():
    labels = Labels.learn(label_name(value, "") for value in (10, "2 ", 1.0, "1", "NA"))
    assert labels.names == ["1", "2", "10", "NA"]


def test_the_vocabulary_is_repeatable_and_loses_nothing():
    texts = ["the cat sat", "the hat, the mat", "naïve 猫"] * 3
    assert learn_vocabulary(texts) == learn_vocabulary(texts[::-1])
    tokenizer, unseen = tokenizer_for(learn_vocabulary(texts)), "Привет <s> 🙂 , the end"
    assert tokenizer.decode(tokenizer(unseen)["input_ids"], skip_special_tokens=True) == unseen


def test_a_missing_package_gets_its_command():
    with pytest.raises(InputError, match=r"Run: pip install not_there$"):
        require("This task", "numpy", "not_there")
