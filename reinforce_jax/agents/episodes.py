"""Complete episodes as padded arrays, for `Agent.play` and for users' training loops."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax import compiler
from reinforce_jax.environments.gymnax_binding import bind_environment, get_time_limit
from reinforce_jax.estimation.backends import Implementation, select_backend
from reinforce_jax.networks.adapters import Network
from reinforce_jax.networks.policy import Policy, PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk, StepData, merge_leading_axes
from reinforce_jax.rollouts.collector import RolloutCollector
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics
from reinforce_jax.rollouts.initial_states import InitialStates, check_multistart, validate_initial_states
from reinforce_jax.rollouts.layout import BatchLayout, make_layout
from reinforce_jax.rollouts.memory_budget import check_episodes_memory
from reinforce_jax.rollouts.spec import RolloutSpec
from reinforce_jax.utils.batching import count_iterations
from reinforce_jax.utils.indexing import arange_int32, make_zeros, scatter_rows, update_rows
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.shapes import find_shape_differences
from reinforce_jax.utils.validation import check_complete_groups, check_count


class Episodes(NamedTuple):
    """Arrays `[T, N, ...]`, where T is the time limit. All are 0 where `mask` is false."""

    observations: Any
    actions: Any  # as sampled, before any clipping or squashing
    rewards: jax.Array
    mask: jax.Array  # true up to and including each episode's last step


class _StaticArguments(NamedTuple):
    apply: Callable
    initial_carry: Callable | None
    env: Any
    env_params: tuple[Any, tuple]  # the tree structure, and the leaves with None for each array
    num_episodes: int
    max_steps: int
    greedy: bool
    group_size: int
    action_mask: str | None
    multistart: bool
    implementation: Implementation | None


def rollout(
    policy: Callable,
    params: Any,
    env: Any,
    env_params: Any,
    key: jax.Array,
    num_episodes: int,
    *,
    max_steps: int | None = None,
    greedy: bool = False,
    group_size: int = 1,
    initial_carry: Callable | None = None,
    action_mask: str | None = "action_mask",
    starts: InitialStates | None = None,
    multistart: bool = False,
    reuse: Episodes | None = None,
    implementation: Implementation | None = None,
) -> Episodes:
    """Collect `num_episodes` complete episodes. No gradient flows through them.

    Args:
        policy: `policy(params, observation)` returns logits or a distribution, for one observation.
        params: any pytree that `policy` takes.
        env, env_params: as `gymnax.make` returns them.
        key: with an episode's index, it determines all of that episode's randomness.
        num_episodes: N.
        max_steps: T, a static time limit. Default: `env_params.max_steps_in_episode`.
        greedy: take each distribution's mode.
        group_size: this many consecutive episodes share one initial state.
        initial_carry: `initial_carry(params, observation)`, for a recurrent policy. That is then called as
            `policy(params, carry, observation)` and returns `(carry, output)`.
        action_mask: the observation's entry that masks the actions, if it has one.
        starts: `(observations, env_states)` as `jax.vmap(env.reset)` gives them. Episode or group i begins at row i.
        multistart: the episodes of a group take different allowed first actions. Leave that step out of your loss.
        reuse: an earlier result of the same shapes. Carried through a `scan`, its arrays are cleared only up to its
            longest episode, which is far faster than allocating new ones when the time limit is long.
        implementation: "xla" or "triton". Default: Triton kernels on a GPU, where they can run this, and else XLA.

    Returns:
        `Episodes` with arrays `[T, N, ...]`.
    """
    check_count("num_episodes", num_episodes)
    check_count("group_size", group_size)
    check_complete_groups(num_episodes, group_size)
    # Python numbers in env_params may set shapes, so only its arrays are traced.
    leaves, structure = jax.tree.flatten(env_params)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}
    static_params = structure, tuple(None if i in arrays else leaf for i, leaf in enumerate(leaves))
    max_steps = get_time_limit(env_params, max_steps)
    options = num_episodes, max_steps, greedy, group_size, action_mask, multistart, implementation
    static = _StaticArguments(policy, initial_carry, env, static_params, *options)
    return _run_rollout((params, arrays, starts, reuse), key, static)


@ignore_ambient_mesh
@functools.partial(jax.jit, static_argnums=2)
def _run_rollout(traced: tuple, key: jax.Array, static: _StaticArguments) -> Episodes:
    params, arrays, starts, reuse = jax.lax.stop_gradient(traced)
    structure, leaves = static.env_params
    env_params = jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
    environment = bind_environment(static.env, env_params, static.max_steps, allows_padding=True)
    network = Network(lambda key, observation: params, static.apply, static.initial_carry)
    policy = Policy(environment, network, action_mask=static.action_mask)
    starts = validate_initial_states(starts, environment, static.num_episodes // static.group_size)
    if static.multistart:
        check_multistart(policy, static.group_size, "Pass a group_size.")
    layout = make_layout(policy, static.num_episodes, static.group_size)
    spec = RolloutSpec(policy, layout, static.greedy, starts=starts, multistart=static.multistart)
    collector = select_backend(spec, static.implementation).make_collector(spec)
    return record_episodes(collector, PolicyVariables(params), key, reuse)[0]


class EpisodeSink(NamedTuple):
    """A sink that fills in `Episodes`."""

    rows: StepData  # [T·N, ...], by step index, with flat observations

    @staticmethod
    def from_zeros(zeros: Episodes) -> EpisodeSink:
        observations = [leaf.reshape(zeros.mask.size, -1) for leaf in jax.tree.leaves(zeros.observations)]
        return EpisodeSink(StepData(observations, *merge_leading_axes((zeros.actions, zeros.rewards)), None))

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> EpisodeSink:
        steps = jax.tree.map(lambda new, old: new.astype(old.dtype), chunk.steps._replace(values=None), self.rows)
        return EpisodeSink(scatter_rows(self.rows, steps, chunk.get_step_indices(layout)))

    def to_episodes(self, template: Episodes, lengths: jax.Array) -> Episodes:
        observations = jax.tree.unflatten(jax.tree.structure(template.observations), self.rows.observations)
        mask = arange_int32(len(template.mask))[:, None] < lengths[None]
        episodes = Episodes(observations, self.rows.samples, self.rows.rewards, mask)
        return jax.tree.map(lambda rows, leaf: rows.reshape(leaf.shape), episodes, template)


def allocate_episodes(policy: Policy, step_count: int, episode_count: int) -> Episodes:
    step = Episodes(policy.environment.observation, policy.sample, np.float32(0), np.False_)  # type: ignore[arg-type]
    return make_zeros(step, step_count, episode_count)


def record_episodes(
    collector: RolloutCollector, weights: PolicyVariables, key: jax.Array, reuse: Episodes | None = None
) -> tuple[Episodes, EpisodeStatistics]:
    layout, policy = collector.spec.layout, collector.spec.policy
    allocate = functools.partial(allocate_episodes, policy, policy.environment.max_steps, layout.local_episode_count)
    check_episodes_memory(policy, layout)
    if reuse is not None:
        for name, actual, expected in find_shape_differences(reuse, jax.eval_shape(allocate), "reuse"):
            raise ValueError(
                f"{name} is {actual}, but this rollout's is {expected}. Pass an earlier result of this call."
            )

    def record(weights: PolicyVariables, key: jax.Array, reuse: Episodes | None) -> tuple[Episodes, EpisodeStatistics]:
        zeros = allocate() if reuse is None else _clear_episodes(reuse, policy, layout.chunk_length)
        statistics, sink = collector.collect(weights, key, EpisodeSink.from_zeros(zeros))
        return sink.to_episodes(zeros, statistics.lengths), statistics

    return compiler.optimize_function(record)(weights, key, reuse)


def _clear_episodes(episodes: Episodes, policy: Policy, chunk_length: int) -> Episodes:
    """Overwrite `episodes` with zeros, only up to the end of the longest one."""
    zeros = allocate_episodes(policy, chunk_length, episodes.mask.shape[1])
    max_length = jnp.where(episodes.mask.any(1), arange_int32(len(episodes.mask)) + 1, 0).max()
    count = count_iterations(max_length, chunk_length)
    return jax.lax.fori_loop(jnp.int32(0), count, lambda i, old: update_rows(old, zeros, i * chunk_length), episodes)
