"""Brax: continuous control of rigid bodies."""

from typing import Any

import jax

from reinforce_jax.core.spaces import Box
from reinforce_jax.environments.adapter import Adapter, StepResult, TimeLimitParams, remove_privileged_state
from reinforce_jax.environments.types import EnvState, Observation

PACKAGE = "brax"


def list_ids() -> list[str]:
    from brax import envs

    return sorted(envs._envs)


def make_environment(name: str, /, episode_length: int = 1000, **kwargs: Any) -> tuple[BraxEnv, TimeLimitParams]:
    from brax import envs

    return BraxEnv(envs.get_environment(name, **kwargs)), TimeLimitParams(episode_length)


class BraxEnv(Adapter):
    """Without Brax's training wrappers there is no time limit, so `done` means termination."""

    def __init__(self, env: Any, version: int = 2, action_repeat: int = 1) -> None:
        super().__init__(env, Box(-1.0, 1.0, (env.action_size,)), version=version)
        self.action_repeat = action_repeat

    def reset_state(self, key: jax.Array, params: TimeLimitParams) -> EnvState:
        return self.suite_env.reset(key)

    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: TimeLimitParams) -> StepResult:
        state = jax.tree.map(lambda leaf: leaf, state)  # a copy, because Brax mutates the state's dicts
        state = self.suite_env.step(state, action)
        return StepResult(state, state.reward, state.done != 0, info=state.metrics)

    def get_observation(self, state: EnvState) -> Observation:
        return state.obs if self.version == 1 else remove_privileged_state(state.obs)
