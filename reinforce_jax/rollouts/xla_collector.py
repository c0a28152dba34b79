"""Complete episodes as XLA loops.

Time advances one chunk at a time. Before each chunk the active episodes are compacted into as few sub-batches of
`layout.num_slots` as hold them, and the loop ends when no episode is active.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from reinforce_jax.networks.policy import Carry, PolicyVariables, vmap_over_slots
from reinforce_jax.rollouts.buffer import RolloutChunk, StepData
from reinforce_jax.rollouts.collector import RolloutSink
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics, accumulate_chunk
from reinforce_jax.rollouts.spec import EpisodeState, ForcedAction, RolloutSpec, derive_step_keys
from reinforce_jax.utils.batching import count_iterations, max_over_vmap
from reinforce_jax.utils.indexing import arange_int32, gather_rows, scatter_rows, update_rows
from reinforce_jax.utils.prng import wrap_threefry_key


class Recomputation(NamedTuple):
    """Which episodes to run, and whether they repeat the actions that the buffer already holds."""

    episode_mask: jax.Array  # [N]
    repeats_actions: jax.Array  # []


class _SlotState(NamedTuple):
    """One row for each episode."""

    episode_indices: jax.Array
    keys: jax.Array
    is_active: jax.Array
    states: EpisodeState
    statistics: EpisodeStatistics


class _RolloutConstants(NamedTuple):
    weights: PolicyVariables
    static_carry: list[jax.Array]  # one row per shared-carry group
    initial_actions: jax.Array | None  # [padded_episode_count], with multistart


class _RolloutCarry(NamedTuple):
    chunk_index: jax.Array
    slots: _SlotState  # [padded_episode_count], in compacted order
    statistics: EpisodeStatistics  # [N], by episode index
    sink: Any


@dataclasses.dataclass(frozen=True, eq=False)
class XlaCollector:
    """A `RolloutCollector` for any JAX environment. With a `recomputation`, the sink must be a `BufferWriter`."""

    spec: RolloutSpec
    recomputation: Recomputation | None = None

    def collect[Sink: RolloutSink | None](
        self, weights: PolicyVariables, key: jax.Array, sink: Sink
    ) -> tuple[EpisodeStatistics, Sink]:
        spec, layout = self.spec, self.spec.layout
        batch, indices = spec.reset_batch(weights, key), arange_int32(layout.padded_episode_count)
        is_active = batch.is_valid
        if self.recomputation is not None:
            is_active &= gather_rows(self.recomputation.episode_mask, indices)
        slots = _SlotState(indices, batch.keys, is_active, batch.states, spec.make_empty_statistics(len(indices)))
        constants = _RolloutConstants(weights, batch.static_carry, batch.initial_actions)

        def advance_chunk(carry: _RolloutCarry) -> _RolloutCarry:
            if layout.padded_episode_count == layout.num_slots:
                advanced = self._run_sub_batch(constants, carry, carry.slots, carry.chunk_index, jnp.int32(0))
            else:
                advanced = self._compact_and_run(constants, carry)
            return advanced._replace(chunk_index=carry.chunk_index + 1)

        carry = _RolloutCarry(jnp.int32(0), slots, spec.make_empty_statistics(layout.local_episode_count), sink)
        carry = jax.lax.while_loop(lambda carry: max_over_vmap(carry.slots.is_active.any()), advance_chunk, carry)
        return carry.statistics, carry.sink

    def _compact_and_run(self, constants: _RolloutConstants, carry: _RolloutCarry) -> _RolloutCarry:
        """Run one chunk of each shared-carry group that has an active episode, and move those to the first rows."""
        slot_count, group_size = self.spec.layout.num_slots, self.spec.layout.shared_carry_group_size
        is_needed = jnp.repeat(carry.slots.is_active.reshape(-1, group_size).any(1), group_size)
        rank, all_rows = jnp.cumsum(is_needed, dtype=jnp.int32), arange_int32(len(is_needed))
        order, row_count = scatter_rows(all_rows, all_rows, jnp.where(is_needed, rank - 1, len(all_rows))), rank[-1]
        chunk_index = carry.chunk_index

        def run_sub_batch(index: jax.Array, carry: _RolloutCarry) -> _RolloutCarry:
            # An episode never moves to a later row, so no row is overwritten before it is read.
            rows = index * slot_count + arange_int32(slot_count)
            slots = gather_rows(carry.slots, gather_rows(order, rows))
            slots = slots._replace(is_active=slots.is_active & (rows < row_count))
            return self._run_sub_batch(constants, carry, slots, chunk_index, index)

        carry = jax.lax.fori_loop(jnp.int32(0), count_iterations(row_count, slot_count), run_sub_batch, carry)
        is_active = carry.slots.is_active & (arange_int32(len(is_needed)) < row_count)
        return carry._replace(slots=carry.slots._replace(is_active=is_active))

    def _run_sub_batch(
        self,
        constants: _RolloutConstants,
        carry: _RolloutCarry,
        before: _SlotState,
        chunk_index: jax.Array,
        sub_batch_index: jax.Array,
    ) -> _RolloutCarry:
        layout, group_size = self.spec.layout, self.spec.layout.shared_carry_group_size
        times = chunk_index * layout.chunk_length + arange_int32(layout.chunk_length)
        if layout.padded_episode_count > layout.num_slots:
            groups = before.episode_indices[::group_size] // group_size
            constants = constants._replace(static_carry=gather_rows(constants.static_carry, groups))
        forced = self._get_forced_actions(constants, carry.sink, times, before.episode_indices)
        after, steps, transitions = self._scan_chunk(constants, before, times, forced)
        # An inactive slot gets an index out of range, so that its writes are dropped.
        indices = jnp.where(before.is_active, before.episode_indices, layout.local_episode_count)
        if (sink := carry.sink) is not None:
            counts = after.statistics.lengths - before.statistics.lengths
            chunk = RolloutChunk(chunk_index, times, indices, counts, before.states.recurrent_state, steps, transitions)
            sink = sink.write(layout, chunk)
        slots = update_rows(carry.slots, after, sub_batch_index * layout.num_slots)
        return _RolloutCarry(carry.chunk_index, slots, scatter_rows(carry.statistics, after.statistics, indices), sink)

    def _get_forced_actions(
        self, constants: _RolloutConstants, sink: Any, times: jax.Array, episode_indices: jax.Array
    ) -> list[ForcedAction]:
        """Conditions and samples `[chunk_length, num_slots]`."""
        shape, forced = (len(times), len(episode_indices)), []
        if constants.initial_actions is not None:
            actions = gather_rows(constants.initial_actions, episode_indices)
            forced.append((jnp.broadcast_to(times[:, None] == 0, shape), jnp.broadcast_to(actions[None], shape)))
        if self.recomputation is not None:
            # In another slot the network may round differently, and that must not change the episode.
            samples = sink.buffer.read_metadata(self.spec.layout, times[:, None], episode_indices[None]).samples
            forced.append((jnp.broadcast_to(self.recomputation.repeats_actions, shape), samples))
        return forced

    def _scan_chunk(
        self, constants: _RolloutConstants, slots: _SlotState, times: jax.Array, forced: list[ForcedAction]
    ) -> tuple[_SlotState, StepData, Any]:
        """Step every slot through `times`, active or not, and then find where each episode ended."""
        spec, (weights, static_carry, _) = self.spec, constants

        def draw_noise(carry: Carry, observation: list[jax.Array], key: jax.Array) -> tuple[list, jax.Array]:
            policy_keys, env_keys = jax.vmap(derive_step_keys, (None, 0))(wrap_threefry_key(key), times)
            # Only the distribution's shapes are used, so the compiler eliminates this call of the network.
            noise = jax.vmap(spec.apply_policy(weights, carry, observation).distribution.noise)(policy_keys)
            return noise, jax.random.key_data(env_keys)

        def step_slots(states: EpisodeState, inputs: tuple) -> tuple:
            time, *slot_inputs = inputs

            def step_slot(carry: Carry, state: EpisodeState, *slot_inputs: Any) -> tuple:
                return spec.step(spec.apply_policy(weights, carry, state.observation), time, state, *slot_inputs)

            carry = Carry(static_carry, states.recurrent_state)
            return vmap_over_slots(step_slot, carry, states._replace(recurrent_state=[]), *slot_inputs)

        carry = Carry(static_carry, slots.states.recurrent_state)
        randomness = vmap_over_slots(draw_noise, carry, slots.states.observation, slots.keys)
        inputs = (times, *jax.tree.map(lambda x: x.swapaxes(0, 1), randomness), forced)
        scanned: tuple = jax.lax.scan(step_slots, slots.states, inputs, unroll=spec.layout.unroll)
        states, (steps, chunk, transitions) = scanned
        chex.assert_shape([chunk.done_types, steps.rewards], (spec.layout.chunk_length, spec.layout.num_slots))

        chunk = spec.complete_chunk(chunk, steps.rewards, times)
        if spec.bootstrap:
            final_values = spec.compute_values(weights, static_carry, states)
            chunk = chunk._replace(next_values=jnp.concatenate([steps.values[1:], final_values[None]]))
        track = spec.policy.environment.track
        statistics, is_active = accumulate_chunk(slots.statistics, slots.is_active, chunk, track)
        return slots._replace(is_active=is_active, states=states, statistics=statistics), steps, transitions
