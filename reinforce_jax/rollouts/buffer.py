"""The storage for a batch's steps. No other module knows at which row a step lies.

The buffer is allocated once and never cleared. Usually it has the capacity for every episode to reach the time limit,
and holds `RolloutChunk`s one after another. Where that would take too much memory it is bounded: it holds
`layout.page_count` pages, each one chunk of one active episode. It then also keeps every step's action, reward and
value, from which the observations of a batch that overflows are recomputed.

The step index of time t of an episode is t·N + episode.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.networks.policy import Policy
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.utils.indexing import (
    arange_int32,
    divide_index,
    gather_rows,
    make_zeros,
    mod_index,
    scatter_rows,
    update_rows,
)


class StepData(NamedTuple):
    """What is stored of each step, with any leading axes."""

    observations: list[jax.Array]  # packed
    samples: Any
    rewards: jax.Array  # after the reward hook
    values: Any  # None without a value function


class RolloutChunk(NamedTuple):
    """T consecutive steps of S episodes, as a collector passes them to a sink: one chunk, or the entire batch."""

    chunk_index: jax.Array  # []
    times: jax.Array  # [T]
    episode_indices: jax.Array  # [S]; N, which is out of range, in an empty slot
    valid_step_counts: jax.Array  # [S]
    recurrent_states: list[jax.Array]  # [chunks · S, ...], before the first step of each chunk
    steps: StepData  # [T, S, ...]
    transitions: Any  # [T, S, ...], with `RolloutSpec.keeps_transitions`

    @staticmethod
    def from_batch(steps: StepData, recurrent_states: list[jax.Array], lengths: jax.Array) -> RolloutChunk:
        """From all `steps` `[T, N, ...]`, `recurrent_states` `[chunks, N, ...]` and episode `lengths` `[N]`."""
        times, episodes = arange_int32(len(steps.rewards)), arange_int32(len(lengths))
        return RolloutChunk(jnp.int32(0), times, episodes, lengths, merge_leading_axes(recurrent_states), steps, None)

    @property
    def mask(self) -> jax.Array:
        """`[T, S]`, true on valid steps."""
        return arange_int32(len(self.times))[:, None] < self.valid_step_counts[None]

    def get_step_indices(self, layout: BatchLayout) -> jax.Array:
        """`[T, S]`, out of range for steps that are not valid."""
        return jnp.where(self.mask, _to_step_index(layout, self.times[:, None], self.episode_indices[None]), 2**31 - 1)


class TrajectoryBuffer(NamedTuple):
    """Rows that the current batch has not written hold stale data."""

    steps: StepData  # [pages · chunk_length, ...]
    recurrent_states: list[jax.Array]  # [pages, ...], before each page's first step
    page_table: jax.Array | None  # [num_chunks, N]; None if `steps` are ordered by step index
    valid_step_indices: jax.Array  # compacted
    returns: jax.Array  # [horizon, N]
    advantages: jax.Array  # [horizon, N], before centring and scaling
    step_metadata: StepData | None  # of a bounded buffer: [horizon · N, ...], without the observations

    def read_steps(self, layout: BatchLayout, time: jax.Array, episode: jax.Array) -> StepData:
        if self.page_table is None:
            return gather_rows(self.steps, _to_step_index(layout, time, episode))
        page = self._get_page(layout, divide_index(time, layout.chunk_length), episode)
        offset = mod_index(time, layout.chunk_length)
        if self.step_metadata is not None:
            return gather_rows(self.steps, page * layout.chunk_length + offset)
        write_index = divide_index(page, layout.num_slots)  # each write is laid out as [chunk_length, num_slots]
        return gather_rows(self.steps, (write_index * (layout.chunk_length - 1) + offset) * layout.num_slots + page)

    def read_metadata(self, layout: BatchLayout, time: jax.Array, episode: jax.Array) -> StepData:
        """As `read_steps`, for all fields but the observations. These are valid even after an overflow."""
        if self.step_metadata is None:
            return self.read_steps(layout, time, episode)
        return gather_rows(self.step_metadata, _to_step_index(layout, time, episode))

    def read_advantage_chunk(self, layout: BatchLayout, time: jax.Array) -> StepData:
        """`read_metadata` of every episode at consecutive times `[advantage_chunk_length, 1]`."""
        if self.page_table is None and len(time) == layout.padded_step_count:  # a view, where a gather would copy
            return jax.tree.map(lambda x: x.reshape(len(time), layout.local_episode_count, *x.shape[1:]), self.steps)
        return self.read_metadata(layout, time, arange_int32(layout.local_episode_count)[None])

    def read_targets(self, layout: BatchLayout, time: jax.Array, episode: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The returns and advantages."""
        return gather_rows((self.returns.ravel(), self.advantages.ravel()), _to_step_index(layout, time, episode))

    def read_recurrent_state(self, layout: BatchLayout, chunk_index: jax.Array, episode: jax.Array) -> list[jax.Array]:
        return gather_rows(self.recurrent_states, self._get_page(layout, chunk_index, episode))

    def _get_page(self, layout: BatchLayout, chunk_index: jax.Array, episode: jax.Array) -> jax.Array:
        index = _to_step_index(layout, chunk_index, episode)
        return index if self.page_table is None else gather_rows(self.page_table.ravel(), index)


class BufferWriter(NamedTuple):
    """A sink that appends one chunk at a time to a buffer."""

    buffer: TrajectoryBuffer
    used_page_count: jax.Array
    valid_step_count: jax.Array

    @staticmethod
    def from_buffer(buffer: TrajectoryBuffer) -> BufferWriter:
        return BufferWriter(buffer, jnp.int32(0), jnp.int32(0))

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> BufferWriter:
        buffer, first_page, counts = self.buffer, self.used_page_count, chunk.valid_step_counts
        offsets = arange_int32(layout.chunk_length)[:, None]
        if layout.page_count is None:
            pages, page_count = first_page + arange_int32(layout.num_slots), jnp.int32(layout.num_slots)
            buffer = buffer._replace(
                steps=update_rows(buffer.steps, merge_leading_axes(chunk.steps), first_page * layout.chunk_length),
                recurrent_states=update_rows(buffer.recurrent_states, chunk.recurrent_states, first_page),
            )
        else:
            rank = jnp.cumsum(counts > 0, dtype=jnp.int32)
            pages, page_count = jnp.where(counts > 0, first_page + rank - 1, layout.page_count), rank[-1]
            metadata = chunk.steps._replace(observations=[])
            buffer = buffer._replace(
                steps=scatter_rows(buffer.steps, chunk.steps, pages[None] * layout.chunk_length + offsets),
                recurrent_states=scatter_rows(buffer.recurrent_states, chunk.recurrent_states, pages),
                step_metadata=scatter_rows(buffer.step_metadata, metadata, chunk.get_step_indices(layout)),
            )
        stops = self.valid_step_count + jnp.cumsum(counts)
        rows = jnp.where(chunk.mask, (stops - counts)[None] + offsets, len(buffer.valid_step_indices))
        step_indices = _to_step_index(layout, chunk.times[:, None], chunk.episode_indices[None])
        buffer = buffer._replace(
            page_table=scatter_rows(buffer.page_table, pages, (chunk.chunk_index, chunk.episode_indices)),
            valid_step_indices=scatter_rows(buffer.valid_step_indices, step_indices, rows),
        )
        return BufferWriter(buffer, first_page + page_count, stops[-1])


class PaddedBufferWriter(NamedTuple):
    """A sink for a collector that writes the entire batch at once. Its arrays become the buffer."""

    buffer: Any = None

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> PaddedBufferWriter:
        assert chunk.mask.shape == (layout.padded_step_count, layout.local_episode_count)
        steps = merge_leading_axes(chunk.steps)
        zeros = jnp.zeros((layout.horizon, layout.local_episode_count), jnp.float32)
        indices = jnp.flatnonzero(chunk.mask, size=chunk.mask.size + layout.microbatch_size).astype(jnp.int32)
        return PaddedBufferWriter(TrajectoryBuffer(steps, chunk.recurrent_states, None, indices, zeros, zeros, None))


def allocate_buffer(policy: Policy, layout: BatchLayout) -> TrajectoryBuffer:
    page_count = layout.page_count or layout.num_chunks * layout.padded_episode_count
    step, episode_count = get_step_shapes(policy), layout.local_episode_count
    metadata = None if layout.page_count is None else step._replace(observations=[])
    return TrajectoryBuffer(
        steps=make_zeros(step, page_count * layout.chunk_length),
        recurrent_states=make_zeros(policy.carry.recurrent_state, page_count),
        page_table=jnp.zeros((layout.num_chunks, episode_count), jnp.int32),
        valid_step_indices=jnp.zeros(page_count * layout.chunk_length + layout.microbatch_size, jnp.int32),
        returns=jnp.zeros((layout.horizon, episode_count), jnp.float32),
        advantages=jnp.zeros((layout.horizon, episode_count), jnp.float32),
        step_metadata=make_zeros(metadata, layout.horizon * episode_count),
    )


def get_step_shapes(policy: Policy) -> StepData:
    scalar: Any = jax.ShapeDtypeStruct((), jnp.float32)
    observation = jax.eval_shape(policy.environment.pack_observation, policy.environment.observation)
    return StepData(observation, policy.sample, scalar, scalar if policy.has_value else None)


def merge_leading_axes[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def split_step_index(layout: BatchLayout, step_index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The time and the episode."""
    return divide_index(step_index, layout.local_episode_count), mod_index(step_index, layout.local_episode_count)


def _to_step_index(layout: BatchLayout, time: jax.Array, episode: jax.Array) -> jax.Array:
    return time * layout.local_episode_count + episode
