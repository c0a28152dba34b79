"""EnvPool: C++ versions of many Gymnasium environments, stepped in threads."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reinforce_jax.core.spaces import Box, read_space
from reinforce_jax.environments.adapter import TimeLimitParams, remove_privileged_state
from reinforce_jax.environments.host import HostEnv, Pool, PoolStep, add_action_mask, get_subtree
from reinforce_jax.environments.host_info import InfoEntry, InfoShapes, find_shapes
from reinforce_jax.environments.types import Observation
from reinforce_jax.utils.validation import check_count

PACKAGE = "envpool"
_RESERVED_KWARGS = ("seed", "env_seed", "batch_size")
_MASK_NAMES = ("action_mask", "legal_action_mask")

# Task properties that EnvPool does not declare, as patterns that match "FAMILY/ID".
# These honor a `max_episode_steps` above their default. The others may have an internal time limit.
_EXTENDS_LIMIT = re.compile(r"(atari|box2d|classic_control|marlgrid|minigrid|mujoco.dmc|mujoco.gym|pgx|toy_text)/")
# These report their internal time limit as a termination.
_TERMINATES_AT_LIMIT = re.compile(
    r"jumanji/.*(Cleaner|Connector|Foraging|MMST|Maze|PacMan|Rescue|Rubiks|SlidingTile|Snake|Tetris|Warehouse)"
)
# These sample no random number after the reset.
_DETERMINISTIC = re.compile(
    r"(classic_control|mujoco.dmc|mujoco.gym)/|box2d/(Bipedal|CarRacing)|minigrid/(?!.*Dynamic)"
    r"|toy_text/(Catch|CliffWalking-|Taxi)|jumanji/(?!.*(2048|MMST|PacMan|Rescue|Snake|Tetris|Warehouse))"
)


def list_ids() -> list[str]:
    import envpool

    return sorted(envpool.list_all_envs())


def make_environment(
    name: str, /, num_envs: int = 256, adapter_version: int = 2, **kwargs: Any
) -> tuple[EnvPoolEnv, TimeLimitParams]:
    check_count("num_envs", num_envs)
    if reserved := [field for field in _RESERVED_KWARGS if field in kwargs]:
        raise ValueError(f"env_kwargs contains {reserved[0]}, which the agent sets for each batch. Remove it.")
    limit = kwargs.pop("max_episode_steps", None)
    env = EnvPoolEnv(name, kwargs, num_envs, adapter_version)
    return env, TimeLimitParams(env.default_limit if limit is None else limit)


class EnvPoolEnv(HostEnv):
    """An action_mask or legal_action_mask in `info` is added to the observation, as for Gymnasium."""

    def __init__(self, name: str, kwargs: Mapping[str, Any], num_envs: int, version: int) -> None:
        import envpool

        spec = envpool.make_spec(name, **kwargs)
        config = spec.config._asdict()
        if config["max_num_players"] > 1:
            raise ValueError(
                f"envpool/{name} has {config['max_num_players']} players, but REINFORCE trains one. "
                "Choose a single-player task."
            )
        self.make_vector_env = functools.partial(envpool.make_gymnasium, name, **kwargs)
        self._name, self._version = name, version
        self._task = f"{envpool.registration.registry.specs[name][0].removeprefix('envpool.')}/{name}"
        self.default_limit = config["max_episode_steps"]
        self.terminates_at_limit = bool(_TERMINATES_AT_LIMIT.match(self._task))
        if self._task.startswith("highway/") and version > 1:
            self.default_limit = config["duration"] * config["policy_frequency"]
        self._is_deterministic = config.get("repeat_action_probability") == 0  # Atari without sticky actions
        self._is_deterministic |= bool(_DETERMINISTIC.match(self._task)) and not config.get("is_slippery")
        self.thread_count = config["num_threads"]
        observation_space, self._mask_name = read_space(spec.gymnasium_observation_space), None
        if version > 1:
            observation_space = remove_privileged_state(observation_space)
            self._mask_name = next((key for key in _MASK_NAMES if f"info:{key}" in spec.state_array_spec), None)
        if self._mask_name is not None:
            mask_spec = spec.state_array_spec[f"info:{self._mask_name}"]
            observation_space = add_action_mask(observation_space, Box(0, 1, tuple(mask_spec.shape), mask_spec.dtype))
        super().__init__(read_space(spec.gymnasium_action_space), observation_space, num_envs)

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Observation:
        """Convert the results of EnvPool's `reset` or `step` to the observation that `agent.act` takes."""
        observation = observation if self._version == 1 else remove_privileged_state(observation)
        return observation if self._mask_name is None else add_action_mask(observation, info[self._mask_name])

    def check_time_limit(self, max_steps: int) -> None:
        if max_steps > self.default_limit and not _EXTENDS_LIMIT.match(self._task) and self._version > 1:
            hint = ", or raise env_kwargs.duration" if self._task.startswith("highway/") else ""
            raise ValueError(
                f"The time limit is {max_steps}, but envpool/{self._name} ends episodes after "
                f"{self.default_limit} steps. Lower the limit{hint}."
            )

    def check_groups(self) -> None:
        if not self._is_deterministic and self._version > 1:
            raise ValueError(
                f"EnvPool is seeded only at a reset, so episodes of envpool/{self._name} that share an initial state "
                "would also share all later randomness. Omit group_size, best_of and the greedy baseline, or use the "
                "task's Gymnasium or JAX version."
            )

    def make_pool(self, num_slots: int, max_steps: int, renders: bool = False) -> Pool:
        # EnvPool reports a termination at its limit as a truncation. Grid rewards depend on the exact limit.
        is_extended = _EXTENDS_LIMIT.match(self._task) and "grid/" not in self._task
        overrides: dict[str, Any] = {"max_episode_steps": max_steps + bool(is_extended)}
        return _EnvPool(self, overrides | ({"render_mode": "rgb_array"} if renders else {}), num_slots)

    def find_info_shapes(self, max_steps: int) -> InfoShapes:
        _, info = self.make_vector_env(num_envs=1).reset()  # every step has the same entries
        return {path: shape[1:] for path, shape in find_shapes(info).items()}


class _EnvPool(Pool):
    def __init__(self, env: EnvPoolEnv, kwargs: Mapping[str, Any], num_slots: int) -> None:
        super().__init__(env, num_slots)
        self._env, self._kwargs = env, kwargs
        self._vector_env: Any = None

    def reset(self, seeds: Sequence[int], step_seeds: Sequence[int] | None = None) -> None:
        """EnvPool accepts seeds only at construction, so this creates a new instance and ignores `step_seeds`."""
        self.close()
        thread_count = self._env.thread_count or min(len(seeds), os.process_cpu_count() or 1)
        self._vector_env = self._env.make_vector_env(
            num_envs=len(seeds), seed=list(seeds), num_threads=thread_count, **self._kwargs
        )
        self._store_result(*self._vector_env.reset())

    def step(self, slots: np.ndarray, actions: list[np.ndarray], entries: Sequence[InfoEntry] = ()) -> PoolStep:
        observation, *results, info = self._vector_env.step(self._action_structure.unflatten(actions), slots)
        self._store_result(observation, info)
        order = np.argsort(info["env_id"])  # its threads may finish in any order
        rewards, terminated, truncated = (values[order] for values in results)
        if self._env.terminates_at_limit and info["elapsed_step"][0] >= self._env.default_limit:
            terminated, truncated = np.zeros_like(terminated), np.ones_like(truncated)

        def read_column(entry: InfoEntry) -> np.ndarray:
            column = entry.find_value(info) if entry.known_paths is None else None
            return entry.convert_batch([entry.read_value({})] * len(slots) if column is None else column[order])

        return PoolStep(rewards, terminated, truncated, list(map(read_column, entries)))

    def _store_result(self, observation: Observation, info: Mapping[str, Any]) -> None:
        observation = self._env.observe(observation, info)
        self.store_observations(info["env_id"], [get_subtree(observation, path) for path in self._leaf_paths])

    def render_frame(self) -> np.ndarray:
        return self._vector_env.render()[0]

    def close(self) -> None:
        if self._vector_env is not None:
            self._vector_env.close()
            self._vector_env = None
