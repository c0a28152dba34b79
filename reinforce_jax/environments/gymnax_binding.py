"""Builds a `BoundEnvironment` from any object with gymnax's interface."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.spaces import Box, Discrete, convert_action, get_jax_dtype, read_space
from reinforce_jax.environments import validation
from reinforce_jax.environments.adapter import Adapter
from reinforce_jax.environments.bound_environment import BoundEnvironment, Transition, repeat_actions
from reinforce_jax.environments.host import HostEnv, bind_host_environment
from reinforce_jax.environments.info_tracking import filter_arrays, get_tracked_entries, resolve_track_modes
from reinforce_jax.environments.suites.gymnasium import is_gymnasium
from reinforce_jax.environments.suites.jumanji import JumanjiEnv
from reinforce_jax.environments.types import Action, Env, EnvParams, EnvState, Observation
from reinforce_jax.utils.jaxpr_analysis import estimate_cost, find_binary_outputs, find_sparse_outputs
from reinforce_jax.utils.prng import make_abstract_key
from reinforce_jax.utils.tree_paths import format_path, get_entry, get_leaves_by_name
from reinforce_jax.utils.validation import check_count

_LIMIT_FIELD = "max_steps_in_episode"


def bind_environment(
    env: Env,
    env_params: EnvParams,
    max_steps: int | None = None,
    action_repeat: int = 1,
    *,
    final_observations: bool = False,
    track: Mapping[str, str] | None = None,
    full_info: bool = False,
    allows_padding: bool = False,
) -> BoundEnvironment:
    """Validate `env` and bind `env_params` to it.

    `final_observations` makes the step that ends an episode return the final observation, even after an auto-reset.
    `track` maps entries of `info` to "sum" or "last". A `HostEnv` provides the others only with `full_info`.
    With `allows_padding`, `max_steps` is only an array length, so it may exceed the environment's time limit.
    """
    check_count("action_repeat", action_repeat)
    track = {} if track is None else track
    if isinstance(env, HostEnv):
        return bind_host_environment(env, get_time_limit(env_params, max_steps), action_repeat, track, full_info)
    if is_gymnasium(env):
        raise ValueError(
            f"env is the Gymnasium environment {env}. Call rj.from_gymnasium with its id or a factory function, "
            "and pass the two results as env and env_params."
        )
    for method in ("reset", "step", "action_space"):
        if not hasattr(env, method):
            raise ValueError(
                f"{type(env).__name__} has no {method} method, so it is not an environment. "
                "Pass the two values that gymnax.make returns, as env and env_params."
            )
    with validation.diagnose_env_params(env, env_params):
        limit = get_time_limit(env_params, max_steps)
        limited_params = _apply_time_limit(env, env_params, limit, allows_padding)
        bound = _trace_environment(env, limited_params, limit, final_observations, track)
    if "action_mask" in bound.info and "action_mask" not in ".".join(get_leaves_by_name(bound.observation)):
        warnings.warn(
            'info["action_mask"] does not mask the actions, because reset returns no info for the first step. '
            'Put the mask in the observation, as {"observation": ..., "action_mask": ...}.',
            stacklevel=3,
        )
    if action_repeat == 1 and isinstance(env, Adapter):
        action_repeat = env.action_repeat
    return bound if action_repeat == 1 else repeat_actions(bound, action_repeat)


def _trace_environment(
    env: Env, env_params: EnvParams, limit: int, final_observations: bool, track: Mapping[str, str]
) -> BoundEnvironment:
    action_space = read_space(env.action_space(env_params))
    action = jax.tree.map(lambda space: jax.ShapeDtypeStruct(space.shape, get_jax_dtype(space)), action_space)
    key = make_abstract_key()
    reset_env, step_env = map(jax.jit, _make_reset_and_step(env, env_params, final_observations))
    observation, initial_state = jax.eval_shape(reset_env, key)
    state = validation.promote_state(initial_state, lambda state: jax.eval_shape(step_env, key, state, action).state)
    shapes = jax.eval_shape(step_env, key, state, action)
    if final_observations and not is_plain_gymnax(env):
        validation.check_final_observation(env, env_params)
    validation.check_same_types("state", state, shapes.state)
    validation.check_same_types("observation", observation, shapes.observation)
    modes = resolve_track_modes(track, shapes.info)
    template = shapes._replace(observation=observation, state=state)

    def step(key: jax.Array, state: EnvState, action: Action) -> Transition:
        transition = _cast_tree(step_env(key, state, convert_action(action, action_space)), template)
        return transition._replace(tracked=get_tracked_entries(transition.info, modes))

    # The observation leaves are the first outputs of both jaxprs.
    reset_jaxpr, step_jaxpr = reset_env.trace(key).jaxpr, step_env.trace(key, state, action).jaxpr
    is_binary = map(all, zip(find_binary_outputs(reset_jaxpr), find_binary_outputs(step_jaxpr), strict=False))
    spaces = tuple(
        Box(0, 1, space.shape, np.dtype(bool)) if is_binary_leaf and isinstance(space, Box) else space
        for space, is_binary_leaf in zip(_read_spaces(env, env_params, observation), is_binary, strict=False)
    )
    return BoundEnvironment(
        sample_initial_state=reset_env,
        reset_to_state=lambda *initial: _cast_tree(initial, (observation, state)),
        step=step,
        max_steps=limit,
        action_space=action_space,
        observation_spaces=spaces,
        track=modes,
        initial_state=(observation, initial_state),
        observation=observation,
        state=state,
        info=shapes.info,
        tracked=jax.eval_shape(lambda info: get_tracked_entries(info, modes), shapes.info),
        sparse_leaves=tuple(find_sparse_outputs(step_jaxpr)[: len(spaces)]),
        step_cost=estimate_cost(step_jaxpr),
    )


def _cast_tree[Tree](tree: Tree, template: Tree) -> Tree:
    def cast_leaf(leaf: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
        return leaf if jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key) else jnp.asarray(leaf, target.dtype)

    return jax.tree.map(cast_leaf, tree, template)


def get_time_limit(env_params: EnvParams, max_steps: int | None) -> int:
    if max_steps is not None:
        check_count("max_steps", max_steps)
        return max_steps
    limit = get_entry(env_params, _LIMIT_FIELD)
    if np.size(limit) != 1 or (limit is None and callable(env_params)):
        raise validation.make_params_error("is callable" if limit is None else f"has a batch axis in {_LIMIT_FIELD}")
    if isinstance(limit, jax.core.Tracer):
        raise ValueError(
            f"env_params.{_LIMIT_FIELD} is traced, but the time limit determines array sizes. "
            "Pass max_steps= as a Python int."
        )
    if not _is_finite_limit(limit):
        raise ValueError(
            f"The environment has no time limit (env_params.{_LIMIT_FIELD} is {limit}), but REINFORCE "
            "requires finite episodes. Set that field, or pass max_steps= (--max-steps)."
        )
    return int(np.ceil(limit))


def _apply_time_limit(env: Env, env_params: EnvParams, limit: int, allows_padding: bool) -> EnvParams:
    """Return `env_params` under which `env` does not truncate an episode before `limit` steps."""
    env_limit: Any
    if isinstance(env, JumanjiEnv):
        env_limit, setting = getattr(env.jumanji, "time_limit", None), "its time_limit"
    else:
        env_limit, setting = get_entry(env_params, _LIMIT_FIELD), f"env_params.{_LIMIT_FIELD}"
    if isinstance(env_limit, jax.core.Tracer) or not _is_finite_limit(env_limit) or limit <= np.ceil(env_limit):
        return env_params
    if isinstance(env, Adapter):
        override = {_LIMIT_FIELD: limit}
        return env_params | override if isinstance(env_params, dict) else env_params._replace(**override)
    if not allows_padding and (isinstance(env, JumanjiEnv) or hasattr(env, "is_truncated")):
        raise ValueError(
            f"max_steps is {limit}, but the environment itself ends episodes after {env_limit} steps. "
            f"Raise {setting}, or lower max_steps."
        )
    return env_params


def _is_finite_limit(limit: Any) -> bool:
    return isinstance(limit, jax.core.Tracer) or (limit is not None and 1 <= float(limit) < 2**31 - 1)


def _is_truncated(env: Env, state: EnvState, env_params: EnvParams) -> jax.Array | bool:
    """Call `env.is_truncated`, unless it is gymnax's default and `env_params` has no time limit for it to read."""
    if _inherits_gymnax_method(env, "is_truncated"):
        if not _is_finite_limit(get_entry(env_params, _LIMIT_FIELD)):
            return False
        if not hasattr(state, "time"):
            raise ValueError("The environment's state has no field `time`. Add one that counts the episode's steps.")
    return env.is_truncated(state, env_params)


def _inherits_gymnax_method(env: Env, method: str) -> bool:
    base = getattr(sys.modules.get("gymnax.environments.environment"), "Environment", None)
    return (
        base is not None
        and isinstance(env, base)
        and getattr(getattr(env, method), "__func__", None) is getattr(base, method)
    )


def is_plain_gymnax(env: Env) -> bool:
    """Whether `reset_env` and `step_env` can replace `reset` and `step` without bypassing a wrapper or an override."""
    return _inherits_gymnax_method(env, "step") and _inherits_gymnax_method(env, "reset")


def _make_reset_and_step(env: Env, env_params: EnvParams, final_observations: bool) -> tuple[Callable, Callable]:
    """Normalize gymnax's three step signatures: `step_env`, and `step` with five or six results."""
    is_plain = is_plain_gymnax(env)
    step_method = "step_env" if is_plain else "step"  # gymnax's `step` also computes a reset at every step

    @validation.standard_promotion()
    def reset(key: jax.Array) -> tuple[Observation, EnvState]:
        result = (env.reset_env if is_plain else env.reset)(key, env_params)
        if not isinstance(result, tuple) or len(result) != 2:
            raise ValueError("The environment's reset must return the pair (observation, state).")
        return result

    @validation.standard_promotion()
    def step(key: jax.Array, state: EnvState, action: Action) -> Transition:
        result = getattr(env, step_method)(key, state, action, env_params)
        if len(result) not in (5, 6) or not isinstance(result[-1], dict):
            raise ValueError(
                f"The environment's {step_method} returns {len(result)} values, ending in a "
                f"{type(result[-1]).__name__}. Return (observation, state, reward, terminated, "
                f"{'' if is_plain else 'truncated, '}info), where info is a dict."
            )
        observation, state, reward, terminated, *optional_flags, info = result
        if is_plain:
            truncated = _is_truncated(env, state, env_params)
        elif optional_flags:
            (truncated,) = optional_flags
        elif (truncated := info.get("truncated")) is not None:
            terminated = info.get("terminated", jnp.logical_and(terminated, jnp.logical_not(truncated)))
        reward, terminated = _to_scalar("reward", reward, jnp.float32), _to_scalar("terminated", terminated, bool)
        truncated = _to_scalar("truncated", False if truncated is None else truncated, bool)
        final_observation = info.get("final_observation", observation)
        if final_observations and not is_plain and final_observation is not observation:
            # `step` may have auto-reset. Before the episode ends, keep `observation`, which a wrapper may transform.
            with contextlib.suppress(ValueError):  # `check_final_observation` reports a mismatch
                done = terminated | truncated
                observation = jax.tree.map(lambda *pair: jnp.where(done, *pair), final_observation, observation)
        return Transition(observation, state, reward, terminated, truncated, filter_arrays(info), tracked={})

    return reset, step


def _to_scalar(name: str, value: Any, dtype: jax.typing.DTypeLike) -> jax.Array:
    if not hasattr(value, "shape") and not np.isscalar(value) or np.size(value) != 1:
        raise ValueError(
            f"The environment's step returns `{name}` with shape {jax.tree.map(np.shape, value)}. "
            "REINFORCE trains one agent on one reward: reduce it to a scalar in a wrapper."
        )
    return jnp.asarray(value).astype(dtype).reshape(())


def infer_observation_spaces(env: Env, env_params: EnvParams) -> tuple[Observation, dict[str, Discrete | Box]]:
    """Return the observation's shapes, and the space of each leaf by dotted name. Only `reset` is traced."""
    if isinstance(env, HostEnv):
        return env.observation_shapes, get_leaves_by_name(env.observation_space())
    reset, _ = _make_reset_and_step(env, env_params, final_observations=False)
    observation, _ = jax.eval_shape(reset, make_abstract_key())
    return observation, dict(
        zip(get_leaves_by_name(observation), _read_spaces(env, env_params, observation), strict=True)
    )


def _read_spaces(env: Env, env_params: EnvParams, observation: Observation) -> list[Discrete | Box]:
    """Shapes and dtypes come from `observation`. The declared space only determines which leaves are `Discrete`."""
    try:
        declared = read_space(env.observation_space(env_params))
    except AttributeError, NotImplementedError:
        declared = None

    def read_leaf_space(path: tuple, leaf: jax.ShapeDtypeStruct) -> Discrete | Box:
        if isinstance(space := get_entry(declared, format_path(path)), Discrete):
            return dataclasses.replace(space, shape=leaf.shape, dtype=leaf.dtype)
        return Box(-np.inf, np.inf, leaf.shape, leaf.dtype)

    return [read_leaf_space(path, leaf) for path, leaf in jax.tree.leaves_with_path(observation)]
