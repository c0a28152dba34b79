"""Jumanji: combinatorial problems and games."""

import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.spaces import Box, Discrete
from reinforce_jax.environments.adapter import TimeLimitParams
from reinforce_jax.environments.state_keys import is_typed_key, replace_keys, restore_keys
from reinforce_jax.environments.types import EnvParams, EnvState, Observation, SpaceTree
from reinforce_jax.utils.tree_paths import get_entry
from reinforce_jax.utils.validation import check_count

PACKAGE = "jumanji"


class _GeneratorSpec(NamedTuple):
    """How to construct the generator that sets an environment's instance size."""

    class_path: str  # relative to `jumanji.environments`
    size_argument: str
    default_size: int
    get_defaults: Callable[[int], dict[str, Any]]  # the other arguments, for a size


def _get_cvrp_defaults(num_nodes: int) -> dict[str, int]:
    """The capacity is the conventional one for 10, 20, 50 and 100 customers, and is interpolated between them."""
    return {"max_capacity": round(np.interp(num_nodes, (10, 20, 50, 100), (20, 30, 40, 50))), "max_demand": 10}


_GENERATORS = {
    "TSP-v1": _GeneratorSpec("routing.tsp.generator:UniformGenerator", "num_cities", 20, lambda n: {}),
    "CVRP-v1": _GeneratorSpec("routing.cvrp.generator:UniformGenerator", "num_nodes", 20, _get_cvrp_defaults),
    "Knapsack-v1": _GeneratorSpec(
        "packing.knapsack.generator:RandomGenerator", "num_items", 50, lambda n: {"total_budget": min(n / 4, 25.0)}
    ),
}

# The maximum episode length of each environment that has no `time_limit`.
_MAX_EPISODE_LENGTHS: dict[str, Callable[[Any], int]] = {
    "BinPack": lambda env: env.generator.max_num_items,
    "CVRP": lambda env: 2 * env.num_nodes,  # back to the depot after every customer
    "FlatPack": lambda env: env.num_blocks,
    "GraphColoring": lambda env: env.num_nodes,
    "JobShop": lambda env: env.num_jobs * env.max_num_ops * env.max_op_duration,
    "Knapsack": lambda env: env.num_items,
    "Minesweeper": lambda env: env.num_rows * env.num_cols - env.num_mines,
    "Sudoku": lambda env: 81,
    "TSP": lambda env: env.num_cities,
}


def list_ids() -> list[str]:
    import jumanji

    return sorted(jumanji.registered_environments())


def make_environment(name: str, /, adapter_version: int = 2, **kwargs: Any) -> tuple[JumanjiEnv, TimeLimitParams]:
    import jumanji

    if name in _GENERATORS and "generator" not in kwargs:
        class_path, size_argument, default_size, get_defaults = _GENERATORS[name]
        arguments = {key: kwargs.pop(key) for key in (size_argument, *get_defaults(default_size)) if key in kwargs}
        if arguments:
            size = arguments.setdefault(size_argument, default_size)
            check_count(size_argument, size, 2)
            generator_class = pkgutil.resolve_name(f"jumanji.environments.{class_path}")
            kwargs["generator"] = generator_class(**get_defaults(size) | arguments)
    env, params = from_jumanji(jumanji.make(name, **kwargs))
    env.version = adapter_version
    return env, params


def from_jumanji(env: Any, max_steps: int | None = None) -> tuple[JumanjiEnv, TimeLimitParams]:
    """Adapt a Jumanji environment to gymnax's interface.

    Args:
        env: A single-agent Jumanji environment. An outermost `AutoResetWrapper` is removed.
        max_steps: The time limit. Defaults to `env.time_limit`, or else to the maximum episode length for the
            instance size.

    Returns:
        `(env, env_params)`, as `reinforce` takes them.
    """
    env = _remove_auto_reset(env)
    if getattr(env, "num_agents", 1) > 1 or hasattr(env, "_num_vehicles") or env.reward_spec.shape not in ((), (1,)):
        raise ValueError(
            f"{type(env.unwrapped).__name__} has several agents, and REINFORCE trains one. "
            "Choose a single-agent environment."
        )
    if max_steps is None:
        length_fns = [_MAX_EPISODE_LENGTHS.get(cls.__name__) for cls in type(env.unwrapped).__mro__]
        max_length = next((get_length(env.unwrapped) for get_length in length_fns if get_length), None)
        max_steps = getattr(env, "time_limit", max_length)
    return JumanjiEnv(env), TimeLimitParams(max_steps)


def _remove_auto_reset(env: Any) -> Any:
    """`AutoResetWrapper` replaces an episode's last observation and state with the next episode's first."""
    from jumanji import wrappers

    while type(env) is wrappers.AutoResetWrapper:
        env = env._env
    inner = env
    while isinstance(inner, wrappers.Wrapper):
        if isinstance(inner, wrappers.AutoResetWrapper | wrappers.VmapWrapper | wrappers.VmapAutoResetWrapper):
            raise ValueError(
                f"The environment is wrapped in {type(inner).__name__}, but the agent resets and batches episodes "
                "itself. Remove that wrapper."
            )
        inner = inner._env
    return env


class JumanjiEnv:
    """Multi-discrete actions become one `Discrete`, unless their components have equal sizes and no joint mask."""

    version = 2

    def __init__(self, env: Any) -> None:
        self.jumanji, self.name = env, type(env.unwrapped).__name__
        spec, mask = env.action_spec, get_entry(env.observation_spec, "action_mask")
        self._component_sizes: tuple[int, ...] = ()
        self._action_space = _convert_spec(spec)
        if hasattr(spec, "num_values") and spec.shape:
            sizes = tuple(np.ravel(spec.num_values).tolist())
            if len(set(sizes)) == 1 and (mask is None or mask.shape == (*spec.shape, sizes[0]) != sizes):
                self._action_space = Discrete(sizes[0], spec.shape, spec.dtype)
            else:
                self._component_sizes, self._action_space = sizes, Discrete(math.prod(sizes), (), spec.dtype)

    def action_space(self, params: EnvParams = None) -> SpaceTree:
        return self._action_space

    def observation_space(self, params: EnvParams = None) -> SpaceTree:
        return _convert_spec(self.jumanji.observation_spec)

    def reset(self, key: jax.Array, params: EnvParams = None) -> tuple[Observation, EnvState]:
        state, timestep = self.jumanji.reset(key)
        # Jumanji's states store two words of raw key data, regardless of JAX's default PRNG implementation.
        state = jax.tree.map(lambda leaf: jax.random.key_data(leaf)[..., :2] if is_typed_key(leaf) else leaf, state)
        return self._get_observation(timestep), state

    def step(self, key: jax.Array, state: EnvState, action: jax.Array, params: EnvParams = None) -> tuple:
        if self._component_sizes:
            action = jnp.stack(jnp.unravel_index(action, self._component_sizes)).reshape(self.jumanji.action_spec.shape)
        seeded_state = state if self.version == 1 else replace_keys(state, key)
        next_state, timestep = self.jumanji.step(seeded_state, action)
        next_state = next_state if self.version == 1 else restore_keys(next_state, state)
        observation, done = self._get_observation(timestep), timestep.last()
        terminated = done & jnp.all(timestep.discount == 0) & self._is_true_termination(seeded_state, action)
        info = {**(timestep.extras or {}), "final_observation": observation}
        return observation, next_state, timestep.reward, terminated, done & ~terminated, info

    def _is_true_termination(self, state: EnvState, action: jax.Array) -> jax.Array | bool:
        """Jumanji reports its time limit as a termination. Repeating the step with a lower `step_count` detects that.

        Only the done flag of the repeated step is used, and the compiler shares its computation with the real step.
        """
        if not (hasattr(self.jumanji, "time_limit") and hasattr(state, "step_count")):
            return True
        fields = {"step_count": state.step_count - 1}
        rewound_state = state._replace(**fields) if isinstance(state, tuple) else state.replace(**fields)  # type: ignore[attr-defined]
        return (state.step_count + 1 < self.jumanji.time_limit) | self.jumanji.step(rewound_state, action)[1].last()

    def _get_observation(self, timestep: Any) -> Observation:
        observation = timestep.observation
        if self._component_sizes and hasattr(observation, "action_mask"):
            return observation._replace(action_mask=observation.action_mask.ravel())
        return observation


def _convert_spec(spec: Any) -> SpaceTree:
    if children := getattr(spec, "_specs", None):
        return {name: _convert_spec(child) for name, child in children.items()}
    if hasattr(spec, "num_values") and not spec.shape:
        return Discrete(int(spec.num_values), (), spec.dtype)
    return Box(getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf), spec.shape, spec.dtype)
