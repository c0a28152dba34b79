"""Backpropagation through time, one chunk at a time, from the recurrent states that the rollout stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator, StepLosses, StoredSteps
from reinforce_jax.estimation.microbatches import accumulate_tree, make_accumulator
from reinforce_jax.networks.policy import Carry, PolicyVariables
from reinforce_jax.utils.batching import count_iterations
from reinforce_jax.utils.indexing import arange_int32, divide_index, repeat_rows, select_rows


def compute_recurrent_gradient(evaluator: LossEvaluator, lengths: jax.Array) -> GradientAccumulator:
    """The sums over the episodes in the buffer, in sub-batches sorted by length. `lengths` `[N]` is 0 for others."""
    layout, group_size = evaluator.layout, evaluator.layout.shared_carry_group_size
    lengths = jnp.pad(lengths, (0, layout.padded_episode_count - layout.local_episode_count))
    group_lengths = lengths.reshape(-1, group_size).max(1)
    groups = jnp.argsort(-group_lengths).astype(jnp.int32)
    sub_batches = (groups[:, None] * group_size + arange_int32(group_size)[None]).reshape(-1, layout.num_slots)

    def add_sub_batch(index: jax.Array, sums: GradientAccumulator) -> GradientAccumulator:
        slot_lengths = lengths[sub_batches[index]]
        # An empty slot repeats the first step of an episode that is in the buffer.
        episodes = jnp.where(slot_lengths > 0, sub_batches[index], sub_batches[0, 0])
        return _backpropagate_episodes(evaluator, episodes, slot_lengths, sums)

    count = count_iterations((group_lengths > 0).sum(dtype=jnp.int32) * group_size, layout.num_slots)
    return jax.lax.fori_loop(jnp.int32(0), count, add_sub_batch, GradientAccumulator.empty(evaluator.policy))


def _backpropagate_episodes(
    evaluator: LossEvaluator, episodes: jax.Array, lengths: jax.Array, sums: GradientAccumulator
) -> GradientAccumulator:
    layout, policy = evaluator.layout, evaluator.policy
    trainable, last_times = policy.get_trainable(evaluator.weights), jnp.maximum(lengths - 1, 0)
    last_chunks = divide_index(last_times, layout.chunk_length)

    def init_carry(trainable: PolicyVariables) -> Carry:
        group_episodes = episodes[:: layout.shared_carry_group_size]
        observations = evaluator.read_steps(jnp.zeros_like(group_episodes), group_episodes).observation
        weights = policy.replace_trainable(evaluator.weights, trainable)
        carry = jax.vmap(policy.init_carry, (None, 0))(weights, observations)
        return Carry(carry.static, repeat_rows(carry.recurrent_state, layout.shared_carry_group_size))

    def compute_chunk_loss(trainable: PolicyVariables, carry: Carry, chunk_index: jax.Array) -> tuple[tuple, tuple]:
        times = chunk_index * layout.chunk_length + arange_int32(layout.chunk_length)[:, None]
        mask = times < lengths[None]
        # After its episode's end, a slot repeats a valid step with the recurrent state that it had there.
        # The network is never stepped past the end, where it might return NaN.
        max_times = jnp.where(chunk_index <= last_chunks, last_times, last_chunks * layout.chunk_length)[None]
        advances, times = times < max_times, jnp.minimum(times, max_times)
        step_episodes = jnp.broadcast_to(episodes[None], times.shape)

        def apply_step(state: list, inputs: tuple[StoredSteps, jax.Array]) -> tuple[list, StepLosses]:
            steps, advances = inputs
            next_state, losses = evaluator.compute_losses(trainable, Carry(carry.static, state), steps)
            return select_rows(advances, next_state, state), losses

        if carry.recurrent_state:
            flat_steps = evaluator.read_steps(times.ravel(), step_episodes.ravel())
            steps = jax.tree.map(lambda x: x.reshape(*times.shape, *x.shape[1:]), flat_steps)
            state, losses = jax.lax.scan(apply_step, carry.recurrent_state, (steps, advances))
        else:
            # With only a static carry, all steps are evaluated at once. In episode-major order a group's are adjacent.
            flat_steps, mask = evaluator.read_steps(times.T.ravel(), step_episodes.T.ravel()), mask.T.ravel()
            state, losses = evaluator.compute_losses(trainable, carry, flat_steps)
        loss, entropy = losses.sum_valid(mask)
        return (loss, state), (entropy, policy.normalizer.compute_stats(flat_steps.observation, mask.ravel()))

    initial_carry, init_vjp = jax.vjp(init_carry, trainable)
    chunk_count = count_iterations(lengths.max(), layout.chunk_length)

    def backpropagate_chunk(index: jax.Array, loop_carry: tuple) -> tuple[GradientAccumulator, Carry]:
        sums, cotangent = loop_carry
        chunk_index = chunk_count - 1 - index
        state = evaluator.buffer.read_recurrent_state(layout, jnp.minimum(chunk_index, last_chunks), episodes)
        carry = Carry(initial_carry.static, state)
        (loss, _), chunk_vjp, (entropy, stats) = jax.vjp(
            lambda trainable, carry: compute_chunk_loss(trainable, carry, chunk_index), trainable, carry, has_aux=True
        )
        gradient, carry_cotangent = chunk_vjp((jnp.ones_like(loss), cotangent.recurrent_state))
        pairs = zip(cotangent.static, carry_cotangent.static, strict=True)
        static = [total if _is_float0(total) else accumulate_tree(total, term) for total, term in pairs]
        return sums.add(GradientAccumulator(loss, entropy, gradient, stats)), carry_cotangent._replace(static=static)

    zeros = jax.tree.map(_make_zero_cotangent, initial_carry)
    zeros = zeros._replace(static=[leaf if _is_float0(leaf) else make_accumulator(leaf) for leaf in zeros.static])
    sums, cotangent = jax.lax.fori_loop(jnp.int32(0), chunk_count, backpropagate_chunk, (sums, zeros))
    cotangent = jax.tree.map(lambda x, primal: x if _is_float0(x) else x.astype(primal.dtype), cotangent, initial_carry)
    return sums._replace(gradient=accumulate_tree(sums.gradient, init_vjp(cotangent)[0]))


def _make_zero_cotangent(leaf: jax.Array) -> Any:
    return jnp.zeros_like(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else np.zeros(leaf.shape, jax.dtypes.float0)


def _is_float0(cotangent: Any) -> bool:
    return cotangent.dtype == jax.dtypes.float0
