"""The kernels for the returns and for the gradient. A lane is an episode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.compiler.triton.kernel import Kernel, LaneIndex
from reinforce_jax.compiler.triton.launch import LaunchConfig, get_compute_capability
from reinforce_jax.core.returns import discounted_returns
from reinforce_jax.estimation.feedforward_gradient import compute_microbatch_gradient
from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator
from reinforce_jax.estimation.microbatches import accumulate_tree
from reinforce_jax.utils.indexing import arange_int32, divide_index, gather_rows, round_up, update_rows

_RETURNS_CHUNK_LENGTH = 16  # steps that are loaded at once, so that their latencies overlap
_GRADIENT_LANE_COUNT = 2**15  # fills a large GPU


def compute_returns(rewards: jax.Array, gamma: ArrayLike, mask: jax.Array, bootstrap: jax.Array) -> jax.Array:
    """A `ReturnsFn` that applies `discounted_returns` chunk by chunk, from each episode's end."""
    (step_count, episode_count), lengths = rewards.shape, mask.sum(0, dtype=jnp.int32)

    def scan_episode(index: LaneIndex, buffer: jax.Array, sums: Any) -> tuple[jax.Array, Any]:
        length, last = gather_rows((lengths, bootstrap), index.lane)

        def scan_chunk(carry: tuple) -> tuple:
            stop, later, buffer = carry
            times = stop - _RETURNS_CHUNK_LENGTH + arange_int32(_RETURNS_CHUNK_LENGTH)
            chunk = gather_rows(rewards.ravel(), times * episode_count + index.lane)
            returns = discounted_returns(chunk, gamma, times < length, later)
            return times[0], returns[0], update_rows(buffer, returns, times[0])

        stop = divide_index(length + (_RETURNS_CHUNK_LENGTH - 1), _RETURNS_CHUNK_LENGTH) * _RETURNS_CHUNK_LENGTH
        return jax.lax.while_loop(lambda carry: carry[0] > 0, scan_chunk, (stop, last, buffer))[2], sums

    buffer = jax.ShapeDtypeStruct((round_up(step_count, _RETURNS_CHUNK_LENGTH),), jnp.float32)
    returns, _ = Kernel("returns", episode_count, lambda _: LaunchConfig(32, 1), buffer).run(scan_episode)
    return jnp.where(mask, returns[:step_count], 0)


def select_gradient_config(episode_count: int, max_steps: int) -> LaunchConfig:
    """Only compute capability 9 has instructions that read weights from shared memory, which 64 lanes need."""
    return LaunchConfig(
        64 if get_compute_capability() // 10 == 9 else 32,
        4,
        worker_count=max(min(_GRADIENT_LANE_COUNT // episode_count, max_steps), 1),
    )


def compute_gradient(evaluator: LossEvaluator, lengths: jax.Array) -> GradientAccumulator:
    """`compute_feedforward_gradient`, with the activations recomputed in registers."""
    policy, steps, episode_count = evaluator.policy, evaluator.buffer.steps, evaluator.layout.local_episode_count
    trainable = policy.get_trainable(evaluator.weights)

    def sum_episode(index: LaneIndex, buffers: Any, totals: GradientAccumulator) -> tuple[Any, GradientAccumulator]:
        def add_step(carry: tuple[jax.Array, GradientAccumulator]) -> tuple[jax.Array, GradientAccumulator]:
            time, totals = carry
            # A lane that has ended repeats a valid step with a weight of 0. The first episode always has one.
            step, episode = (jnp.where(time < length, x, 0)[None] for x in (time, index.lane))
            terms = compute_microbatch_gradient(evaluator, trainable, step, episode, (time < length)[None])
            return time + index.worker_count, accumulate_tree(totals, terms._replace(observation_stats={}))

        length = gather_rows(lengths, index.lane)
        return buffers, jax.lax.while_loop(lambda carry: carry[0] < length, add_step, (index.worker, totals))[1]

    shapes = jax.eval_shape(lambda: GradientAccumulator.empty(policy)._replace(observation_stats={}))
    max_steps = policy.environment.max_steps
    kernel = Kernel("gradient", episode_count, lambda count: select_gradient_config(count, max_steps), sums=shapes)
    mask = arange_int32(len(steps.rewards) // episode_count)[:, None] < lengths[None]
    stats = policy.normalizer.compute_stats(
        jax.vmap(policy.environment.unpack_observation)(steps.observations), mask.ravel()
    )
    return kernel.run(sum_episode)[1]._replace(observation_stats=stats)
