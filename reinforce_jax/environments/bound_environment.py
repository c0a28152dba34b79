"""The interface through which rollouts use an environment."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.core.spaces import Box, Discrete
from reinforce_jax.environments.state_keys import is_typed_key
from reinforce_jax.environments.types import Action, EnvState, Observation, SpaceTree
from reinforce_jax.utils.indexing import make_zeros
from reinforce_jax.utils.jaxpr_analysis import CostEstimate
from reinforce_jax.utils.tree_paths import format_path, is_subpath


class Transition(NamedTuple):
    """The result of one step. It is undefined after the episode has ended."""

    observation: Observation  # the final observation, if this step ends the episode
    state: EnvState
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict  # numeric entries only
    tracked: dict[str, jax.Array]  # the tracked entries of `info` as float32, by dotted name
    # Only `repeat_actions` sets these two.
    step_count: Any = None  # the number of environment steps taken
    substep_history: Any = None  # the state and reward after each environment step


@dataclasses.dataclass(frozen=True, eq=False)
class BoundEnvironment:
    """An environment's pure functions for one episode, with `env_params` bound, and the shapes of their values."""

    sample_initial_state: Callable[[jax.Array], tuple[Observation, EnvState]]  # as `env.reset`
    reset_to_state: Callable[[Observation, EnvState], tuple[Observation, EnvState]]  # converts that pair for `step`
    step: Callable[[jax.Array, EnvState, Action], Transition]
    max_steps: int
    action_space: SpaceTree
    observation_spaces: tuple[Discrete | Box, ...]  # one per observation leaf
    track: Mapping[str, str]  # "sum" or "last" for each entry of `Transition.tracked`
    # `ShapeDtypeStruct` trees: of the result of `sample_initial_state`, and of the fields of a `Transition`.
    initial_state: tuple[Observation, EnvState]
    observation: Observation
    state: EnvState
    info: dict
    tracked: dict[str, jax.ShapeDtypeStruct]
    get_env_state: Callable[[EnvState], EnvState] = lambda state: state  # removes what `repeat_actions` adds to a state
    action_repeat: int = 1  # environment steps per action
    sparse_leaves: tuple[bool, ...] = ()  # whether each observation leaf is likely to be mostly zeros
    step_cost: CostEstimate = CostEstimate()  # the cost of one environment step

    @property
    def observation_size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.observation))

    def reset(self, key: jax.Array) -> tuple[Observation, EnvState]:
        return self.reset_to_state(*self.sample_initial_state(key))

    def make_zero_observation(self) -> Observation:
        return make_zeros(self.observation)

    def pack_observation(self, observation: Observation) -> list[jax.Array]:
        """Flatten each leaf for storage, and cast the binary leaves to booleans."""
        pairs = zip(jax.tree.leaves(observation), self.observation_spaces, strict=True)
        return [leaf.ravel().astype(space.dtype) for leaf, space in pairs]

    def unpack_observation(self, packed: list[jax.Array]) -> Observation:
        templates, structure = jax.tree.flatten(self.observation)
        pairs = zip(packed, templates, strict=True)
        leaves = [leaf.reshape(template.shape).astype(template.dtype) for leaf, template in pairs]
        return jax.tree.unflatten(structure, leaves)


def repeat_actions(inner: BoundEnvironment, repeat_count: int) -> BoundEnvironment:
    """Repeat each action for `repeat_count` steps, or until the episode ends.

    Rewards are summed. So are the entries of `info`, as float32, unless they are tracked as "last".
    """
    summed_names = [name for name, mode in inner.track.items() if mode == "sum"]

    def accumulate_entry(path: tuple, total: jax.Array, value: jax.Array) -> jax.Array:
        name = format_path(path)
        if inner.track.get(name) == "last" or is_subpath(name, "final_observation") or is_typed_key(value):
            return value
        return total.astype(jnp.float32) + value.astype(jnp.float32)

    info_shapes = jax.eval_shape(lambda info: jax.tree.map_with_path(accumulate_entry, info, info), inner.info)

    def reset_to_state(observation: Observation, env_state: EnvState) -> tuple[Observation, EnvState]:
        observation, state = inner.reset_to_state(observation, env_state)
        return observation, (state, jnp.int32(0))

    def step(key: jax.Array, state_and_time: EnvState, action: Action) -> Transition:
        state, time = state_and_time

        def run_substep(total: Transition, key: jax.Array) -> tuple[Transition, tuple]:
            substep, step_count = inner.step(key, total.state, action), total.step_count + 1
            updated = substep._replace(
                truncated=substep.truncated | (time + step_count >= inner.max_steps),
                tracked=substep.tracked | {name: total.tracked[name] + substep.tracked[name] for name in summed_names},
                reward=total.reward + substep.reward,
                info=jax.tree.map_with_path(accumulate_entry, total.info, substep.info),
                step_count=step_count,
            )
            done = total.terminated | total.truncated
            total = jax.tree.map(lambda old, new: jax.lax.select(done, old, new), total, updated)
            return total, (substep.state, substep.reward)

        observation, info, tracked = make_zeros((inner.observation, info_shapes, inner.tracked))
        done = jnp.bool(False)
        initial = Transition(observation, state, jnp.float32(0), done, done, info, tracked, jnp.int32(0))
        total, history = jax.lax.scan(run_substep, initial, jax.random.split(key, repeat_count))
        return total._replace(state=(total.state, time + total.step_count), substep_history=history)

    return dataclasses.replace(
        inner,
        reset_to_state=reset_to_state,
        step=step,
        action_repeat=repeat_count,
        info=info_shapes,
        max_steps=-(-inner.max_steps // repeat_count),
        state=(inner.state, jax.ShapeDtypeStruct((), jnp.int32)),
        get_env_state=lambda state: inner.get_env_state(state[0]),
    )
