"""REINFORCE with one optimiser step for each batch of complete episodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from reinforce_jax.agents import defaults
from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.learner import Clock, Learner
from reinforce_jax.agents.optimizer_rule import make_optimizer_rule
from reinforce_jax.agents.policy_factory import make_policy
from reinforce_jax.core.baselines import Baseline
from reinforce_jax.core.hooks import LossHook, RewardHook, environment_reward, reinforce_loss
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.estimation.backends import Implementation
from reinforce_jax.estimation.estimator import Estimator
from reinforce_jax.rollouts.initial_states import InitialStates, validate_initial_states
from reinforce_jax.rollouts.layout import make_mesh


def reinforce(
    env: Any,
    env_params: Any,
    *,
    network: Any = None,
    optimizer: optax.GradientTransformation | optax.MultiSteps | None = None,
    baseline: Baseline | None = defaults.BASELINE,
    gamma: ArrayLike | None = None,
    discount_gradient: bool = False,
    entropy_coef: ArrayLike | Callable[[jax.Array], ArrayLike] | None = None,
    episodes_per_update: int = defaults.EPISODES_PER_UPDATE,
    normalize_observations: bool | None = None,
    bootstrap: bool = False,
    max_steps: int | None = None,
    action_repeat: int = 1,
    action_mask: str | None = "action_mask",
    devices: Sequence[jax.Device] | None = None,
    loss: LossHook = reinforce_loss,
    reward: RewardHook = environment_reward,
    track: Mapping[str, str] | None = None,
    starts: InitialStates | None = None,
    multistart: bool = False,
    clock: Clock = "updates",
    implementation: Implementation | None = None,
) -> Agent:
    """Build an agent that takes one optimiser step on −(1/N)·Σ_i Σ_t log π(a_it|s_it)·A_it for every N episodes.

    With neither an `optimizer` nor a `baseline`, it uses the default hyperparameters, which scale the advantages
    and add an entropy bonus. With either, nothing is scaled or added unless you ask for it.

    Args:
        env, env_params: as `make` or `gymnax.make` returns them.
        network: a Linen module, an NNX or Equinox factory, or a pair `(init, apply)`, for one observation.
            Default: chosen from the environment's spaces.
        optimizer: used as given. Nothing else clips or rescales the gradient.
        baseline: one of `baselines`, or None.
        gamma: the discount of the returns. Default: 0.99, or 1 under a baseline that compares undiscounted totals.
        discount_gradient: weigh step t by γ^t, which gives the gradient of the discounted return.
        entropy_coef: the weight of the entropy bonus, or a function of the `clock`.
        episodes_per_update: N.
        normalize_observations: standardise them by running statistics. Default: only when `network`
            is left out, so that a user-supplied network gets the raw observations.
        bootstrap: end a truncated episode's return with V(last observation) instead of 0.
        max_steps: a static time limit. Default: `env_params.max_steps_in_episode`.
        action_repeat: repeat each action for this many steps. γ then applies once per action.
        action_mask: the observation's entry that masks the actions, if it has one.
        devices: split each batch of episodes over these. The baseline and all statistics use the entire batch.
        loss: maps a `LossStep` to a scalar, which is summed over all episodes' steps and divided by N. The entropy
            and value terms are added to that.
        reward: maps a `RewardStep` to the reward that the returns sum. No gradient flows through it, and
            metrics and evaluations still report the environment's reward.
        track: entries of the environment's `info` to report for each episode, each with "sum" or "last".
        starts: `(observations, env_states)` to train on, as `jax.vmap(env.reset)` gives them. Each episode, or
            each group, draws one uniformly.
        multistart: the episodes of a group take different allowed first actions, and that step gets no gradient.
        clock: "updates" or "steps": the count that `entropy_coef` is called with. With "steps", an
            optimiser that takes extra arguments also gets `env_steps=`.
        implementation: "xla" or "triton". Default: Triton kernels on a GPU, where they can run this, and else XLA.

    Returns:
        An `Agent`.
    """
    optimizer, baseline, gamma, entropy_schedule = defaults.resolve_hyperparameters(optimizer, baseline, gamma)
    rule = make_optimizer_rule(optimizer, baseline, clock)
    has_hook = reward is not environment_reward
    environment = bind_environment(
        env, env_params, max_steps, action_repeat, final_observations=bootstrap, track=track, full_info=has_hook
    )
    network, policy = make_policy(environment, network, baseline, normalize_observations, action_mask)
    estimator = Estimator(
        policy,
        baseline,
        episodes_per_update,
        gamma,
        discount_gradient=discount_gradient,
        entropy_coef=defaults.resolve_entropy_coef(entropy_coef, entropy_schedule, policy.has_entropy),
        bootstrap=bootstrap,
        mesh=make_mesh(devices),
        loss=loss,
        reward=reward,
        starts=validate_initial_states(starts, environment),
        multistart=multistart,
        implementation=implementation,
    )
    return Agent(Learner(estimator, rule, clock), network)
