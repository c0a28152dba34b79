"""Craftax: open-ended survival, with achievements."""

import dataclasses
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from reinforce_jax.core.spaces import Discrete
from reinforce_jax.environments.adapter import Adapter, StepResult
from reinforce_jax.environments.types import EnvState, Observation

PACKAGE = "craftax"
# Craftax depends on pygame, which has no wheel for Python 3.14 and which only its interactive scripts use.
POST_INSTALL_COMMAND = "pip install --no-deps craftax"


def list_ids() -> list[str]:
    return [f"Craftax-{game}{view}-v1" for game in ("Classic-", "") for view in ("Symbolic", "Pixels")]


def make_environment(name: str, /, **kwargs: Any) -> tuple[CraftaxEnv, dict[str, Any]]:
    """`kwargs` are fields of Craftax's `StaticEnvParams`, and `env_params` has the fields of its `EnvParams`."""
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    env = type(env)(env.static_env_params.replace(**kwargs))
    params = dataclasses.asdict(env.default_params)
    params["max_steps_in_episode"] = params.pop("max_timesteps")
    return CraftaxEnv(env, "Symbolic" in name), params


class CraftaxEnv(Adapter):
    def __init__(self, env: Any, is_symbolic: bool) -> None:
        super().__init__(env, Discrete(env.num_actions))
        self._module, self._is_symbolic = sys.modules[type(env).__module__], is_symbolic

    def _make_suite_params(self, params: dict[str, Any]) -> Any:
        """Disable Craftax's time limit, so that `done` means termination."""
        fields = {name: value for name, value in params.items() if name != "max_steps_in_episode"}
        return self.suite_env.default_params.replace(**fields, max_timesteps=jnp.iinfo(jnp.int32).max)

    def reset_state(self, key: jax.Array, params: dict[str, Any]) -> EnvState:
        return self.suite_env.reset_env(key, self._make_suite_params(params))[1]

    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: dict[str, Any]) -> StepResult:
        _, state, reward, done, _ = self.suite_env.step_env(key, state, action, self._make_suite_params(params))
        # Craftax reports achievements only when `done`, which would omit those of a truncated episode.
        compute_info = getattr(self._module, "compute_score", None) or self._module.log_achievements_to_info
        info = unflatten_dict(compute_info(state, True), sep="/")  # so that one name tracks all the achievements
        return StepResult(state, reward, done, state.timestep >= params["max_steps_in_episode"], info)

    def get_observation(self, state: EnvState) -> Observation:
        observation = self.suite_env.get_obs(state)
        if not self._is_symbolic:
            return observation
        # As booleans, the map takes a quarter of the memory and is not normalized.
        shape = self._module.get_map_obs_shape()
        map_view, status = jnp.split(observation, [math.prod(shape)])
        return {"map": map_view.reshape(shape) != 0, "status": status}
