"""The gradient of a policy without a carry. Its steps are independent, so a microbatch may mix episodes."""

import chex
import jax
import jax.numpy as jnp

from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator, StepLosses
from reinforce_jax.estimation.microbatches import fold_microbatches
from reinforce_jax.networks.policy import Carry, PolicyVariables
from reinforce_jax.rollouts.buffer import split_step_index


def compute_feedforward_gradient(evaluator: LossEvaluator, lengths: jax.Array) -> GradientAccumulator:
    """The sums over the episodes in the buffer. `lengths` `[N]` is 0 for the others."""
    policy, layout = evaluator.policy, evaluator.layout
    trainable, step_indices = policy.get_trainable(evaluator.weights), evaluator.buffer.valid_step_indices

    def add_microbatch(sums: GradientAccumulator, indices: jax.Array, mask: jax.Array) -> GradientAccumulator:
        return sums.add(compute_microbatch_gradient(evaluator, trainable, *split_step_index(layout, indices), mask))

    step_count, sums = lengths.sum(dtype=jnp.int32), GradientAccumulator.empty(policy)
    return fold_microbatches(add_microbatch, sums, step_indices, step_count, layout.microbatch_size)


def compute_microbatch_gradient(
    evaluator: LossEvaluator, trainable: PolicyVariables, time: jax.Array, episode: jax.Array, mask: jax.Array
) -> GradientAccumulator:
    """The sums over any steps `[S]`. Those outside `mask` must repeat a valid step, so that they are finite."""
    chex.assert_equal_shape([time, episode, mask])
    steps = evaluator.read_steps(time, episode)

    def sum_losses(trainable: PolicyVariables) -> StepLosses:
        return evaluator.compute_losses(trainable, Carry([], []), steps)[1].sum_valid(mask)

    (loss, entropy), gradient = jax.value_and_grad(sum_losses, has_aux=True)(trainable)
    stats = evaluator.policy.normalizer.compute_stats(steps.observation, mask)
    return GradientAccumulator(loss, entropy, gradient, stats)
