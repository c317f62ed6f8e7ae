"""Images and their listings, as people save them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import raytrain
from raytrain.tasks import extras
from raytrain.tasks.images import Captioning, ImageClassification
from raytrain.tasks.images.pixels import read_pixels


def write(root, files):
    """None stands for an image, and a dict for JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (5, 7), "red").save(path, "PNG")
        else:
            path.write_bytes(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )


def read(cls, root, files, split="train", **settings):
    write(root, files)
    return cls(root, model="small", **settings).dataset(split)


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("L", (4, 6), 77), "a.PNG", {}, (77, 77, 77)),
        (Image.new("1", (4, 6), 1), "a.bmp", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 6), 100 * 257), "a.png", {}, (100, 100, 100)),
        (Image.new("F", (4, 6), 0.2), "a.tif", {}, (51, 51, 51)),
        (palette(), "a.gif", {}, (10, 200, 30)),
        (palette(), "a.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (4, 6), (0, 0, 255, 51)), "a.png", {}, (204, 204, 255)),
        (Image.new("LA", (4, 6), (0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 6), (255, 0, 0, 0)), "a.JPG", {}, (0, 255, 255)),
    ],
)
def test_any_mode_gives_the_colour_that_a_viewer_shows(tmp_path, image, name, options, colour):
    image.save(tmp_path / name, **options)
    pixels = read_pixels(tmp_path / name, 3, "")
    assert pixels.shape == (3, 3, 3)
    assert pixels[:, 1, 1].tolist() == pytest.approx(colour, abs=1)


def test_an_image_is_turned_as_its_exif_says(tmp_path):
    stored, exif = np.arange(16, dtype=np.uint8).reshape(4, 4), Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(stored).save(tmp_path / "a.png", exif=exif)
    assert read_pixels(tmp_path / "a.png", 4, "")[0].tolist() == np.rot90(stored, -1).tolist()


def coco(*names):
    notes = [(7, "un café"), (3, "猫"), (7, "a cup")]
    return {
        "images": [{"id": id, "file_name": name} for id, name in zip((7, 3), names, strict=True)],
        "annotations": [{"image_id": id, "caption": caption} for id, caption in notes],
    }


ROWS = "file_name,text\né.png,un café\nb.PNG,猫\né.png,a cup\n"
CAPTION_LAYOUTS = {
    "excel": (
        "{}",
        {"{}/Metadata.CSV": "\ufeff" + ROWS.replace(",", ";").replace("\n", "\r\n\r\n")},
    ),
    "jsonl": (
        "{}",
        {
            "{}/metadata.jsonl": '{"image": "é.png", "caption": ["un café", "a cup"]}\n\n'
            '{"image": "b.PNG", "caption": "猫"}'
        },
    ),
    "table beside its folder": ("{}", {"{}.csv": ROWS}),
    "capitals": ("{}", {"{}.csv": ROWS.replace("file_name,text", "Image,CAPTION")}),
    "table and shared images": ("images", {"{}.csv": ROWS}),
    "coco": ("{}2017", {"annotations/captions_{}2017.json": coco("é.png", "b.PNG")}),
    "coco in a folder": ("{}", {"{}/_annotations.coco.json": coco("é.png", "b.PNG")}),
    "magma": (
        "{}/images",
        {
            "{}/image_data/0/2.json": {
                "image_path": "images/é.png",
                "captions": ["un café", "a cup"],
            },
            "{}/image_data/0/10.json": {"image_path": "images/b.PNG", "captions": ["猫"]},
            "{}/image_data/0/.DS_Store": "",
        },
    ),
}


@pytest.mark.parametrize("layout", CAPTION_LAYOUTS)
def test_every_layout_gives_the_same_captions(tmp_path, layout):
    folder, lists = CAPTION_LAYOUTS[layout]
    files = lists | {f"{folder}/é.png": None, f"{folder}/b.PNG": None, ".DS_Store": ""}
    files = {name.format(s): content for name, content in files.items() for s in ("train", "dev")}
    assert sorted(e.texts for e in read(Captioning, tmp_path, files)) == [
        ["a cup"],
        ["un café"],
        ["猫"],
    ]
    assert [(e.file.name, e.texts) for e in read(Captioning, tmp_path, {}, "val")] == [
        ("é.png", ["un café", "a cup"]),
        ("b.PNG", ["猫"]),
    ]


CLASSES = {"train/cat/a.png": None, "train/bär/deep/b.JPEG": None}


def test_class_folders_pass_over_stray_files_and_name_their_sets(tmp_path):
    strays = ["cat/.DS_Store", "cat/._a.png", "cat/Thumbs.db", "notes.txt", "__MACOSX/a.png"]
    files = CLASSES | {f"train/{name}": "x" for name in strays}
    assert [e.label for e in read(ImageClassification, tmp_path, files)] == ["bär", "cat"]
    files = {"valid/cat/a.png": None, "val_night/bär/a.png": None}
    assert list(read(ImageClassification, tmp_path, files, "val")) == ["val", "night"]


def test_magma_gives_a_text_and_a_label_from_its_metadata(tmp_path):
    files = {
        f"train/image_data/0/{n}.json": {
            "image_path": "a.png",
            "captions": ["is it red?"],
            "metadata": {"answer": n},
        }
        for n in (0, 1)
    }
    found = read(
        ImageClassification, tmp_path, files | {"train/a.png": None}, label_column="answer"
    )
    assert [(e.texts, e.label) for e in found] == [(["is it red?"], "0"), (["is it red?"], "1")]


def test_the_first_batches_of_class_folders_hold_every_class(tmp_path):
    write(tmp_path, CLASSES | {f"val/{c}/{n}.png": None for c in ("bär", "cat") for n in range(5)})
    task = ImageClassification(tmp_path, model="small", val_batches=2)
    task.config = raytrain.Config(batch_size=2)
    assert [e.label for e in task.dataset("val")] == ["bär", "cat", "bär", "cat"]


def test_classification_reads_headings_in_any_case(tmp_path):
    files = {"train/a.png": None, "train/b.png": None}
    files["train.csv"] = "File_Name,Text,LABEL\na.png,purr,cat\nb.png,woof,dog"
    examples = read(ImageClassification, tmp_path, files)
    assert [(list(e.texts), e.label) for e in examples] == [(["purr"], "cat"), (["woof"], "dog")]


def listed(rows, name="metadata.csv"):
    return {"train/a.png": None, "train/bad.png": "not an image", f"train/{name}": rows}


@pytest.mark.parametrize(
    ("cls", "files", "message"),
    [
        (Captioning, listed("file_name,words\na.png,x"), "no column 'text'.*'file_name', 'words'"),
        (Captioning, listed("id,text\na.png,x"), "'id', 'text'.*task.image_column"),
        (Captioning, listed("file_name,text\n\nno.png,x"), r"csv, line 3 names .*no\.png"),
        (Captioning, listed("file_name,text\na.png,x\nbad.png,y"), r"bad\.png, named in .*line 3"),
        (Captioning, listed("file_name,text\na.png,x\na.png,"), "line 3 has no caption"),
        (Captioning, listed("file_name,text\na.png, "), "line 2 has a blank caption"),
        (Captioning, listed('{"file_name": "a.png"}\n{', "metadata.jsonl"), "line 2 is not JSON"),
        (Captioning, listed("{\n\n?", "captions.json"), r"captions\.json, line 3 is not JSON"),
        (Captioning, listed({"x": 1}, "image_data/0/0.json"), r"0\.json has no 'image_path'.*'x'"),
        (
            Captioning,
            listed(coco("a.png", "a.png") | {"images": []}, "coco.json"),
            r"annotations\[0\]: no image has the id 7",
        ),
        (Captioning, listed("", "coco.json") | listed(""), "Both .* list the images"),
        (Captioning, CLASSES, "has images but no captions"),
        (Captioning, {"a.png": None}, "has no train split"),
        (ImageClassification, {"train/notes.txt": ""}, "has no images"),
        (ImageClassification, listed("file_name,kind\na.png,x"), "'kind'.*task.label_column"),
        (ImageClassification, CLASSES | {"train/loose.png": None}, r"loose\.png has no label"),
        (ImageClassification, CLASSES | {"train/cat/z.heic": "x"}, r"Cannot read .*z\.heic"),
        (ImageClassification, CLASSES | {"val/emu/a.png": None}, r"a\.png has the label 'emu'"),
    ],
)
def test_bad_data_is_named(tmp_path, cls, files, message):
    with pytest.raises(raytrain.InputError, match=message):
        [list(read(cls, tmp_path, files, split)) for split in ("train", "val")]


def test_a_truncated_image_is_an_error(tmp_path):
    Image.effect_noise((64, 64), 50).save(file := tmp_path / "a.jpg")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(raytrain.InputError, match=r"a\.jpg.*truncated"):
        read_pixels(file, 8, str(file))


def test_other_splits_are_not_taken_for_a_missing_test_split(tmp_path):
    with pytest.raises(raytrain.InputError, match="has no test split"):
        read(ImageClassification, tmp_path, CLASSES, "test")


def test_a_language_model_is_not_ignored_for_want_of_text(tmp_path):
    write(tmp_path, CLASSES)
    with pytest.raises(raytrain.InputError, match=r"task\.encoder"):
        ImageClassification(tmp_path, model="microsoft/resnet-50").dataset("train")


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(raytrain.InputError, match="pip install pillow transformers sacrebleu"):
        Captioning("anywhere")


def test_constructing_a_task_imports_no_extra():
    code = (
        "import sys; from raytrain.tasks.images import *;"
        "Captioning('x'); ImageClassification('x');"
        "assert not {'PIL', 'sacrebleu', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
