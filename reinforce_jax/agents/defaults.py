"""The default hyperparameters of `reinforce` and of the command line. They do not depend on the scale of rewards."""

from typing import Any

import optax
from jax.typing import ArrayLike

from reinforce_jax.core.baselines import Baseline, leave_one_out

BASELINE = leave_one_out()  # compared by identity, to tell whether the caller passed a baseline
GAMMA = 0.99
EPISODES_PER_UPDATE = 32
LEARNING_RATE = 3e-3
FINAL_RATE_FRACTION = 0.1
ADAM_B1 = 0.9
ADAM_B2 = 0.99
ENTROPY_COEF = 0.01
FINAL_ENTROPY_FRACTION = 0.0
SCHEDULE_UPDATES = 1000
SCALE_ADVANTAGES = True


def make_linear_decay(start: ArrayLike, final_fraction: ArrayLike, length: int) -> optax.Schedule:
    """Linear from `start` to `start · final_fraction` over `length` updates, and constant after that."""
    fraction = optax.linear_schedule(1.0, final_fraction, length)
    return lambda count: start * fraction(count)


def resolve_hyperparameters(
    optimizer: Any, baseline: Baseline | None, gamma: ArrayLike | None
) -> tuple[Any, Baseline, ArrayLike, optax.Schedule | None]:
    """These arguments of `reinforce` with their defaults filled in, and the default entropy schedule if it applies."""
    entropy_schedule = None
    if optimizer is None and baseline is BASELINE:
        baseline = leave_one_out(scale=SCALE_ADVANTAGES)
        entropy_schedule = make_linear_decay(ENTROPY_COEF, FINAL_ENTROPY_FRACTION, SCHEDULE_UPDATES)
    elif baseline is None:
        baseline = Baseline()
    elif not isinstance(baseline, Baseline):
        raise ValueError(f"baseline is {baseline!r}. Pass None or a Baseline, such as rj.baselines.leave_one_out().")
    if optimizer is None:
        learning_rate = make_linear_decay(LEARNING_RATE, FINAL_RATE_FRACTION, SCHEDULE_UPDATES)
        optimizer = optax.adam(learning_rate, ADAM_B1, ADAM_B2)
    if gamma is None:
        gamma = 1.0 if baseline.undiscounted else GAMMA
    return optimizer, baseline, gamma, entropy_schedule


def resolve_entropy_coef(entropy_coef: Any, default_schedule: optax.Schedule | None, has_entropy: bool) -> Any:
    if entropy_coef is not None:
        return entropy_coef
    return default_schedule if default_schedule and has_entropy else 0.0
