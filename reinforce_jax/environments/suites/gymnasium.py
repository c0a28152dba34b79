"""Gymnasium: any environment with its interface, stepped in Python."""

import contextlib
import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from reinforce_jax.core.spaces import Box, Discrete, read_space
from reinforce_jax.environments.adapter import TimeLimitParams
from reinforce_jax.environments.host import (
    HostEnv,
    Pool,
    add_action_mask,
    describe_observation_leaf,
    get_subtree,
    mark_environment_errors,
)
from reinforce_jax.environments.host_info import InfoShapes, find_shapes
from reinforce_jax.environments.info_tracking import is_numeric
from reinforce_jax.environments.types import Env, Observation
from reinforce_jax.utils.tree_paths import get_entry
from reinforce_jax.utils.validation import check_count, make_unknown_name_error

PACKAGE = "gymnasium"
# Gymnasium's error message recommends a package that has no build for Python 3.14.
_BOX2D_HINT = 'it needs Box2D. Run: pip install "reinforce-jax[gymnasium]" && pip install --no-build-isolation box2d-py'
_VECTORIZATION_MODES = ("sync", "async")
_MAX_TRIAL_EPISODES, _MAX_TRIAL_STEPS = 16, 1000  # no trial episode starts after either total is reached


def list_ids() -> list[str]:
    import gymnasium

    return sorted(gymnasium.registry)


def from_gymnasium(
    env: str | Callable[..., Any], /, *, vectorization_mode: str = "sync", num_envs: int | None = None, **kwargs: Any
) -> tuple[GymnasiumEnv, TimeLimitParams]:
    """Adapt a Gymnasium environment.

    Args:
        env: A Gymnasium id, or a factory function that returns a new environment at every call.
        vectorization_mode: "sync" steps all instances in this process, and "async" starts one process per instance.
        num_envs: The maximum number of instances. Defaults to 256, or under "async" to the number of usable cores.
        **kwargs: Passed to `gymnasium.make` or to the factory function.

    Returns:
        `(env, env_params)`, as `reinforce` takes them.

    >>> from_gymnasium("CartPole-v1")[1].max_steps_in_episode
    500
    """
    if vectorization_mode not in _VECTORIZATION_MODES:
        raise make_unknown_name_error("vectorization_mode", str(vectorization_mode), _VECTORIZATION_MODES)
    if num_envs is None:
        num_envs = 256 if vectorization_mode == "sync" else os.process_cpu_count() or 1
    check_count("num_envs", num_envs)
    if not isinstance(env, str) and not callable(env):
        raise ValueError(
            f"env is {env!r}, but each episode of a batch needs a separate instance. "
            "Pass an id, or a factory function such as `lambda: Wrapper(gymnasium.make(...))`."
        )
    host_env = GymnasiumEnv(env, kwargs, vectorization_mode, num_envs)
    return host_env, TimeLimitParams(host_env.default_limit)


make_environment = from_gymnasium


def is_gymnasium(env: Env) -> bool:
    """Whether `env` is a Gymnasium `Env` or `VectorEnv`. This does not import Gymnasium."""
    bases = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
    return bool(bases & {("gymnasium", "Env"), ("gymnasium", "VectorEnv")})


class GymnasiumEnv(HostEnv):
    """`info["action_mask"]`, if present, is added to the observation, where the policy reads it."""

    def __init__(self, source: str | Callable[..., Any], kwargs: Mapping[str, Any], mode: str, num_envs: int) -> None:
        import gymnasium
        from gymnasium.wrappers import TimeLimit

        self._source, self._kwargs, self._mode = source, dict(kwargs), mode
        with contextlib.closing(_make_first_instance(source, kwargs)) as env:
            wrappers = _list_wrappers(env)
            _check_no_running_statistics(wrappers)
            limits = [wrapper._max_episode_steps for wrapper in wrappers if isinstance(wrapper, TimeLimit)]
            self.default_limit = min(limits, default=getattr(env.spec, "max_episode_steps", None))
            if isinstance(source, str):  # store the spec, because the id may not be registered in a worker process
                self._spec = dataclasses.replace(gymnasium.spec(env.unwrapped.spec.id), order_enforce=False)
                if (replaceable_limit := kwargs.get("max_episode_steps") or self._spec.max_episode_steps) in limits:
                    limits.remove(replaceable_limit)
            self._fixed_limit = min(limits, default=None)
            self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
            self._can_render = "rgb_array" in env.metadata.get("render_modes", ())
            action_space, declared_space = read_space(env.action_space), read_space(env.observation_space)
            observation, info = _validate_reset(env)
        space = jax.tree.map_with_path(functools.partial(_validate_leaf_space, observation), declared_space)
        self._default_mask = None  # allows every action
        self._reads_info_mask = not (isinstance(space, dict) and "action_mask" in space)
        mask = jax.tree.map_with_path(functools.partial(_read_mask, info.get("action_mask")), action_space)
        if self._reads_info_mask and jax.tree.leaves(mask):
            self._default_mask = jax.tree.map(np.ones_like, mask)
            space = add_action_mask(space, jax.tree.map(lambda leaf: Box(0, 1, leaf.shape, leaf.dtype), mask))
        super().__init__(action_space, space, num_envs)

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Observation:
        """Convert the results of the environment's `reset` or `step` to the observation that `agent.act` takes."""

        def read_leaf_mask(path: tuple, space: Discrete | Box) -> np.ndarray | None:
            mask, default_mask = _read_mask(info["action_mask"], path, space), get_subtree(self._default_mask, path)
            if mask is not None and default_mask is None:
                raise ValueError(
                    'info["action_mask"] contains a mask that the first reset did not return, so the policy has no '
                    "input for it. Return the complete mask from every reset, as ones if all actions are allowed."
                )
            return default_mask if mask is None else mask

        has_mask = self._reads_info_mask and "action_mask" in info
        mask = jax.tree.map_with_path(read_leaf_mask, self._action_space) if has_mask else self._default_mask
        return observation if self._default_mask is None else add_action_mask(observation, mask)

    def check_time_limit(self, max_steps: int) -> None:
        if self._fixed_limit is not None and max_steps > self._fixed_limit:
            raise ValueError(
                f"The time limit is {max_steps}, but the environment's TimeLimit wrapper ends episodes after "
                f"{self._fixed_limit} steps. Increase that wrapper's limit in the factory function."
            )

    def make_pool(self, num_slots: int, max_steps: int, renders: bool = False) -> Pool:
        from reinforce_jax.environments.vector_pool import AsyncPool, SyncPool

        if renders and not self._can_render:
            raise ValueError('This environment cannot be rendered: its metadata["render_modes"] has no "rgb_array".')
        pool_class = AsyncPool if self._mode == "async" and not renders else SyncPool
        return pool_class(self, self._make_factory(max_steps, renders), num_slots)

    def _make_factory(self, max_steps: int, renders: bool = False) -> Callable[[], Env]:
        import gymnasium

        if not isinstance(self._source, str):
            factory = functools.partial(self._source, **self._kwargs)
            return (lambda: _enable_rendering(factory())) if renders else factory
        # The collector applies the time limit, so `TimeLimit` is needed only if a registered wrapper may read it.
        limit = max_steps if self._spec.additional_wrappers else -1
        overrides: dict[str, Any] = {"max_episode_steps": limit, "disable_env_checker": True}
        if renders:
            overrides["render_mode"] = "rgb_array"
        return functools.partial(gymnasium.make, self._spec, **self._kwargs | overrides)

    def find_info_shapes(self, max_steps: int) -> InfoShapes:
        """Run complete episodes of random actions, because some entries occur only at the last step."""
        shapes: InfoShapes = {}
        step_count = 0
        is_scalar_discrete = isinstance(self._action_space, Discrete) and not self._action_space.shape
        with mark_environment_errors(), contextlib.closing(self._make_factory(max_steps)()) as env:
            env.action_space.seed(0)
            for seed in range(_MAX_TRIAL_EPISODES):
                observation, info = env.reset(seed=seed)
                shapes = find_shapes(info) | shapes
                for _ in range(max_steps):
                    mask = get_entry(self.observe(observation, info), "action_mask") if is_scalar_discrete else None
                    allowed = None if mask is None else (np.asarray(mask) != 0).astype(np.int8)
                    observation, _, terminated, truncated, info = env.step(env.action_space.sample(allowed))
                    shapes, step_count = shapes | find_shapes(info), step_count + 1
                    if terminated or truncated:
                        break
                if step_count >= _MAX_TRIAL_STEPS:
                    break
        return shapes


def _read_mask(masks: Any, path: tuple, space: Discrete | Box) -> np.ndarray | None:
    """Convert the mask of one action leaf from Gymnasium's format to `[*space.shape, space.n]`."""

    def pad_mask(mask: Any, depth: int, size: int) -> Any:  # the masks of `MultiDiscrete` components differ in length
        return [pad_mask(child, depth - 1, size) for child in mask] if depth else np.pad(mask, (0, size - len(mask)))

    if not isinstance(space, Discrete) or (mask := get_subtree(masks, path)) is None:
        return None
    if space.shape and isinstance(mask, tuple):
        mask = pad_mask(mask, len(space.shape), space.n)
    mask = np.asarray(mask)
    if space.n == 2 and mask.shape == space.shape:  # `MultiBinary`: 0 and 1 force that value, and 2 allows both
        return np.stack([mask != 1, mask != 0], -1)
    return mask


def _make_first_instance(source: str | Callable[..., Any], kwargs: Mapping[str, Any]) -> Env:
    import gymnasium

    try:
        env = gymnasium.make(source, **kwargs) if isinstance(source, str) else source(**kwargs)
    except gymnasium.error.Error as error:  # an unknown or deprecated id, or a missing package
        hint = _BOX2D_HINT if str(error).startswith("Box2D is not installed") else error
        raise ValueError(f"Gymnasium cannot make {source}: {hint}") from error
    if not isinstance(env, gymnasium.Env) or isinstance(env, gymnasium.vector.VectorEnv):
        raise ValueError(f"The factory function returns a {type(env).__name__}. Return one gymnasium.Env per call.")
    return env


def _list_wrappers(env: Env) -> list[Env]:
    import gymnasium

    return [env, *_list_wrappers(env.env)] if isinstance(env, gymnasium.Wrapper) else []


def _check_no_running_statistics(wrappers: list[Env]) -> None:
    from gymnasium.wrappers.utils import RunningMeanStd

    for wrapper in wrappers:
        has_statistics = any(isinstance(value, RunningMeanStd) for value in vars(wrapper).values())
        if has_statistics and getattr(wrapper, "update_running_mean", True):
            raise ValueError(
                f"The wrapper {type(wrapper).__name__} keeps running statistics, which would differ between "
                "environment instances and would not be saved with the policy. Remove it. normalize_observations=True "
                "normalizes observations, and a baseline with scale=True makes the reward scale irrelevant."
            )


def _enable_rendering(env: Env) -> Env:
    env.unwrapped.render_mode = "rgb_array"
    return env


def _validate_reset(env: Env) -> tuple[Observation, Mapping[str, Any]]:
    """Return `env.reset(seed=0)`, after checking its format and that it is reproducible."""
    with mark_environment_errors():
        result = env.reset(seed=0)
    if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
        raise ValueError("The environment's reset must return the pair (observation, info), where info is a dict.")
    observation = copy.deepcopy(result[0])
    with mark_environment_errors():
        second_observation, info = env.reset(seed=0)
    pairs = zip(jax.tree.leaves(observation), jax.tree.leaves(second_observation), strict=False)
    if not all(np.allclose(first, second, 1e-5, 1e-5, equal_nan=True) for first, second in pairs if is_numeric(first)):
        warnings.warn(
            "The environment's reset returns different observations for the same seed, so runs will not be "
            "reproducible. In reset, call super().reset(seed=seed) and sample only from self.np_random.",
            stacklevel=4,
        )
    return observation, info


def _validate_leaf_space(observation: Observation, path: tuple, space: Discrete | Box) -> Discrete | Box:
    """Check one leaf of the declared space against `observation`, and return the space in which it is stored."""
    leaf = np.asarray(get_subtree(observation, path))
    if leaf.shape != space.shape and not leaf.size == np.prod(space.shape) == 1 or not is_numeric(leaf):
        raise ValueError(
            f"{describe_observation_leaf(path)} is {leaf.dtype}{list(leaf.shape)}, but its observation_space declares "
            f"{np.dtype(space.dtype)}{list(space.shape)}. Correct the observation or the space."
        )
    if isinstance(space, Discrete):
        is_multi_binary = space.n == 2 and space.shape and space.start == 0 and space.sizes is None
        return Box(0, 1, space.shape, np.dtype(bool)) if is_multi_binary else space
    return dataclasses.replace(space, dtype=np.dtype(np.float32)) if leaf.dtype.kind == "f" else space
