"""How a batch of episodes is divided among devices, environment slots, chunks and microbatches."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from reinforce_jax.networks.policy import Policy
from reinforce_jax.rollouts.size_heuristics import select_size_limits
from reinforce_jax.utils.indexing import round_up


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """The static sizes of one device's shard of a batch. In shapes, N is `local_episode_count`."""

    global_episode_count: int
    local_episode_count: int  # episodes beyond `global_episode_count` are padding, and have no valid step
    group_size: int  # episodes that share an initial state
    shared_carry_group_size: int  # episodes that share `Carry.static`, and so always occupy adjacent slots
    num_slots: int  # episodes that step together
    chunk_length: int  # steps between two compactions of the active episodes
    num_chunks: int  # until the time limit
    advantage_chunk_length: int  # time steps per iteration of the backward pass over returns
    microbatch_size: int  # valid steps per gradient call
    unroll: int  # of the scan over a chunk
    axis_name: str | None  # of the devices that share the batch
    page_count: int | None = None  # the capacity of a bounded buffer; a page is one chunk of one episode

    @property
    def padded_episode_count(self) -> int:
        return round_up(self.local_episode_count, self.num_slots)

    @property
    def padded_step_count(self) -> int:
        return self.num_chunks * self.chunk_length

    @property
    def horizon(self) -> int:
        """The length of the arrays of returns and advantages."""
        return round_up(self.padded_step_count, self.advantage_chunk_length)

    def get_episode_offset(self) -> jax.Array | int:
        """The global index of this device's first episode."""
        return 0 if self.axis_name is None else jax.lax.axis_index(self.axis_name) * self.local_episode_count

    def sum_over_devices[Tree](self, tree: Tree) -> Tree:
        return tree if self.axis_name is None else jax.lax.psum(tree, self.axis_name)


def make_layout(
    policy: Policy, episode_count: int, group_size: int = 1, mesh: jax.sharding.Mesh | None = None
) -> BatchLayout:
    local_count = round_up(math.ceil(episode_count / (1 if mesh is None else mesh.size)), group_size)
    limits, max_steps = select_size_limits(local_count, policy), policy.environment.max_steps
    carry_group_size = group_size if policy.carry.static else 1
    chunk_length = divide_evenly(max_steps, limits.chunk_length)
    return BatchLayout(
        global_episode_count=episode_count,
        local_episode_count=local_count,
        group_size=group_size,
        shared_carry_group_size=carry_group_size,
        num_slots=round_up(divide_evenly(local_count, limits.num_slots), carry_group_size),
        chunk_length=chunk_length,
        num_chunks=math.ceil(max_steps / chunk_length),
        advantage_chunk_length=min(max(chunk_length, min(4 * limits.microbatch_size // local_count, 64)), max_steps),
        microbatch_size=min(limits.microbatch_size, local_count * max_steps),
        unroll=limits.unroll,
        axis_name=None if mesh is None else mesh.axis_names[0],
    )


def make_mesh(devices: Sequence[jax.Device] | None) -> jax.sharding.Mesh | None:
    """The mesh of the devices that share each batch, or None for one device."""
    return jax.sharding.Mesh(list(devices), ("episodes",)) if devices is not None and len(devices) > 1 else None


def divide_evenly(total: int, max_size: int) -> int:
    """The smallest part size that covers `total` in as few parts as `max_size` does."""
    return math.ceil(total / math.ceil(total / max_size))
