"""Checks of the environment contract. Each error names the field and the fix."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.core.spaces import convert_action, read_space
from reinforce_jax.environments.types import Env, EnvParams, EnvState
from reinforce_jax.utils.tree_paths import format_path, get_leaves_by_name


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """gymnax relies on implicit dtype and rank promotion, which the caller may have disabled."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def diagnose_env_params(env: Env, env_params: EnvParams) -> Iterator[None]:
    """Attribute an exception to callable or batched `env_params`. Neither is an error if `env` accepts it."""
    try:
        yield
    except Exception as error:
        if callable(env_params) and not dataclasses.is_dataclass(env_params):
            raise make_params_error("is callable") from error
        fields, defaults = get_leaves_by_name(env_params), get_leaves_by_name(getattr(env, "default_params", None))
        leading_axes = {np.shape(field)[:1] for field in fields.values()}
        if not defaults and len(fields) > 1 and len(leading_axes) == 1:  # as in the output of `jax.vmap`
            defaults = dict.fromkeys(fields, 0)
        for name in sorted(fields.keys() & defaults.keys()):
            if callable(fields[name]) and not callable(defaults[name]):
                raise make_params_error(f"has a callable in {name}") from error
            if np.ndim(fields[name]) > np.ndim(defaults[name]):
                raise make_params_error(f"has a batch axis in {name}, of size {len(fields[name])}") from error
        raise


def make_params_error(problem: str) -> ValueError:
    return ValueError(
        f"env_params {problem}. Pass the values for one environment. To train on several, use jax.vmap over a "
        "function that builds the agent; to vary them between episodes, sample them in the environment's reset."
    )


def promote_state(initial_state: EnvState, infer_next_state: Callable[[EnvState], EnvState]) -> EnvState:
    """Return the state's shapes and dtypes. A Python scalar from `reset` takes the dtype that `step` returns."""

    def promote_leaf(reset_leaf: Any, step_leaf: Any) -> jax.ShapeDtypeStruct:
        is_python_scalar = reset_leaf.weak_type or (reset_leaf.dtype == bool and reset_leaf.shape == ())
        with standard_promotion():
            dtype = jnp.result_type(reset_leaf, step_leaf) if is_python_scalar else reset_leaf.dtype
        return jax.ShapeDtypeStruct(reset_leaf.shape, dtype)

    strongly_typed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), initial_state)
    next_state = infer_next_state(strongly_typed)
    _check_same_structure("state", initial_state, next_state)
    return jax.tree.map(promote_leaf, initial_state, next_state)


def check_same_types(name: str, from_reset: Any, from_step: Any) -> None:
    """Raise for the first leaf whose shape or dtype differs between `reset` and `step`."""
    _check_same_structure(name, from_reset, from_step)
    for (path, old), new in zip(jax.tree.leaves_with_path(from_reset), jax.tree.leaves(from_step), strict=True):
        with standard_promotion():
            may_promote = new.weak_type or all(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in (old, new))
            is_same_dtype = old.dtype == new.dtype or (may_promote and jnp.result_type(old, new) == old.dtype)
        if old.shape != new.shape or not is_same_dtype:
            field = f"{name}.{format_path(path)}" if path else name
            raise ValueError(
                f"The environment's {field} is {old.dtype}{list(old.shape)} after reset but "
                f"{new.dtype}{list(new.shape)} after step. Compiled loops require a constant shape and dtype: "
                "cast or reshape it in reset or in step."
            )


def check_final_observation(env: Env, env_params: EnvParams) -> None:
    """Run one step to check that `env` reports truncation and the final observation, as bootstrapping requires."""
    with jax.ensure_compile_time_eval(), standard_promotion():
        key, action_space = jax.random.key(0), read_space(env.action_space(env_params))
        action = convert_action(jax.tree.map(lambda space: jnp.zeros(space.shape), action_space), action_space)
        _, state = env.reset(key, env_params)
        observation, _, _, *done_flags, info = env.step(key, state, action, env_params)
        if len(done_flags) == 1 and "truncated" not in info:
            raise ValueError(
                "The environment's step returns five values, whose `done` does not distinguish truncation from "
                "termination, as bootstrap requires. Return (observation, state, reward, terminated, truncated, info)."
            )
        leaves, final_leaves = jax.tree.leaves(observation), jax.tree.leaves(info.get("final_observation"))
        is_equal = [jnp.array_equal(*pair, equal_nan=True) for pair in zip(leaves, final_leaves, strict=False)]
        is_valid = jnp.any(jnp.stack([jnp.any(flag) for flag in done_flags])) | jnp.all(jnp.asarray(is_equal, bool))
        if len(leaves) != len(final_leaves) or not (isinstance(is_valid, jax.core.Tracer) or is_valid):
            raise ValueError(
                'bootstrap reads the final observation from info["final_observation"], which is missing or differs '
                "from the step's observation. A wrapper that changes observations must change that entry too."
            )


def _check_same_structure(name: str, from_reset: Any, from_step: Any) -> None:
    if jax.tree.structure(from_reset) != jax.tree.structure(from_step):  # type: ignore[operator]
        raise ValueError(
            f"The environment's {name} is a {type(from_reset).__name__} with fields "
            f"{list(get_leaves_by_name(from_reset))} after reset but a {type(from_step).__name__} with "
            f"{list(get_leaves_by_name(from_step))} after step. Return the same type and fields from both."
        )
