"""The mean and variance of an agent's gradient estimate."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax import compiler
from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.state import State, check_state_structure
from reinforce_jax.core.moments import Moments
from reinforce_jax.rollouts.buffer import TrajectoryBuffer
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.validation import check_count


class GradientDiagnostics(NamedTuple):
    """Statistics of g, the gradient of one batch's loss as the optimiser gets it. The return rises along −g."""

    mean: Any  # E[g], shaped like `state.params`, with None for each constant
    variance: Any  # Var[g], likewise
    signal: jax.Array  # |E[g]|², corrected for the sampling noise of this measurement
    noise: jax.Array  # Σ Var[g]
    signal_to_noise: jax.Array  # signal / noise
    critical_episodes: jax.Array  # episodes per update at which noise equals signal; infinite if the signal is 0


def gradient_diagnostics(agent: Agent, state: State, key: jax.Array, num_batches: int = 256) -> GradientDiagnostics:
    """Estimate the gradient `num_batches` times at `state`, with the code that `update` uses.

    `critical_episodes` is the simple noise scale of McCandlish et al. (2018). It assumes that the variance
    falls as 1/N. A per-step agent is measured with constant weights through the episode.

    Args:
        agent, state: whose gradient to measure.
        key: for the episodes.
        num_batches: the number of estimates, at least 2.

    Returns:
        `GradientDiagnostics`. Its `mean` and `variance` are shaped like `state.params`, and the rest are scalars.
    """
    check_count("num_batches", num_batches, minimum=2)
    return _compute_diagnostics(state, key, agent, num_batches)


@ignore_ambient_mesh
@functools.partial(jax.jit, static_argnums=(2, 3))
def _compute_diagnostics(state: State, key: jax.Array, agent: Agent, num_batches: int) -> GradientDiagnostics:
    estimator = agent.estimator
    check_state_structure(state.weights, estimator.policy.shapes)
    leaves, structure = jax.tree.flatten(estimator.policy.get_trainable(state.weights).params)
    # This rule changes nothing, so that the state may hold another optimiser's `opt_state`.
    rule = agent.learner.rule._replace(apply=lambda trainable, state, _: (trainable, state.opt_state), accumulate=None)
    learner = dataclasses.replace(agent.learner, rule=rule)

    def measure_moments(buffer: TrajectoryBuffer, state: State, keys: jax.Array) -> tuple:
        def add_batch(carry: tuple[TrajectoryBuffer, list[Moments]], key: jax.Array) -> tuple[tuple, None]:
            buffer, moments = carry
            result = learner.update(buffer, state, key)
            pairs = zip(moments, jax.tree.leaves(result.gradient.params), strict=True)
            moments = [total.merge(Moments.from_samples(gradient, jnp.ones((), bool))) for total, gradient in pairs]
            return (buffer and result.batch.buffer, moments), None

        return jax.lax.scan(add_batch, (buffer, [Moments.empty(leaf.shape) for leaf in leaves]), keys)[0]

    measure_on_devices = estimator.map_over_devices(compiler.optimize_function(measure_moments))
    _, moments = measure_on_devices(estimator.allocate_buffer(), state, jax.random.split(key, num_batches))
    means, variances = [leaf.mean for leaf in moments], [jnp.square(leaf.std) for leaf in moments]
    noise = jnp.asarray(sum(variance.sum() for variance in variances))
    signal = jnp.maximum(sum(jnp.square(mean).sum() for mean in means) - noise / num_batches, 0)
    ratio = jnp.where(signal > 0, signal / noise, 0)
    mean, variance = jax.tree.unflatten(structure, means), jax.tree.unflatten(structure, variances)
    return GradientDiagnostics(mean, variance, signal, noise, ratio, estimator.num_episodes / ratio)
