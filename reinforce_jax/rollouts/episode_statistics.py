"""Per-episode sums, accumulated chunk by chunk."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax.utils.indexing import arange_int32, select_rows

TRUNCATED, TERMINATED = 1, 2  # done types; 0 is not done


class EpisodeStatistics(NamedTuple):
    """Arrays `[N]`, or `[N, ...]` in `info`. Fields that nothing will read are None."""

    returns: jax.Array  # the sum of the environment's rewards
    lengths: jax.Array  # in actions
    env_steps: jax.Array  # equal to `lengths`, unless actions repeat
    absolute_reward_sums: jax.Array  # after the reward hook
    shaped_returns: jax.Array | None  # the sum of the reward hook's rewards
    bootstrap_values: jax.Array | None  # V(last observation) of a truncated episode, else 0
    truncated: jax.Array | None
    info: dict[str, jax.Array]

    @property
    def total_rewards(self) -> jax.Array:
        """The undiscounted sum of the rewards after the reward hook."""
        return self.returns if self.shaped_returns is None else self.shaped_returns


class StepChunk(NamedTuple):
    """Consecutive steps `[T, N]` of some episodes, including those after an episode's end."""

    env_rewards: jax.Array
    rewards: jax.Array  # after the reward hook
    done_types: jax.Array
    env_steps: jax.Array | None  # where actions repeat
    tracked: dict[str, jax.Array]  # [T, N, ...]
    next_values: jax.Array | None = None  # V of the next observation


def accumulate_chunk(
    statistics: EpisodeStatistics, is_active: jax.Array, chunk: StepChunk, track: Mapping[str, str]
) -> tuple[EpisodeStatistics, jax.Array]:
    """Add `chunk` to the episodes where `is_active` `[N]`. Also returns which of them are still active."""
    offsets = arange_int32(len(chunk.done_types))[:, None]
    last_offset = jnp.where(chunk.done_types == 0, len(offsets), offsets).min(0)
    is_valid = is_active[None] & (offsets <= last_offset[None])
    is_truncation = is_valid & (chunk.done_types == TRUNCATED)

    def sum_steps(steps: jax.Array, mask: jax.Array = is_valid) -> jax.Array:
        return select_rows(mask, steps, jnp.zeros_like(steps)).sum(0, dtype=steps.dtype)

    def reduce_tracked(name: str) -> jax.Array:
        return sum_steps(chunk.tracked[name], is_valid if track[name] == "sum" else is_valid & (chunk.done_types != 0))

    lengths = is_valid.sum(0, dtype=jnp.int32)
    updated = statistics._replace(
        returns=statistics.returns + sum_steps(chunk.env_rewards),
        lengths=statistics.lengths + lengths,
        env_steps=statistics.env_steps + (lengths if chunk.env_steps is None else sum_steps(chunk.env_steps)),
        absolute_reward_sums=statistics.absolute_reward_sums + sum_steps(jnp.abs(chunk.rewards)),
        info={name: total + reduce_tracked(name) for name, total in statistics.info.items()},
    )
    if updated.shaped_returns is not None:
        updated = updated._replace(shaped_returns=updated.shaped_returns + sum_steps(chunk.rewards))
    if updated.bootstrap_values is not None and chunk.next_values is not None:
        values = sum_steps(chunk.next_values, is_truncation)
        updated = updated._replace(bootstrap_values=updated.bootstrap_values + values)
    if updated.truncated is not None:
        updated = updated._replace(truncated=updated.truncated | is_truncation.any(0))
    return updated, is_active & (last_offset == len(offsets))
