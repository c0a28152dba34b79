"""The options that define a policy-gradient estimate, and their validation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.core.baseline_types import Baseline
from reinforce_jax.core.hooks import (
    LossHook,
    LossStep,
    RewardHook,
    RewardStep,
    call_hook,
    environment_reward,
    reinforce_loss,
)
from reinforce_jax.estimation.backends import Implementation
from reinforce_jax.networks.policy import Carry, Policy, PolicyVariables
from reinforce_jax.rollouts.initial_states import InitialStates, check_multistart
from reinforce_jax.utils.validation import check_complete_groups, check_count, check_range


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorOptions:
    """The fields are the arguments of `reinforce`. Invalid values raise here, and not at the first update."""

    policy: Policy
    baseline: Baseline
    num_episodes: int
    gamma: ArrayLike
    discount_gradient: bool = False
    entropy_coef: ArrayLike | Callable[[jax.Array], ArrayLike] = 0.0
    bootstrap: bool = False
    mesh: jax.sharding.Mesh | None = None  # of the devices that share each batch, on one axis
    loss: LossHook = reinforce_loss
    reward: RewardHook = environment_reward
    starts: InitialStates | None = None
    multistart: bool = False
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        policy, baseline = self.policy, self.baseline
        check_count("episodes_per_update", self.num_episodes)
        check_complete_groups(self.num_episodes, baseline.group_size)
        check_range("gamma", self.gamma, 0, 1)
        if not callable(self.entropy_coef):
            check_range("entropy_coef", self.entropy_coef, 0)
        if self.has_entropy_bonus and not policy.has_entropy:
            raise ValueError("The network's distribution has no entropy(), which the bonus needs. Pass entropy_coef=0.")
        if self.bootstrap and not policy.has_value:
            raise ValueError("bootstrap needs a value function. Use the baseline value() or value_head().")
        if baseline.undiscounted and (
            self.discount_gradient or (not isinstance(self.gamma, jax.core.Tracer) and self.gamma != 1)
        ):
            raise ValueError(
                "This baseline compares undiscounted totals, so a discount would have no effect. "
                "Leave gamma and discount_gradient out, or discount in the reward hook."
            )
        if self.multistart:
            check_multistart(policy, baseline.group_size, "Give the baseline a group_size.")
        jax.eval_shape(self._call_baseline, jax.ShapeDtypeStruct((1, self.num_episodes), jnp.float32))
        if (self.loss, self.reward) != (reinforce_loss, environment_reward):
            observation, info = policy.environment.observation, policy.environment.info
            jax.eval_shape(self._call_hooks, policy.shapes, policy.carry, observation, policy.sample, info)

    @property
    def has_entropy_bonus(self) -> bool:
        coef = self.entropy_coef
        return callable(coef) or isinstance(coef, jax.core.Tracer) or bool(coef != 0)

    def _call_baseline(self, returns: jax.Array) -> jax.Array:
        greedy = returns[0] if self.baseline.plays_greedy else None
        return self.baseline(returns, rewards=returns, values=returns if self.policy.has_value else None, greedy=greedy)

    def _call_hooks(self, weights: PolicyVariables, carry: Carry, observation: Any, sample: Any, info: dict) -> None:
        _, distribution, value, inputs = self.policy.apply_policy(weights, carry, observation)
        scalar, time = jnp.float32(0), jnp.int32(0)
        call_hook("reward", self.reward, RewardStep(observation, sample, scalar, time, scalar, info, *inputs))
        step = LossStep(observation, sample, scalar, time, distribution.unwrapped, scalar, scalar, value, *inputs)
        call_hook("loss", self.loss, step)
