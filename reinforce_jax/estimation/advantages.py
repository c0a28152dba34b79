"""Returns and advantages, in a backward pass from the end of the longest episode."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.core.baseline_types import Baseline, make_time_steps
from reinforce_jax.core.moments import Moments
from reinforce_jax.rollouts.buffer import RolloutChunk, TrajectoryBuffer
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.utils.batching import count_iterations
from reinforce_jax.utils.indexing import arange_int32, scatter_rows, update_rows

# `discounted_returns(rewards, gamma, mask, bootstrap)`, for a scalar gamma and a mask [T, N] without gaps.
type ReturnsFn = Callable[[jax.Array, ArrayLike, jax.Array, jax.Array], jax.Array]


def sum_returns_by_doubling(rewards: jax.Array, gamma: ArrayLike, mask: jax.Array, bootstrap: jax.Array) -> jax.Array:
    """A `ReturnsFn` of log₂ T passes that each double the steps summed. A scan launches kernels at every step."""

    def shift_rows(x: jax.Array, row_count: int) -> jax.Array:
        return jnp.pad(x[row_count:], ((0, row_count), (0, 0)))

    discount, is_last = jnp.asarray(gamma, jnp.float32), ~shift_rows(mask, 1)
    returns = jnp.where(mask, rewards + jnp.where(is_last, discount * bootstrap[None], 0), 0)
    for exponent in range((len(rewards) - 1).bit_length()):
        returns, discount = returns + discount * shift_rows(returns, 2**exponent), discount * discount
    return returns


class RewardSink(NamedTuple):
    """A sink for the rewards alone."""

    rewards: jax.Array  # [T, N]

    @staticmethod
    def empty(horizon: int, episode_count: int) -> RewardSink:
        return RewardSink(jnp.zeros((horizon, episode_count), jnp.float32))

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> RewardSink:
        episodes = jnp.where(chunk.mask, chunk.episode_indices[None], layout.local_episode_count)
        return RewardSink(scatter_rows(self.rewards, chunk.steps.rewards, (chunk.times[:, None], episodes)))


class GreedyEpisodes(NamedTuple):
    """One for each group."""

    rewards: jax.Array  # [T, groups], 0 after an episode's end
    statistics: EpisodeStatistics


class Rollouts(NamedTuple):
    """One device's collected episodes, without advantages."""

    buffer: TrajectoryBuffer
    statistics: EpisodeStatistics
    greedy: GreedyEpisodes | None  # if the baseline needs them


class BatchMoments(NamedTuple):
    """Over all valid steps of the batch. Fields that nothing will read are None."""

    advantages: Moments | None
    returns: Moments | None

    @staticmethod
    def empty(baseline: Baseline) -> BatchMoments:
        has_value = baseline.value is not None
        rescales = baseline.center or baseline.scale
        return BatchMoments(Moments.empty() if rescales or has_value else None, Moments.empty() if has_value else None)

    def add(self, advantages: jax.Array, returns: jax.Array, mask: jax.Array) -> BatchMoments:
        return BatchMoments(
            self.advantages and self.advantages.merge(Moments.from_samples(advantages, mask)),
            self.returns and self.returns.merge(Moments.from_samples(returns, mask)),
        )

    @property
    def explained_variance(self) -> jax.Array | None:
        """1 − Var[G − V] / Var[G], or None without a value function."""
        if self.returns is None or self.advantages is None:
            return None
        return jnp.where(self.returns.std > 0, 1 - jnp.square(self.advantages.std / self.returns.std), 0)


class _RewardToGo(NamedTuple):
    discounted: jax.Array
    undiscounted: jax.Array

    @staticmethod
    def after_last_step(statistics: EpisodeStatistics) -> _RewardToGo:
        zeros = jnp.zeros_like(statistics.returns)
        return _RewardToGo(zeros if statistics.bootstrap_values is None else statistics.bootstrap_values, zeros)


class _BackwardCarry(NamedTuple):
    targets: tuple[jax.Array, jax.Array]  # the returns and advantages [horizon, N]
    tail: _RewardToGo  # [N], at the first step that has been processed
    greedy_tail: _RewardToGo | None
    moments: BatchMoments


def compute_advantages(
    rollouts: Rollouts,
    layout: BatchLayout,
    baseline: Baseline,
    gamma: ArrayLike,
    compute_returns: ReturnsFn,
    is_enabled: jax.Array | bool = True,
) -> tuple[TrajectoryBuffer, BatchMoments]:
    """Write G and G − b to the buffer, if `is_enabled`. The baseline gets the episodes of all devices."""
    (buffer, statistics, greedy), axis, length = rollouts, layout.axis_name, layout.advantage_chunk_length
    max_length = statistics.lengths.max()
    if greedy is not None:
        max_length = jnp.maximum(max_length, greedy.statistics.lengths.max())
    max_length = jnp.where(is_enabled, max_length, 0)
    needs_loop = length != layout.horizon or is_enabled is not True
    chunk_count: jax.Array | int = 1
    if needs_loop:
        chunk_count = count_iterations(max_length if axis is None else jax.lax.pmax(max_length, axis), length)

    def gather_episodes(x: jax.Array) -> jax.Array:
        return x if axis is None else jax.lax.all_gather(x, axis, axis=1, tiled=True)[:, : layout.global_episode_count]

    def slice_local_episodes(x: jax.Array) -> jax.Array:
        if axis is None:
            return x
        padding = layout.local_episode_count * jax.lax.axis_size(axis) - layout.global_episode_count
        x = jnp.pad(x, ((0, 0), (0, padding)))
        return jax.lax.dynamic_slice_in_dim(x, layout.get_episode_offset(), layout.local_episode_count, axis=1)

    def extend_tail(tail: _RewardToGo, rewards: jax.Array, mask: jax.Array) -> tuple[_RewardToGo, _RewardToGo]:
        """The reward-to-go at each step of the chunk that precedes `tail`, and at the first of those."""
        discounted = compute_returns(rewards, gamma, mask, tail.discounted)
        undiscounted = compute_returns(rewards, 1.0, mask, tail.undiscounted)
        first = _RewardToGo(jnp.where(mask[0], discounted[0], tail.discounted), undiscounted[0])
        return _RewardToGo(discounted, undiscounted), first

    def process_chunk(index: jax.Array, carry: _BackwardCarry) -> _BackwardCarry:
        start = (chunk_count - 1 - index) * length
        time = start + arange_int32(length)[:, None]
        mask = time < statistics.lengths[None]
        recorded = buffer.read_advantage_chunk(layout, time)
        to_go, tail = extend_tail(carry.tail, recorded.rewards, mask)
        greedy_scores, greedy_tail = None, None
        if greedy is not None and carry.greedy_tail is not None:
            rewards = jax.lax.dynamic_slice_in_dim(greedy.rewards, start, length)
            greedy_to_go, greedy_tail = extend_tail(carry.greedy_tail, rewards, time < greedy.statistics.lengths[None])
            scores = greedy.statistics.total_rewards[None] - greedy_to_go.undiscounted + greedy_to_go.discounted
            greedy_scores = jnp.repeat(scores, layout.group_size, 1)
        steps = make_time_steps(
            mask,
            to_go.discounted,
            to_go.undiscounted,
            recorded.values,
            greedy_scores,
            totals=statistics.total_rewards,
            lengths=statistics.lengths,
            absolute_reward_sums=statistics.absolute_reward_sums,
        )
        steps = jax.tree.map(gather_episodes, steps)
        chex.assert_shape(jax.tree.leaves(steps), (length, layout.global_episode_count))
        advantages = baseline.compute_raw_advantages(steps)
        moments = carry.moments.add(advantages, steps.returns, steps.mask)
        targets = update_rows(carry.targets, (to_go.discounted, slice_local_episodes(advantages)), start)
        return _BackwardCarry(targets, tail, greedy_tail, moments)

    greedy_tail = None if greedy is None else _RewardToGo.after_last_step(greedy.statistics)
    tail = _RewardToGo.after_last_step(statistics)
    carry = _BackwardCarry((buffer.returns, buffer.advantages), tail, greedy_tail, BatchMoments.empty(baseline))
    zero = jnp.int32(0)
    carry = jax.lax.fori_loop(zero, chunk_count, process_chunk, carry) if needs_loop else process_chunk(zero, carry)
    returns, advantages = carry.targets
    return buffer._replace(returns=returns, advantages=advantages), carry.moments
