"""Batch sizes and compiler options, tuned for each backend. None of them changes which episodes are collected."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from reinforce_jax import compiler
from reinforce_jax.environments.bound_environment import BoundEnvironment
from reinforce_jax.networks.policy import Policy
from reinforce_jax.utils.indexing import round_up
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.xla_options import CompilerOptions, get_cpu_option, get_o1_options

type Shapes = Sequence[jax.Array | jax.ShapeDtypeStruct]


class BatchSizeLimits(NamedTuple):
    """Upper limits for the fields of `BatchLayout` with the same names."""

    num_slots: int
    chunk_length: int
    microbatch_size: int
    unroll: int = 1


def select_size_limits(episode_count: int, policy: Policy) -> BatchSizeLimits:
    observation_size = policy.environment.observation_size
    weights = jax.tree.leaves((policy.shapes.params, policy.shapes.value_params))
    microbatch_size = select_microbatch_size(weights, observation_size, 512 * episode_count)
    if not is_cpu_backend():
        return BatchSizeLimits(65536, 32, microbatch_size, unroll=16)
    if _is_skinny(weights, observation_size) and not policy.is_recurrent:
        return BatchSizeLimits(32, 16 if episode_count <= 8 else 8, min(microbatch_size, 32 * episode_count))
    if policy.carry.static:
        # Such a policy constructs a solution item by item. Its steps are expensive, and often reach the time limit.
        chunk_length = min(range(10, 4, -1), key=lambda length: round_up(policy.environment.max_steps, length))
        return BatchSizeLimits(256, chunk_length, microbatch_size)
    num_slots = _select_slot_count(episode_count, policy.environment, weights)
    # Long chunks amortize the overhead of a chunk, and short ones waste fewer steps after an episode's end.
    chunk_length = _clamp(128 // episode_count, 8 if min(num_slots, episode_count) >= 128 else 4, 32)
    return BatchSizeLimits(num_slots, chunk_length, microbatch_size)


def select_microbatch_size(weights: Shapes, step_size: int, max_step_count: int) -> int:
    """Steps per gradient call, for a function of `weights` and of `step_size` elements per step."""
    if not is_cpu_backend():
        # Each loop iteration synchronizes with the host, so use few large ones. XLA pads to powers of two.
        return _floor_power_of_two(_clamp(max_step_count, 4096, 2**28 // (4 * step_size + 128)))
    cached_steps = _clamp(_floor_power_of_two(8192 / _get_max_width(weights)), 16, 128)  # these fit the L1 cache
    if _is_skinny(weights, step_size):
        return cached_steps
    is_small = sum(leaf.size for leaf in weights) <= 2**14
    return max(cached_steps, 64) if compiler.has_cpu_kernels() and is_small else 256


def select_compiler_options(policy: Policy) -> CompilerOptions:
    """With a large observation, XLA's default optimization level can run twice as fast. A small one gains nothing."""
    level = {} if policy.environment.observation_size > 128 and not policy.carry.static else get_o1_options()
    return level | get_cpu_option("xla_cpu_prefer_vector_width", 512)  # used only if the CPU has such registers


def _select_slot_count(episode_count: int, environment: BoundEnvironment, weights: Shapes) -> int:
    """Many slots amortize the fixed cost of a step, and few waste less on episodes that have ended.

    With L slots, a valid step pays 1/L of the fixed cost. The last of N episodes leave slots empty, which adds about
    1.5·L/N of the cost per slot. The costs are in nanoseconds, fitted to `benchmarks/networks.py`.
    """
    work, parameter_count = environment.step_cost, sum(leaf.size for leaf in weights)
    operation_cost = 4 if compiler.has_cpu_kernels() else 200  # without kernels every operation is a call
    fixed_cost = 1500 + environment.action_repeat * operation_cost * work.operations + 0.12 * parameter_count
    slot_cost = 80 + environment.action_repeat * 0.15 * work.elements + 0.025 * parameter_count
    max_slots = 64 if compiler.has_cpu_kernels() else 256
    if slot_cost < 350:  # fewer slots would gain 10% on episodes of unequal length, and lose as much on equal ones
        return max_slots
    optimum = math.sqrt(episode_count * fixed_cost / (1.5 * slot_cost))
    return _clamp(_floor_power_of_two(1.4 * optimum), 2, max_slots)


def _is_skinny(weights: Shapes, step_size: int) -> bool:
    """Whether the network needs no call to a matrix library, so that a loop iteration is cheap."""
    is_narrow = all(leaf.size <= compiler.MAX_SKINNY_SIZE * _get_max_width(weights) for leaf in weights)
    return compiler.has_cpu_kernels() and step_size <= 128 and is_narrow


def _get_max_width(weights: Shapes) -> int:
    return max([1, *(size for leaf in weights for size in leaf.shape)])


def _clamp(value: int, minimum: int, maximum: int) -> int:
    return min(max(value, minimum), maximum)


def _floor_power_of_two(value: float) -> int:
    return 2 ** int(math.log2(max(value, 1)))
