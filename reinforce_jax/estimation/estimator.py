"""The stages of a policy-gradient estimate, bound to one agent's options, layout and backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.estimation.advantages import BatchMoments, GreedyEpisodes, RewardSink, Rollouts, compute_advantages
from reinforce_jax.estimation.backends import Backend, select_backend
from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator, Objective
from reinforce_jax.estimation.objective import make_objective
from reinforce_jax.estimation.options import EstimatorOptions
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.buffer import BufferWriter, PaddedBufferWriter, TrajectoryBuffer
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics
from reinforce_jax.rollouts.layout import BatchLayout, make_layout
from reinforce_jax.rollouts.memory_budget import check_batch_memory
from reinforce_jax.rollouts.spec import RolloutSpec


class Batch(NamedTuple):
    """Collected episodes with their returns and advantages."""

    buffer: TrajectoryBuffer
    statistics: EpisodeStatistics  # of this device's episodes
    moments: BatchMoments
    summed_statistics: EpisodeStatistics  # over the episodes of all devices


# This device's sums over the episodes in a batch's buffer. The lengths [N] are 0 for those that are not in it.
type AccumulateFn = Callable[[Batch, jax.Array], GradientAccumulator]


@dataclasses.dataclass(frozen=True, eq=False)
class Estimator(EstimatorOptions):
    """Pure functions, none of them compiled."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_batch_memory(self.policy, self.layout)

    def collect(self, weights: PolicyVariables, key: jax.Array, buffer: TrajectoryBuffer | None) -> Rollouts:
        """Run a batch of episodes. `buffer` is as `allocate_buffer` gives it, and is overwritten."""
        greedy = self.collect_greedy(weights, key)
        writer = PaddedBufferWriter() if buffer is None else BufferWriter.from_buffer(buffer)
        statistics, writer = self.backend.make_collector(self.spec).collect(weights, key, writer)
        return Rollouts(writer.buffer, statistics, greedy)

    def collect_greedy(self, weights: PolicyVariables, key: jax.Array) -> GreedyEpisodes | None:
        if not self.baseline.plays_greedy:
            return None
        sink = RewardSink.empty(self.layout.horizon, self.greedy_spec.layout.local_episode_count)
        statistics, sink = self.backend.make_collector(self.greedy_spec).collect(weights, key, sink)
        return GreedyEpisodes(sink.rewards, statistics)

    def compute_advantages(self, rollouts: Rollouts, is_enabled: jax.Array | bool = True) -> Batch:
        """Write the returns and advantages to the buffer, if `is_enabled`."""
        buffer, moments = compute_advantages(
            rollouts, self.layout, self.baseline, self.gamma, self.backend.compute_returns, is_enabled
        )
        return Batch(buffer, rollouts.statistics, moments, self.sum_statistics(rollouts.statistics))

    def sum_statistics(self, statistics: EpisodeStatistics) -> EpisodeStatistics:
        return self.layout.sum_over_devices(jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), statistics))

    def compute_gradient(
        self, weights: PolicyVariables, schedule_count: jax.Array, batch: Batch, lengths: jax.Array
    ) -> GradientAccumulator:
        """An `AccumulateFn` for the objective at `weights`, with the entropy schedule at `schedule_count`."""
        objective = make_objective(self, batch.moments, batch.summed_statistics.lengths, schedule_count)
        evaluator = LossEvaluator(objective, self.policy, self.layout, weights, batch.buffer)
        return self.backend.compute_gradient(evaluator, lengths)

    def allocate_buffer(self) -> TrajectoryBuffer:
        return self.map_over_devices(lambda _: (self.backend.allocate_buffer(self.policy, self.layout), None))(None)[0]

    def map_over_devices(self, function: Callable) -> Callable:
        """Shard `function(buffer, *args) -> (buffer, result)`: the buffer is per device, and the rest is replicated."""
        if self.mesh is None:
            return function
        specs = (jax.P(self.layout.axis_name), jax.P())
        mapped = jax.shard_map(
            lambda buffer, args: function(buffer, *args),
            mesh=self.mesh,
            in_specs=specs,
            out_specs=specs,
            check_vma=False,
        )
        return lambda buffer, *args: mapped(buffer, args)

    @functools.cached_property
    def backend(self) -> Backend:
        def make_example_objective(scalar: jax.Array) -> Objective:
            moments = jax.tree.map(lambda _: scalar, BatchMoments.empty(self.baseline))
            return make_objective(self, moments, scalar.astype(jnp.int32), scalar)

        return select_backend(self._default_spec, self.implementation, make_example_objective)

    @functools.cached_property
    def layout(self) -> BatchLayout:
        return self.backend.adapt_layout(self.policy, self._default_spec.layout)

    @functools.cached_property
    def spec(self) -> RolloutSpec:
        return dataclasses.replace(self._default_spec, layout=self.layout)

    @functools.cached_property
    def greedy_spec(self) -> RolloutSpec:
        """One greedy episode per group. Episode i gets the reset key of group i, and so its initial state."""
        layout = make_layout(self.policy, self.num_episodes // self.baseline.group_size, 1, self.mesh)
        return dataclasses.replace(
            self.spec, layout=layout, greedy=True, multistart=False, key_offset=self.num_episodes
        )

    @functools.cached_property
    def _default_spec(self) -> RolloutSpec:
        """The training episodes, before the backend adapts their layout."""
        return RolloutSpec(
            self.policy,
            make_layout(self.policy, self.num_episodes, self.baseline.group_size, self.mesh),
            bootstrap=self.bootstrap,
            reward=self.reward,
            starts=self.starts,
            samples_starts=True,
            multistart=self.multistart,
        )
