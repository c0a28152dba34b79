"""The base class of the adapters for suites whose state contains the observation, the reward and the done flags."""

import abc
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from reinforce_jax.core.spaces import Box, Discrete
from reinforce_jax.environments.state_keys import replace_keys, restore_keys
from reinforce_jax.environments.types import EnvParams, EnvState, Observation


class TimeLimitParams(NamedTuple):
    """The `env_params` of a suite whose only parameter is the time limit."""

    max_steps_in_episode: int | None


class StepResult(NamedTuple):
    state: EnvState
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False
    info: dict[str, Any] | None = None


class Adapter(abc.ABC):
    """Implements gymnax's interface, without auto-reset. Only categorical observations declare a space."""

    action_repeat = 1  # the task's default, which applies unless the agent's `action_repeat` exceeds 1

    def __init__(
        self, suite_env: Any, action_space: Discrete | Box, observation_space: Discrete | None = None, version: int = 2
    ) -> None:
        self.suite_env, self.version = suite_env, version
        self._action_space, self._observation_space = action_space, observation_space

    @abc.abstractmethod
    def reset_state(self, key: jax.Array, params: EnvParams) -> EnvState: ...

    @abc.abstractmethod
    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: EnvParams) -> StepResult:
        """Step the suite's environment. If the suite applies a time limit, it must be the one in `params`."""

    @abc.abstractmethod
    def get_observation(self, state: EnvState) -> Observation: ...

    def action_space(self, params: EnvParams = None) -> Discrete | Box:
        return self._action_space

    def observation_space(self, params: EnvParams = None) -> Discrete:
        if self._observation_space is None:
            raise NotImplementedError("This adapter declares observation_space only for categorical observations.")
        return self._observation_space

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[Observation, EnvState]:
        state = self.reset_state(key, params)
        return self.get_observation(state), state

    def step(self, key: jax.Array, state: EnvState, action: jax.Array, params: EnvParams) -> tuple:
        result = self.step_state(key, state if self.version == 1 else replace_keys(state, key), action, params)
        next_state = result.state if self.version == 1 else restore_keys(result.state, state)
        observation = self.get_observation(next_state)
        info = {**(result.info or {}), "final_observation": observation}
        return observation, next_state, result.reward, result.terminated, result.truncated, info


def remove_privileged_state(observation: Observation) -> Observation:
    """Remove from an observation, or its space, the entry that Playground's tasks withhold from the policy."""
    if not isinstance(observation, dict):
        return observation
    return {name: value for name, value in observation.items() if name != "privileged_state"}
