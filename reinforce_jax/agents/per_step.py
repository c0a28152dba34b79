"""The two textbook algorithms that update the weights after every step of an episode."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.learner import Learner, UpdateRule
from reinforce_jax.agents.policy_factory import make_policy
from reinforce_jax.core import baselines
from reinforce_jax.core.hooks import LossHook, LossStep, RewardHook, environment_reward, reinforce_loss
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.estimation.estimator import Batch, Estimator
from reinforce_jax.estimation.feedforward_gradient import compute_microbatch_gradient
from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator
from reinforce_jax.estimation.objective import compute_policy_loss
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.initial_states import InitialStates, validate_initial_states
from reinforce_jax.utils.batching import max_over_vmap
from reinforce_jax.utils.validation import check_range


def per_step_reinforce(
    env: Any,
    env_params: Any,
    *,
    network: Any = None,
    step_size: ArrayLike = 2**-9,
    gamma: ArrayLike = 1.0,
    value_network: Any = None,
    value_step_size: ArrayLike | None = None,
    normalize_observations: bool = False,
    max_steps: int | None = None,
    action_repeat: int = 1,
    action_mask: str | None = "action_mask",
    loss: LossHook = reinforce_loss,
    reward: RewardHook = environment_reward,
    track: Mapping[str, str] | None = None,
    starts: InitialStates | None = None,
) -> Agent:
    """REINFORCE as in sections 13.3 and 13.4 of Sutton and Barto (2018). One update runs one episode.

    For t in order, with each gradient taken at the weights that the previous step produced:

        δ = G_t − V_w(s_t);  w ← w + η_w·δ·∇V_w(s_t);  θ ← θ + η·γ^t·δ·∇log π_θ(a_t|s_t)

    Args:
        step_size: η.
        value_network: V. With neither this nor `value_step_size`, there is no baseline and δ = G_t.
        value_step_size: η_w. Default: η. Given alone, it selects the default value network.
        env, env_params, network, gamma, normalize_observations: as in `reinforce`.
        max_steps, action_repeat, action_mask, loss, reward, track, starts: likewise.

    Returns:
        An `Agent`.
    """
    has_value = value_network is not None or value_step_size is not None
    value_step_size = step_size if value_step_size is None else value_step_size
    check_range("step_size", step_size, 0)
    check_range("value_step_size", value_step_size, 0)
    baseline = baselines.value(value_network) if has_value else baselines.Baseline()
    environment = bind_environment(
        env, env_params, max_steps, action_repeat, track=track, full_info=reward is not environment_reward
    )
    network, policy = make_policy(environment, network, baseline, normalize_observations, action_mask)
    if policy.is_recurrent:
        raise ValueError("per_step_reinforce needs a network without a carry. Use rj.reinforce for a recurrent one.")
    estimator = Estimator(
        policy,
        baseline,
        1,
        gamma,
        discount_gradient=True,
        loss=loss,
        reward=reward,
        starts=validate_initial_states(starts, environment),
        implementation="xla",
    )
    return Agent(Learner(estimator, _make_per_step_rule(estimator, step_size, value_step_size)), network)


def _make_per_step_rule(estimator: Estimator, step_size: ArrayLike, value_step_size: ArrayLike) -> UpdateRule:
    """SGD steps are additive, so the weights at any time follow from the sum of the gradients so far."""

    def apply_sgd(trainable: PolicyVariables, gradient: PolicyVariables) -> PolicyVariables:
        def descend(params: Any, gradient: Any, rate: ArrayLike) -> Any:
            return jax.tree.map(lambda x, g: x - jnp.asarray(rate, g.dtype) * g, params, gradient)

        value_params = descend(trainable.value_params, gradient.value_params, value_step_size)
        return PolicyVariables(descend(trainable.params, gradient.params, step_size), value_params)

    def compute_step_loss(step: LossStep, entropy: jax.Array) -> jax.Array:
        if step.value is None:
            return compute_policy_loss(estimator, step)
        error = step.returns - step.value
        step = step._replace(advantage=jax.lax.stop_gradient(error))
        return compute_policy_loss(estimator, step) + 0.5 * jnp.square(error)

    def accumulate(weights: PolicyVariables, batch: Batch, lengths: jax.Array) -> GradientAccumulator:
        policy, (length,) = estimator.policy, lengths
        evaluator = LossEvaluator(compute_step_loss, policy, estimator.layout, weights, batch.buffer)

        def add_step(time: jax.Array, sums: GradientAccumulator) -> GradientAccumulator:
            times, episodes, mask = jnp.minimum(time, length - 1)[None], jnp.zeros(1, jnp.int32), (time < length)[None]
            trainable = apply_sgd(policy.get_trainable(weights), sums.gradient)
            return sums.add(compute_microbatch_gradient(evaluator, trainable, times, episodes, mask))

        return jax.lax.fori_loop(jnp.int32(0), max_over_vmap(length), add_step, GradientAccumulator.empty(policy))

    return UpdateRule(lambda _: None, lambda trainable, _, gradient: (apply_sgd(trainable, gradient), None), accumulate)
