"""Pools built on Gymnasium's vector environments.

`VectorEnv.step` steps every instance and auto-resets those that are done, so it is never called: only the instances
with an active episode are stepped.
"""

import abc
import functools
import itertools
import operator
import random
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np

from reinforce_jax.core.spaces import Box, Discrete
from reinforce_jax.environments.host import Pool, PoolStep, get_subtree, mark_environment_errors
from reinforce_jax.environments.host_info import InfoEntry
from reinforce_jax.environments.state_keys import is_key
from reinforce_jax.environments.suites.gymnasium import GymnasiumEnv
from reinforce_jax.environments.types import Action, Observation
from reinforce_jax.utils.conversion import convert_value

type SeedPair = tuple[int, int | None]  # the reset seed and the step seed
type EnvFactory = Callable[[], gymnasium.Env]

_MAX_SEARCH_DEPTH = 2  # attribute levels below an environment or wrapper that are searched for random generators


class _VectorPool(Pool):
    def __init__(self, env: GymnasiumEnv, vector_env: gymnasium.vector.VectorEnv) -> None:
        super().__init__(env, vector_env.num_envs)
        self._vector_env, self._observe = vector_env, env.observe
        self._action_spaces = jax.tree.leaves(env.action_space())
        self._discrete_ranges = [
            (
                index,
                space.start_values,
                space.start_values + (np.reshape(space.sizes, space.shape) if space.sizes else space.n),
            )
            for index, space in enumerate(jax.tree.leaves(env.observation_space()))
            if isinstance(space, Discrete)
        ]

    @abc.abstractmethod
    def _reset_slots(self, seeds: list[SeedPair]) -> Iterable[tuple]: ...

    @abc.abstractmethod
    def _step_slots(self, slots: list[int], actions: list[Action]) -> Iterable[tuple]: ...

    def reset(self, seeds: Sequence[int], step_seeds: Sequence[int] | None = None) -> None:
        seed_pairs = list(itertools.zip_longest(seeds, step_seeds or []))
        with mark_environment_errors():
            observations = [self._copy_leaves(*result) for result in self._reset_slots(seed_pairs)]
        slots = np.arange(len(seeds))
        self.store_observations(slots, list(zip(*observations, strict=True)))
        self._check_discrete_ranges(slots)

    def step(self, slots: np.ndarray, actions: list[np.ndarray], entries: Sequence[InfoEntry] = ()) -> PoolStep:
        action_leaves = list(map(_unbatch_actions, self._action_spaces, actions, strict=True))
        if self._action_structure.num_nodes == 1:
            (slot_actions,) = action_leaves
        else:
            slot_actions = list(map(self._action_structure.unflatten, zip(*action_leaves, strict=True)))
        is_array_space, leaf_count, slot_list = self._leaf_paths == [()], len(self._leaf_paths), slots.tolist()
        buffer, converted_slots = self.observations[0], []
        slot_type = (buffer.dtype, buffer.shape[1:])
        # Flat lists convert to arrays fastest. Each slot appends three scalars, its leaves and its info values.
        scalars: list[float] = []
        leaves: list[np.ndarray] = []
        info_values: list[Any] = []
        with mark_environment_errors():
            # Each result is copied before the next instance steps, because instances may share an output array.
            results = self._step_slots(slot_list, slot_actions)
            for slot, (observation, reward, terminated, truncated, info) in zip(slot_list, results, strict=True):
                is_array = is_array_space and "action_mask" not in info
                if is_array and type(observation) is np.ndarray and (observation.dtype, observation.shape) == slot_type:
                    buffer[slot] = observation
                else:
                    converted_slots.append(slot)
                    leaves += [np.array(observation)] if is_array else self._copy_leaves(observation, info)
                if entries:
                    info_values += [entry.read_value(info) for entry in entries]
                reward = reward if isinstance(reward, float) else np.asarray(reward).item()
                scalars += (reward, not terminated, not truncated)  # `not` is the fastest conversion to bool
        table = np.array(scalars, np.float64)
        terminated, truncated = table[1::3] == 0, table[2::3] == 0
        if converted_slots:
            self.store_observations(np.array(converted_slots), [leaves[i::leaf_count] for i in range(leaf_count)])
        if self._discrete_ranges:
            self._check_discrete_ranges(slots[~(terminated | truncated)])
        columns = [entry.convert_batch(info_values[index :: len(entries)]) for index, entry in enumerate(entries)]
        return PoolStep(convert_value("The reward", table[0::3], np.float32), terminated, truncated, columns)

    def _copy_leaves(self, observation: Observation, info: Mapping[str, Any]) -> list[np.ndarray]:
        observation = self._observe(observation, info)
        return [np.array(get_subtree(observation, path)) for path in self._leaf_paths]

    def _check_discrete_ranges(self, slots: np.ndarray) -> None:
        """One-hot encoding would silently map a value outside its `Discrete` space to zeros."""
        for index, low, high in self._discrete_ranges:
            values = self.observations[index][slots]
            if np.count_nonzero(is_outside := (values < low) | (values >= high)):
                raise ValueError(
                    f"{self._leaf_labels[index]} holds {values[is_outside][0]}, which is outside its "
                    "observation_space. Correct the observation or the space."
                )

    def render_frame(self) -> np.ndarray:
        try:
            return np.array(self._vector_env.render()[0])
        except gymnasium.error.DependencyNotInstalled as error:
            raise ValueError(f"Gymnasium cannot render this environment: {error}") from error

    def close(self) -> None:
        self._vector_env.close()


class SyncPool(_VectorPool):
    def __init__(self, env: GymnasiumEnv, factory: EnvFactory, num_slots: int) -> None:
        with mark_environment_errors():
            vector_env = gymnasium.vector.SyncVectorEnv([factory] * num_slots, observation_mode="different")
        if len({id(instance.unwrapped) for instance in vector_env.envs}) < num_slots:
            raise ValueError(
                "The factory function returns the same environment every time, but each episode of a batch needs a "
                "separate instance. Create the environment inside the function."
            )
        super().__init__(env, vector_env)
        self._step_fns = [instance.step for instance in vector_env.envs]

    def _reset_slots(self, seeds: list[SeedPair]) -> Iterable[tuple]:
        return (_reset_env(instance, *pair) for instance, pair in zip(self._vector_env.envs, seeds, strict=False))

    def _step_slots(self, slots: list[int], actions: list[Action]) -> Iterable[tuple]:
        return map(operator.call, map(self._step_fns.__getitem__, slots), actions, strict=True)


class AsyncPool(_VectorPool):
    def __init__(self, env: GymnasiumEnv, factory: EnvFactory, num_slots: int) -> None:
        factories = [functools.partial(_SlotWrapper, factory, slot) for slot in range(num_slots)]
        with mark_environment_errors():  # "spawn", because a fork could deadlock on JAX's threads
            vector_env = gymnasium.vector.AsyncVectorEnv(
                factories, shared_memory=False, context="spawn", observation_mode="different"
            )
        super().__init__(env, vector_env)

    def _reset_slots(self, seeds: list[SeedPair]) -> Iterable[tuple]:
        return self._vector_env.call("reset_slot", seeds)[: len(seeds)]

    def _step_slots(self, slots: list[int], actions: list[Action]) -> Iterable[tuple]:
        results = self._vector_env.call("step_slot", dict(zip(slots, actions, strict=True)))
        return [results[slot] for slot in slots]


class _SlotWrapper(gymnasium.Wrapper):
    """Selects its slot's argument from a call that is broadcast to every worker process."""

    def __init__(self, factory: EnvFactory, slot: int) -> None:
        super().__init__(factory())
        self._slot = slot

    def reset_slot(self, seeds: list[SeedPair]) -> tuple | None:
        return _reset_env(self.env, *seeds[self._slot]) if self._slot < len(seeds) else None

    def step_slot(self, actions: dict[int, Action]) -> tuple | None:
        return self.env.step(actions[self._slot]) if self._slot in actions else None


def _reset_env(env: gymnasium.Env, seed: int, step_seed: int | None) -> tuple:
    result = env.reset(seed=seed)
    if step_seed is not None:
        _reseed_generators(env, step_seed)
    return result


def _reseed_generators(env: gymnasium.Env, seed: int) -> None:
    """Reseed in place, because `reset` may have stored references to `np_random` or created other generators."""
    visited = {id(env.np_random)}
    _reseed_generator(env.np_random, seed)

    def visit_attributes(owner: Any, path: str, depth: int) -> None:
        for name, value in list(vars(owner).items()):
            if id(value) in visited:
                continue
            if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
                visited.add(id(value))
                _reseed_generator(value, zlib.crc32(f"{seed}{path}.{name}".encode()))
            elif isinstance(value, jax.Array) and is_key(name, value):
                vars(owner)[name] = jax.random.fold_in(value, seed)
            elif isinstance(value, gymnasium.Env):
                visited.add(id(value))
                visit_attributes(value, f"{path}.{name}", 0)
            elif depth < _MAX_SEARCH_DEPTH and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
                visit_attributes(value, f"{path}.{name}", depth + 1)

    visit_attributes(env, "", 0)


def _reseed_generator(generator: np.random.Generator | np.random.RandomState | random.Random, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _unbatch_actions(space: Discrete | Box, actions: np.ndarray) -> list:
    """Return each slot's action as an element of the Gymnasium space. Each is a copy, which may be mutated."""
    if isinstance(space, Discrete) and not space.shape:
        return actions.tolist()
    if isinstance(space, Box) and actions.dtype != space.dtype:  # float32 may have rounded a bound outwards
        actions = np.clip(convert_value("The action", actions, space.dtype), space.low, space.high)
    return [np.array(action, space.dtype) for action in actions]
