"""What the feedforward and the recurrent gradient share: the accumulator, and the loss of stored steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax import compiler
from reinforce_jax.core.hooks import LossStep
from reinforce_jax.core.moments import merge_named_moments
from reinforce_jax.estimation.microbatches import accumulate_tree, make_accumulator
from reinforce_jax.networks.normalization import ObservationStats
from reinforce_jax.networks.policy import Carry, Policy, PolicyVariables, vmap_over_slots
from reinforce_jax.rollouts.buffer import TrajectoryBuffer
from reinforce_jax.rollouts.layout import BatchLayout

# The loss of one step, from the step, whose advantage is not yet centred or scaled, and from its entropy.
type Objective = Callable[[LossStep, jax.Array], jax.Array]


class GradientAccumulator(NamedTuple):
    """Sums over valid steps."""

    loss: jax.Array  # []
    entropy: jax.Array  # []
    gradient: PolicyVariables  # of the trainable leaves, in float32 or wider
    observation_stats: ObservationStats

    @staticmethod
    def empty(policy: Policy) -> GradientAccumulator:
        zero, gradient = jnp.zeros((), jnp.float32), make_accumulator(policy.get_trainable(policy.shapes))
        return GradientAccumulator(zero, zero, gradient, policy.normalizer.make_empty_stats())

    def add(self, other: GradientAccumulator) -> GradientAccumulator:
        return GradientAccumulator(
            self.loss + other.loss,
            self.entropy + other.entropy,
            accumulate_tree(self.gradient, other.gradient),
            merge_named_moments(self.observation_stats, other.observation_stats),
        )

    def sum_over_devices(self, layout: BatchLayout) -> GradientAccumulator:
        stats = {
            name: moments.merge_across_devices(layout.axis_name) for name, moments in self.observation_stats.items()
        }
        return layout.sum_over_devices(self._replace(observation_stats={}))._replace(observation_stats=stats)


class StoredSteps(NamedTuple):
    """Steps read from the buffer, `[steps, ...]`."""

    observation: Any
    sample: Any
    time: jax.Array
    returns: jax.Array
    advantage: jax.Array


class StepLosses(NamedTuple):
    loss: jax.Array
    entropy: jax.Array

    def sum_valid(self, mask: jax.Array) -> StepLosses:
        return StepLosses(jnp.where(mask, self.loss, 0).sum(), jnp.where(mask, self.entropy, 0).sum())


class LossEvaluator(NamedTuple):
    """Evaluates `objective` on steps of `buffer`. `weights` supplies the constants and observation statistics."""

    objective: Objective
    policy: Policy
    layout: BatchLayout
    weights: PolicyVariables
    buffer: TrajectoryBuffer

    def read_steps(self, time: jax.Array, episode: jax.Array) -> StoredSteps:
        steps = self.buffer.read_steps(self.layout, time, episode)
        observations = jax.vmap(self.policy.environment.unpack_observation)(steps.observations)
        return StoredSteps(observations, steps.samples, time, *self.buffer.read_targets(self.layout, time, episode))

    def compute_losses(self, trainable: PolicyVariables, carry: Carry, steps: StoredSteps) -> tuple[list, StepLosses]:
        """The next recurrent state and the losses of one step of several episodes."""
        weights = self.policy.replace_trainable(self.weights, trainable)

        def compute_loss(carry: Carry, step: StoredSteps) -> tuple[list, StepLosses]:
            observation, sample, time, returns, advantage = step
            state, joint, value, inputs = self.policy.apply_policy(weights, carry, observation)
            log_prob = joint.log_prob(sample)
            entropy = joint.entropy() if self.policy.has_entropy else -log_prob  # an unbiased estimate
            hook_step = LossStep(
                observation, sample, log_prob, time, joint.unwrapped, advantage, returns, value, *inputs
            )
            return state, StepLosses(self.objective(hook_step, entropy), entropy)

        return vmap_over_slots(compiler.optimize_before_autodiff(compute_loss), carry, steps)
