"""The `raytrain` command."""

import sys
import textwrap
from typing import Annotated, Any

from cyclopts import App, Parameter

import raytrain
from raytrain.config import Config, SweepConfig
from raytrain.errors import InputError, RaytrainError, Terminated
from raytrain.settings_input import parse_words, read_file

app = App(name="raytrain", help=raytrain.__doc__, help_format="plaintext")

Words = Annotated[
    str,
    Parameter(
        name="WORD",
        allow_leading_hyphen=True,
        help="A task (digits, module:Class or file.py:Class), TOML files, and key=value settings, "
        "which win over the files. task.KEY=value reaches the task's constructor.",
    ),
]


def _settings_help(*schemas: Any) -> str:
    lines = ["Settings:"]
    for schema in schemas:
        for name, field in schema.model_fields.items():
            default = "" if field.default in (None, []) else f"={field.default}".lower()
            first = f"  {name + default:<22}"
            lines += textwrap.wrap(
                field.description, 80, initial_indent=first, subsequent_indent=" " * 24
            )
    return "\n".join(lines)


@app.command(help_epilogue=_settings_help(Config))
def fit(*words: Words) -> None:
    """Train a task, as in: raytrain fit digits lr=3e-4 workers=2"""
    task, settings = _task_and_settings(words)
    run = raytrain.fit(task, **settings)

    from raytrain.summaries import describe_run

    print(describe_run(run))


@app.command(help_epilogue=_settings_help(SweepConfig, Config))
def tune(*words: Words) -> None:
    """Find a task's best settings, as in: raytrain tune digits trials=32"""
    task, settings = _task_and_settings(words)
    sweep = raytrain.tune(task, **settings)

    from raytrain.summaries import describe_sweep

    print(describe_sweep(sweep))


_SCORING_HELP = """Settings:
  split=test              The split to run over.
  task.KEY=VALUE          Other settings for the task, such as task.data.
  workers=...             And the other settings of fit that say where and how it runs."""


@app.command(name="eval", help_epilogue=_SCORING_HELP)
def evaluate(run: str, /, *words: Words) -> None:
    """Score a run's or a sweep's best weights, as in: raytrain eval RUN split=test"""
    for name, value in raytrain.evaluate(run, **parse_words(words, _read)).items():
        print(f"{name}  {value:.6g}")


@app.command(help_epilogue=f"{_SCORING_HELP}\n  out=FILE                A .parquet or .jsonl file.")
def predict(run: str, /, *words: Words) -> None:
    """Write each example's prediction, as in: raytrain predict RUN out=predictions.jsonl"""
    print(raytrain.predict(run, **parse_words(words, _read)))


def _task_and_settings(words: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
    settings = parse_words(words, _read)
    if not isinstance(task := settings.pop("task", None), str):
        raise InputError(
            "Name a task: a built-in one such as digits, module:Class, file.py:Class, "
            'or a TOML file with task = "..." in it.'
        )
    return task, settings


def _read(path: str) -> bytes:
    if "://" not in path:
        return read_file(path)

    from raytrain.store.folder import Folder

    file = Folder(path)
    file.parent.probe()
    if (content := file.parent.read_if_there(file.name)) is None:
        raise InputError(f"Cannot read {file}: there is no such file.")
    return content


def main() -> None:
    try:
        app()
    except RaytrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interrupt:
        sys.exit(143 if isinstance(interrupt, Terminated) else 130)
