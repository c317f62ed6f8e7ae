"""The learning rate at each step, and the settings that follow from a run's length."""

import math

from raytrain.config import DEFAULT_STEPS, Config

_DECAY_LADDER = (0.5, 0.8, 0.9, 0.97, 0.99, 0.997, 0.999, 0.9997, 0.9999, 0.99997, 0.99999)


def rate_factor(config: Config, step: int) -> float:
    """What every group's own rate is multiplied by at `step`, counted from 0."""
    assert config.steps is not None
    warmup, steps = config.warmup_steps or 0, config.steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    match config.schedule:
        case "constant":
            return 1.0
        case "step":
            drops = sum(step >= milestone for milestone in config.milestones or ())
            return max(config.milestone_factor**drops, config.lr_floor)
        case "cosine":
            left = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        case "linear":
            left = (steps - step) / (steps - warmup)
        case "wsd":
            start = max(warmup, steps - max(1, round(config.decay_share * steps)))
            left = min(1.0, (steps - step) / (steps - start))
    return config.lr_floor + (1 - config.lr_floor) * left


def rung_step(config: Config, share: float) -> int:
    """Where a trial is compared with others that have done `share` of the run.

    A warm-up runs at half the rate on average, so half of its steps are made up for, and a trial
    is never judged before it has reached its rate.
    """
    assert config.steps is not None
    warmup = config.warmup_steps or 0
    return min(config.steps, max(warmup, math.ceil(round(share * config.steps, 6)) + warmup // 2))


def candidate_decays(steps: int) -> list[float]:
    """Up to four decays. The slowest averages over about a third of the run, or less."""
    return [d for d in _DECAY_LADDER if 1 / (1 - d) <= max(2, steps / 2.5)][-4:]


def resolve(config: Config, steps: int | None = None, earlier: Config | None = None) -> Config:
    """Fill in what depends on the length. A continued run keeps what its `earlier` self chose."""
    steps = steps or config.steps or DEFAULT_STEPS
    eval_every = config.eval_every or math.ceil(steps / 10)
    milestones, decays = config.milestones, config.ema_decay
    if config.schedule == "step" and milestones is None:
        usual = [math.ceil(0.6 * steps), math.ceil(0.85 * steps)]
        milestones = earlier.milestones if earlier else usual
    if decays == "auto":
        decays = earlier.ema_decay if earlier else candidate_decays(steps)
    return config.replace(
        steps=steps,
        epochs=None,
        warmup_steps=config.warmup_steps or round((config.warmup_share or 0) * steps),
        warmup_share=None,
        milestones=milestones,
        ema_decay=decays,
        precision=earlier.precision if earlier and config.precision == "auto" else config.precision,
        eval_every=eval_every,
        log_every=config.log_every or min(50, eval_every),
    )
