"""The loss of one step."""

import jax
import jax.numpy as jnp

from reinforce_jax.core.hooks import LossStep, call_hook
from reinforce_jax.estimation.advantages import BatchMoments
from reinforce_jax.estimation.gradient import Objective
from reinforce_jax.estimation.options import EstimatorOptions


def compute_policy_loss(options: EstimatorOptions, step: LossStep) -> jax.Array:
    """The loss hook's value. With `discount_gradient`, the hook gets the advantage times γ^t."""
    if options.discount_gradient:
        weight = jnp.asarray(options.gamma, jnp.float32) ** step.time.astype(jnp.float32)
        step = step._replace(advantage=step.advantage * weight)
    return call_hook("loss", options.loss, step)


def make_objective(
    options: EstimatorOptions, moments: BatchMoments, step_count: jax.Array, schedule_count: jax.Array
) -> Objective:
    """One step's term of Σ (loss − entropy_coef·entropy) / N + coef·mean (V − G)², over `step_count` valid steps."""
    entropy_coef = options.entropy_coef(schedule_count) if callable(options.entropy_coef) else options.entropy_coef

    def compute_step_loss(step: LossStep, entropy: jax.Array) -> jax.Array:
        if moments.advantages is not None:
            step = step._replace(advantage=options.baseline.normalize_advantages(step.advantage, moments.advantages))
        loss = compute_policy_loss(options, step)
        if options.has_entropy_bonus:
            loss -= jnp.asarray(entropy_coef, jnp.float32) * entropy
        loss /= options.num_episodes
        if step.value is not None:
            weight = jnp.asarray(options.baseline.critic.coef, jnp.float32) / step_count.astype(jnp.float32)
            loss += weight * jnp.square(step.value - step.returns)
        return jnp.where(step.time == 0, 0, loss) if options.multistart else loss

    return compute_step_loss
