"""The `raytrain` command."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import raytrain
from raytrain.cli import reference
from raytrain.config import DEFAULT_STORAGE
from raytrain.errors import InputError, RaytrainError, Terminated
from raytrain.options import Reporting, read_options
from raytrain.settings_input import check_size, parse_words, read_file

_HELP_FLAGS = ("--help", "-h")

app = App(name="raytrain", help=raytrain.__doc__, help_format="plaintext", help_flags=_HELP_FLAGS)


def _argument(name: str, text: str) -> Parameter:
    return Parameter(name=name, allow_leading_hyphen=True, help=text)


Words = Annotated[
    str,
    _argument(
        "WORD",
        "A task (digits, module:Class or file.py:Class), TOML files, and key=value settings, "
        "which win over the files. task.KEY=value reaches the task's constructor.",
    ),
]
Stored = Annotated[str, _argument("RUN", "The folder or URI of a run or a sweep.")]


@app.command(help_epilogue=reference.settings_help("fit"), sort_key=1)
def fit(*words: Words) -> None:
    """Train a task, as in: raytrain fit digits lr=3e-4 workers=2"""
    task, settings = _task_and_settings(words)
    run = raytrain.fit(task, **settings)

    from raytrain.cli.summaries import describe_run

    print(describe_run(run))


@app.command(help_epilogue=reference.settings_help("tune"), sort_key=2)
def tune(*words: Words) -> None:
    """Find a task's best settings, as in: raytrain tune digits trials=32"""
    task, settings = _task_and_settings(words)
    sweep = raytrain.tune(task, **settings)

    from raytrain.cli.summaries import describe_sweep

    print(describe_sweep(sweep))


@app.command(help_epilogue=reference.settings_help("check"), sort_key=0)
def check(*words: Words) -> None:
    """Try a task for a few steps without Ray, as in: raytrain check sine.py"""
    task, settings = _task_and_settings(words)
    print(findings := raytrain.check(task, **settings))
    if findings.faults:
        sys.exit(1)


@app.command(sort_key=3)
def runs(
    storage: Annotated[str, _argument("STORAGE", "A folder or URI.")] = DEFAULT_STORAGE, /
) -> None:
    """List runs and sweeps, newest first."""
    from raytrain.cli.listing import describe_storage

    print(describe_storage(storage.removeprefix("storage=")))


@app.command(help_epilogue=reference.settings_help("report"), sort_key=4)
def report(run: Stored, /, *words: Annotated[str, _argument("WORD", "out=FILE")]) -> None:
    """Write a run's or a sweep's HTML page, as in: raytrain report RUN"""
    settings = _settings(words)
    if "task" in settings:
        raise InputError(f"Cannot place {settings['task']!r}. For a file, write out=FILE.")
    print(raytrain.write_report(run, read_options(Reporting, settings)[0].out))


@app.command(name="eval", help_epilogue=reference.settings_help("eval"), sort_key=5)
def evaluate(run: Stored, /, *words: Words) -> None:
    """Score a run's or a sweep's best weights, as in: raytrain eval RUN split=test"""
    for name, value in raytrain.evaluate(run, **_settings(words)).items():
        print(f"{name}  {value:.6g}")


@app.command(help_epilogue=reference.settings_help("predict"), sort_key=6)
def predict(run: Stored, /, *words: Words) -> None:
    """Write each example's prediction, as in: raytrain predict RUN out=predictions.jsonl"""
    print(raytrain.predict(run, **_settings(words)))


@app.command(help_epilogue=reference.settings_help("sample"), sort_key=7, version_flags=[])
def sample(
    run: Stored, text: Annotated[str, _argument("TEXT", "What to generate.")], /, *words: Words
) -> None:
    """Generate from a text, as in: raytrain sample RUN "a person jumps" seed=1"""
    settings = _settings(words)
    print(*raytrain.sample(run, text, **settings), sep="\n")


@app.command(help_epilogue=reference.settings_help("export"), sort_key=8)
def export(run: Stored, /, *words: Words) -> None:
    """Write the best model for use without raytrain, as in: raytrain export RUN"""
    settings = _settings(words)
    print(raytrain.export(run, **settings))


@app.command(name="settings", sort_key=9)
def list_settings() -> None:
    """Print the reference of all settings, as Markdown."""
    print(reference.page(), end="")


@app.command(sort_key=10)
def completion() -> None:
    """Complete words in bash. Put in ~/.bashrc: eval "$(raytrain completion)\""""
    from raytrain.cli.completing import SCRIPT

    print(SCRIPT)


def _settings(words: Sequence[str]) -> dict[str, Any]:
    """For a command that is given a run."""
    settings = parse_words(words, _read)
    for key in settings.keys() & {"run", "text"}:
        raise InputError(f"The {key} is given by its place, without {key}=.")
    return settings


def _task_and_settings(words: Sequence[str]) -> tuple[str, dict[str, Any]]:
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
    if not file.parent.exists(file.name):
        raise InputError(f"Cannot read {file}: there is no such file.")
    check_size(path, file.fs.get_file_info(file.path).size or 0)
    return file.parent.read(file.name)


def _dispatch(words: list[str]) -> None:
    command, *rest = words or [""]
    if command == "__complete_line":
        from raytrain.cli.completing import complete

        return complete([name for name in app if not name.startswith("-")])
    others = [word for word in rest if word not in _HELP_FLAGS]
    if command in reference.SCHEMAS and others != rest:
        app.help_print([command])
        settings = parse_words(others, _read)
        if isinstance(task := settings.pop("task", None), str):
            print(f"\n{reference.task_help(task, settings)}")
        return None
    try:
        return app(words, exit_on_error=False)
    except CycloptsError:  # it has been shown
        sys.exit(2)


def main(words: Sequence[str] | None = None) -> None:
    try:
        _dispatch(list(sys.argv[1:] if words is None else words))
    except RaytrainError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interrupt:
        sys.exit(143 if isinstance(interrupt, Terminated) else 130)
