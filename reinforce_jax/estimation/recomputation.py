"""The gradient of a batch that may overflow a bounded buffer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.estimation.advantages import BatchMoments, Rollouts
from reinforce_jax.estimation.estimator import AccumulateFn, Batch, Estimator
from reinforce_jax.estimation.gradient import GradientAccumulator
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.buffer import BufferWriter, TrajectoryBuffer
from reinforce_jax.rollouts.xla_collector import Recomputation, XlaCollector
from reinforce_jax.utils.batching import max_over_vmap
from reinforce_jax.utils.indexing import divide_index, select_rows


class _LoopCarry(NamedTuple):
    recomputation: Recomputation  # of the next pass
    is_pending: jax.Array  # [N]: not yet in `sums`
    batch: Batch
    sums: GradientAccumulator


def estimate_with_recomputation(
    estimator: Estimator, weights: PolicyVariables, key: jax.Array, buffer: TrajectoryBuffer, accumulate: AccumulateFn
) -> tuple[Batch, GradientAccumulator]:
    """Collect a batch, compute its advantages and `accumulate` it on this device.

    If it overflows the buffer, its episodes run again with the recorded actions, as many at a time as fit. All passes
    are iterations of one loop, and so run the same machine code: even a chaotic environment repeats exactly.
    """
    layout, greedy = estimator.layout, estimator.collect_greedy(weights, key)
    page_count, group_size = layout.page_count or 0, layout.shared_carry_group_size

    def select_fitting_episodes(lengths: jax.Array) -> jax.Array:
        pages = divide_index(lengths + (layout.chunk_length - 1), layout.chunk_length).reshape(-1, group_size).sum(1)
        return jnp.repeat(jnp.cumsum(pages) <= page_count, group_size) & (lengths > 0)

    def run_pass(carry: _LoopCarry) -> _LoopCarry:
        is_first = ~carry.recomputation.repeats_actions
        collector = XlaCollector(estimator.spec, carry.recomputation)
        statistics, writer = collector.collect(weights, key, BufferWriter.from_buffer(carry.batch.buffer))
        statistics = select_rows(is_first, statistics, carry.batch.statistics)
        batch = estimator.compute_advantages(Rollouts(writer.buffer, statistics, greedy), is_first)
        batch = batch._replace(moments=select_rows(is_first, batch.moments, carry.batch.moments))
        is_stored = carry.recomputation.episode_mask & (writer.used_page_count <= page_count)
        sums = carry.sums.add(accumulate(batch, jnp.where(is_stored, statistics.lengths, 0)))
        is_pending = carry.is_pending & ~is_stored & (statistics.lengths > 0)
        next_episodes = select_fitting_episodes(jnp.where(is_pending, statistics.lengths, 0))
        return _LoopCarry(Recomputation(next_episodes, jnp.bool(True)), is_pending, batch, sums)

    def has_pending_episodes(carry: _LoopCarry) -> jax.Array:
        return max_over_vmap(layout.sum_over_devices(carry.is_pending.sum(dtype=jnp.int32))) > 0

    statistics = estimator.spec.make_empty_statistics(layout.local_episode_count)
    batch = Batch(buffer, statistics, BatchMoments.empty(estimator.baseline), estimator.sum_statistics(statistics))
    all_episodes, sums = jnp.ones(layout.local_episode_count, bool), GradientAccumulator.empty(estimator.policy)
    carry = _LoopCarry(Recomputation(all_episodes, jnp.bool(False)), all_episodes, batch, sums)
    carry = jax.lax.while_loop(has_pending_episodes, run_pass, carry)
    return carry.batch, carry.sums
