"""Navix: MiniGrid's grid worlds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.spaces import Discrete
from reinforce_jax.environments.adapter import Adapter, StepResult, TimeLimitParams
from reinforce_jax.environments.types import EnvState
from reinforce_jax.utils.validation import make_unknown_name_error

PACKAGE = "navix"
_CATEGORICAL_VIEWS = ("categorical", "categorical_first_person")
_SYMBOLIC_VIEWS = ("symbolic", "symbolic_first_person", *_CATEGORICAL_VIEWS)
_IMAGE_VIEWS = ("rgb", "rgb_first_person")


def list_ids() -> list[str]:
    import navix

    return sorted(navix.registry())


def make_environment(
    name: str, /, one_hot: bool = True, adapter_version: int = 2, **kwargs: Any
) -> tuple[NavixEnv, TimeLimitParams]:
    """`observation_fn` may be a name in `navix.observations`. Without `one_hot`, categories are numeric features."""
    import navix

    if isinstance(view := kwargs.get("observation_fn"), str):
        if view not in _SYMBOLIC_VIEWS + _IMAGE_VIEWS:
            raise make_unknown_name_error("observation_fn", view, _SYMBOLIC_VIEWS + _IMAGE_VIEWS)
        kwargs["observation_fn"] = getattr(navix.observations, view)
    env = navix.make(name, **kwargs)
    return NavixEnv(env, one_hot, adapter_version), TimeLimitParams(env.max_steps)


class NavixEnv(Adapter):
    def __init__(self, env: Any, one_hot: bool, version: int) -> None:
        import navix

        self._is_symbolic = env.observation_fn in [getattr(navix.observations, view) for view in _SYMBOLIC_VIEWS]
        # Navix declares 9 or 256 categories, but the largest entity id is the player's.
        category_count, shape = int(navix.entities.EntityIds.PLAYER) + 1, env.observation_space.shape
        space, self._padding_category = Discrete(category_count, shape), None
        is_categorical = env.observation_fn in [getattr(navix.observations, view) for view in _CATEGORICAL_VIEWS]
        if is_categorical and one_hot and version > 1:
            # These views also contain −1 for a wall, and 100 outside the grid, which is mapped to the next unused id.
            space, self._padding_category = Discrete(category_count + 2, shape, start=-1), category_count
        super().__init__(env, Discrete(len(env.action_set)), space if self._is_symbolic and one_hot else None, version)

    def reset_state(self, key: jax.Array, params: TimeLimitParams) -> EnvState:
        timestep = self.suite_env.reset(key)
        if self._is_symbolic:  # the cache is an image of the grid, which every episode's state would otherwise contain
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return timestep

    def step_state(self, key: jax.Array, state: EnvState, action: jax.Array, params: TimeLimitParams) -> StepResult:
        env = self.suite_env.replace(max_steps=params.max_steps_in_episode)
        timestep = env._step(state, action)  # `step` would also compute a reset at every step
        return StepResult(timestep, timestep.reward, timestep.is_termination(), timestep.is_truncation(), timestep.info)

    def get_observation(self, state: EnvState) -> jax.Array:
        if self._padding_category is None:
            return state.observation
        return jnp.minimum(state.observation, self._padding_category)

    def render_frame(self, state: EnvState) -> np.ndarray:
        import navix

        navix_state = jax.device_put(state.state)
        cache = navix.rendering.cache.RenderingCache.init(navix_state.grid)
        return np.asarray(navix.observations.rgb(navix_state.replace(cache=cache)))
