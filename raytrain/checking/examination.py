"""Rehearsing a run and its continuation, and judging what they showed."""

import gc
import math
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from rich.filesize import decimal

from raytrain.checking.findings import Findings
from raytrain.checking.rehearsal import SAVED, STEPS, Rehearsal, rehearse
from raytrain.checking.traces import differing
from raytrain.config import Config
from raytrain.engine.data.sampler import largest_micro_batch
from raytrain.engine.worker.blame import users_trace
from raytrain.engine.worker.group import Group
from raytrain.engine.worker.process import local_device, torch_settings
from raytrain.errors import InputError, Regroup
from raytrain.output.log import short
from raytrain.recipe.identity import identity_of
from raytrain.recipe.parcels import Parcel
from raytrain.recipe.shipping import recipe_for
from raytrain.store.folder import Folder
from raytrain.store.manifests import prune
from raytrain.task import Task, defines

_HOOKS_ELSEWHERE = {
    "collate_fn": "collate",
    "compute_metrics": "metrics",
    "configure_optimizers": "optimizer",
    "on_train_batch_end": "after_step",
}
_LARGE_TO_SEND = 50 * 10**6
_WORTH_COLLECTING = 10**6
# Of a step's loss, and of its change to the weights. A GPU's kernels do not repeat exactly.
_TOLERANCES = {"cpu": (1e-5, 1e-2), "cuda": (1e-2, 0.1)}


def examine(task: Task, config: Config) -> Findings:
    findings, identity = Findings(type(task).__name__), identity_of(task)
    sendable = _judge_sending(task, findings)
    findings.warnings += [
        f"raytrain does not call {theirs}(). If it should, name it {ours}()."
        for theirs, ours in _HOOKS_ELSEWHERE.items()
        if hasattr(task, theirs) and not defines(task, ours)
    ]
    config = _for_this_process(config)
    group = Group(local_device(config))
    with (
        tempfile.TemporaryDirectory(prefix="raytrain-check-") as scratch,
        torch_settings(config, group.device),
    ):

        def attempt(earlier: Rehearsal | None = None) -> Rehearsal:
            fresh = Parcel(task, stays_here=True).open() if sendable else task
            return rehearse(fresh, identity, config, group, Folder(scratch), earlier)

        first = None
        while first is None:
            try:
                first = attempt()
            except Regroup:  # memory ran out, and the folder now holds a smaller micro-batch size
                prune(Folder(scratch), keep=[])
            if first is None or first.parameters > _WORTH_COLLECTING:
                gc.collect()  # one model at a time
        _state_facts(first, group, findings)
        _judge_gradients(first, findings)
        findings.warnings += first.warnings

        size = decimal(sum(file.stat().st_size for file in Path(scratch).rglob("*.safetensors")))
        outcome = "not loaded, since the task cannot be copied"
        if sendable:
            same = _judge_continuing(first, attempt, group.device.type, findings)
            outcome = (
                f"a run that continues from it {'repeats' if same else 'fails at'} step {STEPS}"
            )
        findings.facts["Checkpoint"] = f"{size}; {outcome}"
    return findings


def _for_this_process(config: Config) -> Config:
    """Settings for a cluster work here too: this process does each worker's share in turn."""
    workers = config.workers[0] if isinstance(config.workers, tuple) else config.workers or 1
    return config.replace(
        micro_batch_size=(
            largest_micro_batch(config, workers) if workers > 1 else config.micro_batch_size
        ),
        gpus_per_worker=0 if config.gpus_per_worker == 0 else None,
        cpus_per_worker=config.cpus_per_worker and min(config.cpus_per_worker, os.cpu_count() or 1),
        compile=False,
        profile=False,
        patience=None,
    )


def _judge_sending(task: Task, findings: Findings) -> bool:
    try:
        size = len(recipe_for(task).parcel.data)
        Parcel(task, stays_here=True).open()
    except InputError as error:
        findings.faults.append(str(error))
        return False
    except Exception as error:
        findings.faults.append(f"A worker cannot unpickle {findings.task}:\n{users_trace(error)}")
        return False
    if size > _LARGE_TO_SEND:
        findings.warnings.append(
            f"The task is {decimal(size)} to send, to each worker at each start. Load data and "
            "models in setup() or dataset(), not in the constructor or in a global."
        )
    return True


def _state_facts(seen: Rehearsal, group: Group, findings: Findings) -> None:
    config, metrics, device = seen.config, seen.metrics[SAVED], group.device.type
    trainable = sum(seen.trainable.values())
    learning = "all" if trainable == seen.parameters else f"{trainable:,}"
    seconds = 1 / max(of_step["perf/steps_per_second"] for of_step in seen.metrics.values())
    size = largest_micro_batch(config, 1)
    split = f" in micro-batches of {size}" if size < config.batch_size else ""
    peak = decimal(int(seen.metrics[STEPS]["perf/peak_memory_gib"] * 2**30))
    data = [f"{count:,} in {name}" for name, count in seen.examples.items()]
    shown = {name: metrics[name] for name in ("val/loss", config.metric) if name in metrics}
    scores = ", ".join(f"{name}={short(value)}" for name, value in shown.items())
    findings.facts |= {
        "Parameters": f"{seen.parameters:,}, {learning} trainable",
        "Examples": ", ".join(data if "train" in seen.examples else ["a stream in train", *data]),
        "Step": f"{short(1000 * seconds)} ms for {config.batch_size} examples{split}, "
        f"on {device} in {config.precision}",
        "Memory": f"{peak} at the peak, {'on the GPU' if device == 'cuda' else 'in this process'}",
        "Loss": f"{short(seen.metrics[1]['train/loss'])} at the first step",
        "Evaluation": f"{scores} on {seen.validated:,} examples" if seen.validated else "no data",
    }
    if not math.isfinite(metrics.get("val/loss", 0)):
        findings.warnings.append(f"val/loss is {metrics['val/loss']}. Look for NaN in the data.")


def _judge_gradients(seen: Rehearsal, findings: Findings) -> None:
    skipped = int(seen.metrics[STEPS]["train/skipped"])
    if not seen.reached:
        findings.faults.append(
            "The loss reaches no parameter. It must be computed from the model's output, without "
            ".item(), .detach() or no_grad."
        )
        return
    if skipped:
        (findings.faults if skipped == STEPS else findings.warnings).append(
            f"{skipped} of {STEPS} steps were skipped, for a gradient that is not finite or a "
            "weight of 0. Look for NaN in the data, and for a log or a division of 0 in the loss."
        )
    if unreached := [name for name in seen.trainable if name not in seen.reached]:
        findings.warnings.append(
            f"The loss gave no gradient to {_some(unreached)} in {STEPS} steps. If that is meant, "
            "remove or freeze what is never used."
        )
    if left_out := sorted(seen.reached - seen.optimized):
        findings.warnings.append(
            f"optimizer() leaves out {_some(left_out)}, whose gradients are computed for nothing. "
            "Add or freeze what is left out."
        )
    if seen.outsiders:
        findings.warnings.append(
            f"Gradients reach {_some(seen.outsiders)}, outside the model, where nothing is trained "
            "or saved. Make that part of what model() returns, or freeze it."
        )


def _judge_continuing(
    first: Rehearsal, attempt: Callable[[Rehearsal], Rehearsal], device: str, findings: Findings
) -> bool:
    """Whether a new copy of the task goes on from the checkpoint as the first one did."""
    try:
        second = attempt(first)
    except Exception as error:
        findings.faults.append(f"Continuing from a checkpoint fails:\n{users_trace(error)}")
        return False
    if (kept := first.first_parameter()) is not None and kept is second.first_parameter():
        findings.warnings.append(
            "model() gives the same parameters each time. Ray's workers would train copies of "
            "them, and workers=0 would train them in place. Build or copy the model in model()."
        )
    start, saved, end = (first.traces[step] for step in (0, SAVED, STEPS))
    loaded, again = second.traces[SAVED], second.traces[STEPS]
    if dropped := differing(saved.declared, loaded.declared):
        findings.faults.append(
            f"load_state_dict() does not restore {_some(sorted(dropped))} of state_dict()."
        )
    # What a step only overwrites is the same again one step later, and so is a filled cache.
    lost = differing(saved.attributes, loaded.attributes)
    lost &= differing(end.attributes, again.attributes)
    lost &= differing(start.attributes, saved.attributes)
    advice = "Keep it in state_dict() and load_state_dict(), or in a persistent buffer."

    of_loss, of_weights = _TOLERANCES[device]
    losses = [seen.metrics[STEPS]["train/loss"] for seen in (first, second)]
    moved, apart = ((end.weights - other.weights).nan_to_num().norm() for other in (saved, again))
    close = math.isclose(*losses, rel_tol=of_loss) or all(map(math.isnan, losses))
    if close and apart <= of_weights * moved:
        lost &= differing(saved.attributes, end.attributes)
        if lost and not dropped:
            findings.warnings.append(
                f"Each step changes {_some(sorted(lost))}, which no checkpoint holds. If a later "
                f"step depends on that, a continued run will differ. {advice}"
            )
        return True
    sign = "other weights" if close else f"a loss of {losses[1]:.6g}, not {losses[0]:.6g}"
    cause = (
        f"Training changes {_some(sorted(lost))}, which no checkpoint holds. {advice}"
        if lost
        else "Look for state outside state_dict(), and for a random generator of the task's or "
        "the dataset's own. The global ones are seeded for each step."
    )
    promised = "train" in first.examples  # a stream is not
    (findings.faults if promised else findings.warnings).append(
        f"A continued run differs from an unbroken one: step {STEPS} gives {sign}. {cause}"
    )
    return False


def _some(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
