"""XLand-MiniGrid: grid worlds with egocentric observations."""

from typing import Any

import jax
import numpy as np

from reinforce_jax.core.spaces import Discrete
from reinforce_jax.environments.adapter import Adapter, StepResult, TimeLimitParams
from reinforce_jax.environments.types import EnvState

PACKAGE = "xminigrid"


def list_ids() -> list[str]:
    import xminigrid

    return sorted(xminigrid.registered_environments())


def make_environment(name: str, /, one_hot: bool = True, **kwargs: Any) -> tuple[XMiniGridEnv, TimeLimitParams]:
    """Without `one_hot`, categories are numeric features."""
    import xminigrid

    if name.startswith("XLand") and "ruleset" not in kwargs:
        raise ValueError(
            f"{name} has no goal, and so no reward, without a ruleset. Choose a MiniGrid-… task, or call "
            f'rj.make("xminigrid/{name}", ruleset=...), from a module:factory on the command line.'
        )
    env, suite_params = xminigrid.make(name, **kwargs)
    return XMiniGridEnv(env, suite_params, one_hot), TimeLimitParams(suite_params.max_steps)


class XMiniGridEnv(Adapter):
    def __init__(self, env: Any, suite_params: Any, one_hot: bool) -> None:
        from xminigrid.core.constants import NUM_COLORS, NUM_TILES

        observation_space = Discrete(max(NUM_TILES, NUM_COLORS), env.observation_shape(suite_params))
        super().__init__(env, Discrete(env.num_actions(suite_params)), observation_space if one_hot else None)
        self.suite_params = suite_params

    def reset_state(self, key: jax.Array, params: TimeLimitParams) -> EnvState:
        return self.suite_env.reset(self.suite_params, key)

    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: TimeLimitParams) -> StepResult:
        timestep = self.suite_env.step(self.suite_params.replace(max_steps=params.max_steps_in_episode), state, action)
        terminated = timestep.discount == 0
        return StepResult(timestep, timestep.reward, terminated, timestep.last() & ~terminated)

    def get_observation(self, state: EnvState) -> jax.Array:
        return state.observation

    def render_frame(self, state: EnvState) -> np.ndarray:
        return self.suite_env.render(self.suite_params.replace(render_mode="rgb_array"), state)
