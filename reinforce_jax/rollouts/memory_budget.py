"""Estimates of the memory that a batch needs. Each `check_` function raises `ValueError` if it does not fit."""

import dataclasses

from reinforce_jax.networks.policy import Policy
from reinforce_jax.rollouts.buffer import get_step_shapes
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.utils.memory import count_bytes, get_free_memory, get_total_memory
from reinforce_jax.utils.platform import is_cpu_backend

_MAX_CPU_BUFFER_BYTES = 1.5 * 2**30
_MAX_STEP_INDEX = 2**30  # step indices are int32
_WORKING_COPIES = 3  # of an active episode's state, in a collector's loops


def get_buffer_byte_limit() -> float:
    """It depends on the total memory and not on the free memory, so that a run repeats bit for bit."""
    return min(_MAX_CPU_BUFFER_BYTES, get_total_memory() / 8) if is_cpu_backend() else get_total_memory() / 4


def bound_buffer(policy: Policy, layout: BatchLayout) -> BatchLayout:
    """`layout` with a bounded buffer, if that at least halves the memory. Any one shared-carry group always fits."""
    page_bytes, min_pages = _count_page_bytes(policy, layout), layout.num_chunks * layout.shared_carry_group_size
    page_count = max(int(get_buffer_byte_limit() // page_bytes), min_pages, layout.padded_episode_count)
    metadata_pages = layout.local_episode_count * _count_metadata_bytes(policy, layout) / page_bytes
    saves_half = 2 * (page_count + metadata_pages) <= layout.num_chunks * layout.padded_episode_count
    return dataclasses.replace(layout, page_count=page_count) if saves_half else layout


def check_batch_memory(policy: Policy, layout: BatchLayout, run_count: int = 1) -> None:
    """For training `run_count` runs at once on one device."""
    page_bytes = _count_page_bytes(policy, layout)
    episode_bytes = 8 * layout.horizon + 4 * layout.num_chunks + _WORKING_COPIES * _count_state_bytes(policy, layout)
    if layout.page_count is None:
        fixed_bytes = 0
        episode_bytes += layout.num_chunks * page_bytes
    else:
        min_bytes = layout.num_chunks * layout.shared_carry_group_size * page_bytes
        fixed_bytes = max(min_bytes, min(layout.page_count * page_bytes, int(get_buffer_byte_limit())))
        episode_bytes += _count_metadata_bytes(policy, layout)
    _check_memory(layout, policy.environment.max_steps, episode_bytes, fixed_bytes, run_count)


def check_evaluation_memory(policy: Policy, layout: BatchLayout) -> None:
    """For running episodes without storing their steps."""
    _check_memory(layout, None, _WORKING_COPIES * (_count_state_bytes(policy, layout) + 32))


def check_episodes_memory(policy: Policy, layout: BatchLayout) -> None:
    """For `Episodes`, which hold an observation, a sample, a float32 reward and a boolean mask for every step."""
    max_steps = policy.environment.max_steps
    _check_memory(layout, max_steps, max_steps * (count_bytes((policy.environment.observation, policy.sample)) + 5))


def check_host_memory(policy: Policy, layout: BatchLayout, records_steps: bool) -> None:
    """For `HostTrajectories` at the time limit, and their copy on the device."""
    step_bytes = count_bytes(get_step_shapes(policy) if records_steps else policy.environment.tracked) + 16
    _check_memory(layout, policy.environment.max_steps, 2 * policy.environment.max_steps * step_bytes)


def _count_page_bytes(policy: Policy, layout: BatchLayout) -> int:
    return layout.chunk_length * (count_bytes(get_step_shapes(policy)) + 4) + count_bytes(policy.carry.recurrent_state)


def _count_metadata_bytes(policy: Policy, layout: BatchLayout) -> int:
    """Of one episode in a bounded buffer."""
    return layout.horizon * count_bytes(get_step_shapes(policy)._replace(observations=[]))


def _count_state_bytes(policy: Policy, layout: BatchLayout) -> float:
    """Of one active episode."""
    state = (policy.environment.observation, policy.environment.state, policy.carry.recurrent_state)
    return count_bytes(state) + count_bytes(policy.carry.static) / layout.shared_carry_group_size


def _check_memory(
    layout: BatchLayout, max_steps: int | None, episode_bytes: float, fixed_bytes: float = 0, run_count: int = 1
) -> None:
    """`max_steps` is None if no steps are stored."""
    device_count = -(-layout.global_episode_count // layout.local_episode_count)
    free_bytes = get_free_memory(device_count)
    max_indexable = _MAX_STEP_INDEX / (layout.horizon if max_steps else 1)
    max_episodes = int(min(max(0.8 * free_bytes / run_count - fixed_bytes, 0) / episode_bytes, max_indexable))
    if layout.local_episode_count > max_episodes:
        required_bytes = (layout.local_episode_count * episode_bytes + fixed_bytes) * run_count
        length, hint = (f" of up to {max_steps:,} steps", "; or lower max_steps") if max_steps else ("", "")
        raise ValueError(
            f"{layout.global_episode_count:,} episodes{length} do not fit in memory: a device "
            f"would need {required_bytes / 2**30:,.1f} GiB and has {free_bytes / 2**30:,.1f} GiB. "
            f"At most {max_episodes // layout.group_size * layout.group_size * device_count:,} episodes fit"
            f"{f' with {run_count} runs at once' if run_count > 1 else ''}{hint}."
        )
