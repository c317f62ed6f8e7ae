"""The image tasks against independent computations. The pretrained models are made here."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
import transformers
from PIL import Image
from sklearn.metrics import accuracy_score, log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain
from raytrain.tasks.images import Captioning, ImageClassification
from raytrain.tasks.vocabulary import learn_vocabulary, tokenizer_for

ROOT = Path(__file__).parents[1]
CAPTIONS = {
    "red": "red",
    "green": "a field of green grass",
    "blue": "the blue sea at dusk, très calme",
}
SHORT = {"steps": 3, "batch_size": 8, "micro_batch_size": 3, "warmup_steps": 0, "eval_every": 100}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy colours. `colour` follows from the image, and `label` needs the `question` too."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for split, count in {"train": 24, "val": 11}.items():
        (root / split).mkdir()
        rows = []
        for n in range(count):
            pixels, colour = rng.integers(0, 60, (8, 8, 3), np.uint8), list(CAPTIONS)[n % 3]
            pixels[..., n % 3] += 190
            Image.fromarray(pixels).save(root / split / f"{n:02d}.png")
            rows.append(
                {
                    "file_name": f"{n:02d}.png",
                    "captions": [CAPTIONS[colour], "a square"][: 1 + (n % 5 == 0)],
                    "colour": colour,
                    "question": ["is it red", "is it anything else but red"][n % 2],
                    "label": "yes" if (colour == "red") != n % 2 else "no",
                }
            )
        (root / split / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, t = tmp_path_factory.mktemp("models"), transformers
    torch.manual_seed(0)
    tokenizer = tokenizer_for(learn_vocabulary([*CAPTIONS.values()] * 2))
    tokenizer.save_pretrained(root / "gpt")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    gpt = t.GPT2LMHeadModel(
        t.GPT2Config(vocab_size=len(tokenizer), n_positions=32, initializer_range=0.5, **sizes)
    )
    gpt.generation_config.update(do_sample=True, repetition_penalty=5.0)
    gpt.save_pretrained(root / "gpt")
    roberta = t.RobertaConfig(vocab_size=len(tokenizer), intermediate_size=16, **sizes)
    t.RobertaForMaskedLM(roberta).save_pretrained(root / "roberta")
    tokenizer.save_pretrained(root / "roberta")
    encoders = {
        "resnet": t.ResNetModel(t.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        "vit": t.ViTModel(t.ViTConfig(image_size=8, patch_size=4, intermediate_size=16, **sizes)),
    }
    for name, encoder in encoders.items():
        encoder.save_pretrained(root / name)
        statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]}
        (root / name / "preprocessor_config.json").write_text(json.dumps(statistics))
    return root


def small(cls, data, **settings):
    return cls(data, **{"model": "small", "image_size": 8} | settings)


def pretrained(cls, data, folders, encoder="resnet", **settings):
    return small(cls, data, model=str(folders / "gpt"), encoder=str(folders / encoder), **settings)


def trained(task, run):
    model = task.model().eval().requires_grad_(False)
    model.load_state_dict(run.weights("last"))
    return model


def whole(task, split="val"):
    return task.collate(list(task.dataset(split)))


def validation(data):
    """The rows and their images, read without the task."""
    rows = [json.loads(line) for line in (data / "val/metadata.jsonl").read_text().splitlines()]
    images = np.stack([Image.open(data / "val" / row["file_name"]) for row in rows])
    return rows, torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def inputs(backbone, image, ids):
    words = backbone.language.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))
    return torch.cat([backbone.prefix(image[None])[0], words])


def ids_of(task, text):
    return [*task.tokenizer.encode(text, add_special_tokens=False), task.tokenizer.eos_token_id]


def transformers_loss(task, backbone, rows, images):
    embeddings, labels = [], []
    for row, image in zip(rows, images, strict=True):
        for caption in row["captions"]:
            embeddings.append(inputs(backbone, image, ids := ids_of(task, caption)))
            labels.append(torch.tensor([-100] * task.prefix_length + ids))
    pad = torch.nn.utils.rnn.pad_sequence
    return backbone.language(
        inputs_embeds=pad(embeddings, True),
        labels=pad(labels, True, -100),
        attention_mask=pad([torch.ones_like(row) for row in labels], True),
    ).loss.item()


def caption_without_cache(task, backbone, image):
    ids = []
    while len(ids) < task.max_new_tokens and task.tokenizer.eos_token_id not in ids:
        output = backbone.language(
            inputs_embeds=inputs(backbone, image, ids)[None], use_cache=False
        )
        ids.append(output.logits[0, -1].argmax().item())
    return task.tokenizer.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("workers", [0, 2])
def test_captioning_agrees_with_transformers_and_sacrebleu(fit, data, workers):
    task = small(Captioning, data, max_new_tokens=6)
    run = fit(task, workers, **SHORT | {"steps": 15, "lr": 2e-3})
    backbone, (rows, images) = trained(task, run).backbone, validation(data)
    loss = transformers_loss(task, backbone, rows, images)
    assert run.metrics["val/loss"] == pytest.approx(loss, rel=1e-4)
    captions = [caption_without_cache(task, backbone, image) for image in images]
    # A repeated reference changes neither score.
    references = [[row["captions"][which] for row in rows] for which in (0, -1)]
    assert 10 < run.metrics["val/bleu"] < 100
    assert run.metrics["val/bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(captions, references).score
    )
    assert run.metrics["val/chrf"] == pytest.approx(
        sacrebleu.corpus_chrf(captions, references).score
    )
    exact = np.mean([c in row["captions"] for c, row in zip(captions, rows, strict=True)])
    assert run.metrics["val/exact"] == pytest.approx(exact)
    events = EventAccumulator(f"{run.path}/tensorboard").Reload()
    assert events.Tags()["images"] == ["preview/images"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("text", "label"), [(None, "colour"), ("question", "label")])
def test_classification_agrees_with_scikit_learn(fit, data, workers, text, label):
    task = small(ImageClassification, data, text_column=text, label_column=label)
    run = fit(task, workers, **SHORT)
    model, (rows, images) = trained(task, run), validation(data)

    def features(row, image):  # one example, so with no padding
        if text is None:
            return model.encoder(image[None])[0]
        embeddings = inputs(model.backbone, image, ids_of(task, row[text]))[None]
        output = model.backbone.language(inputs_embeds=embeddings, output_hidden_states=True)
        return output.hidden_states[-1][0, -1]

    chances = model.head(torch.stack(list(map(features, rows, images)))).double().softmax(1).numpy()
    truth = [row[label] for row in rows]
    guesses = np.unique(truth)[chances.argmax(1)]
    assert run.metrics["val/accuracy"] == pytest.approx(accuracy_score(truth, guesses))
    assert run.metrics["val/loss"] == pytest.approx(log_loss(truth, chances), rel=1e-4)


def test_a_pretrained_language_model_stays_frozen_and_the_encoder_has_its_rate(fit, data, folders):
    task = pretrained(Captioning, data, folders, encoder_lr=1e-5, max_new_tokens=6)
    run = fit(task, **SHORT | {"steps": 1, "lr": 1e-2, "weight_decay": 0})
    torch.manual_seed(0)
    before, after = task.model().state_dict(), run.weights("last")

    def moved(part):
        return max((after[n] - before[n]).abs().max().item() for n in after if part in n)

    # Adam's first step moves a weight by its rate.
    assert moved(".language.") == moved("running_mean") == 0
    assert moved(".encoder.") == pytest.approx(1e-5, rel=0.02)
    assert moved(".adapters.") == pytest.approx(1e-2, rel=0.02)
    model, (rows, images) = trained(task, run), validation(data)
    loss = transformers_loss(task, model.backbone, rows, images)
    assert run.metrics["val/loss"] == pytest.approx(loss, rel=1e-4)
    captions = [caption_without_cache(task, model.backbone, image) for image in images]
    shapes = []
    model.backbone.language.transformer.h[0].register_forward_pre_hook(
        lambda _, given: shapes.append(given[0].shape[:2])
    )
    assert task.predict(model, whole(task))["prediction"] == captions
    assert shapes == [(11, 4)] + [(11, 1)] * 5  # all images at once, and then a token at a time


@pytest.mark.parametrize("encoder", ["resnet", "vit"])
def test_frozen_parts_train_in_eval_mode_and_the_split_changes_nothing(fit, data, folders, encoder):
    class Watched(ImageClassification):
        def loss(self, model, batch):
            assert not any(module.training for module in model.backbone.language.modules())
            assert model.backbone.encoder.training == (model.training and encoder == "resnet")
            return super().loss(model, batch)

    rate = {"resnet": 1e-3, "vit": 0}[encoder]
    task = pretrained(Watched, data, folders, encoder, encoder_lr=rate, text_column="question")
    losses = [fit(task, **SHORT | {"micro_batch_size": n}).metrics["val/loss"] for n in (3, 8)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(Captioning, {"max_new_tokens": 2}), (ImageClassification, {"text_column": "question"})],
)
def test_half_precision_gives_nearly_the_same_loss(fit, data, cls, settings):
    runs = [fit(small(cls, data, **settings), precision=p, **SHORT) for p in ("fp32", "bf16")]
    assert runs[1].metrics["val/loss"] == pytest.approx(runs[0].metrics["val/loss"], rel=0.05)


def test_an_encoder_gets_images_normalised_as_its_folder_says(data, folders):
    encoder, seen = pretrained(Captioning, data, folders).image_encoder(), []
    encoder.network.embedder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    encoder(torch.ones(1, 3, 8, 8))
    assert seen[0][0, :, 0, 0].tolist() == pytest.approx([0.9 / 0.5, 0.8 / 0.6, 0.7 / 0.7])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "vit"}, r"task\.encoder names the image encoder"),
        ({"model": "roberta"}, "it is a masked language model"),
        ({"encoder": "gpt"}, "cannot encode an image"),
        ({"encoder": "."}, r"Cannot load task\.encoder"),
        ({"encoder": "vit", "image_size": 12}, "image_size=12"),
        ({"model": "gpt", "prefix_length": 25}, r"jsonl, line \d+ has a text of .* room for 7"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*as for ImageNet")
def test_a_model_that_does_not_fit_is_refused(fit, data, folders, settings, message):
    settings = {k: str(folders / v) if isinstance(v, str) else v for k, v in settings.items()}
    with pytest.raises(raytrain.RaytrainError, match=message):
        fit(small(Captioning, data, **{"encoder": "small"} | settings), **SHORT)


@pytest.mark.parametrize("cls", [Captioning, ImageClassification])
def test_blind_hides_the_images_everywhere(data, cls):
    task = small(cls, data, blind=True)
    assert not whole(task, "train").images.any()
    assert not whole(task, "val").images.any()
    assert len(set(task.predict(task.model().eval(), whole(task))["prediction"])) == 1


def test_val_batches_scores_the_first_ones_however_they_are_split(fit, data):
    task = small(Captioning, data, val_batches=2, max_new_tokens=1)
    run = fit(task, **SHORT | {"batch_size": 4})
    rows, images = validation(data)
    loss = transformers_loss(task, trained(task, run).backbone, rows[:8], images[:8])
    assert run.metrics["val/loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize(
    ("cls", "target"), [(Captioning, "references"), (ImageClassification, "label")]
)
def test_the_saved_state_is_enough_to_predict_a_plain_folder(data, tmp_path, cls, target):
    first = small(cls, data)
    model = first.model().eval()
    expected = first.predict(model, whole(first))
    shutil.copytree(data / "val", tmp_path / "new", ignore=shutil.ignore_patterns("metadata*"))
    task = small(cls, tmp_path / "new")
    task.setup()
    task.load_state_dict(first.state_dict())
    task.model().load_state_dict(model.state_dict())
    found = task.predict(model, whole(task, "test"))
    assert found["prediction"] == expected["prediction"]
    assert found["file"][0] == str(tmp_path / "new" / "00.png")
    assert expected.keys() - found.keys() == {target}
    json.dumps(expected)
    with pytest.raises(raytrain.InputError, match=r"00\.png has no (label|caption)"):
        task.loss(model, whole(task, "test"))


@pytest.mark.parametrize(
    ("cls", "old", "new", "message"),
    [
        (Captioning, "dusk", "dusq", "vocabulary"),
        (ImageClassification, '"no"', '"zero"', "labels"),
    ],
)
def test_a_run_continues_only_on_the_same_names(fit, data, tmp_path, cls, old, new, message):
    data = shutil.copytree(data, tmp_path / "data")
    for steps in (1, 2):
        fit(small(cls, data), name="run", **SHORT | {"steps": steps})
    for path in data.glob("*/metadata.jsonl"):
        path.write_text(path.read_text().replace(old, new))
    with pytest.raises(raytrain.InputError, match=f"no longer gives the {message}"):
        fit(small(cls, data), name="run", **SHORT)


@pytest.mark.parametrize("name", ["captioning", "image-classification"])
def test_the_examples_run(fit, data, name):
    settings = tomllib.loads((ROOT / "examples" / f"{name}.toml").read_text())
    settings |= {f"task.{key}": value for key, value in settings.pop("task").items()}
    settings |= {"task.data": str(data), "steps": 2, "batch_size": 8}
    assert fit(settings.pop("task.class"), **settings).status == "finished"


def test_the_manuals_subclass_learns(fit, data):
    namespace = {"__name__": "manual"}
    exec((ROOT / "docs/images.md").read_text().split("```python\n")[1].split("```")[0], namespace)
    task = small(namespace["MyClassifier"], data, label_column="colour")
    assert fit(task, **SHORT | {"steps": 10, "lr": 1e-2}).score == 1
