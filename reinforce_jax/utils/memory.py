"""The size of arrays, and the memory that is available to a device."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.typing import PyTree

PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_total_memory() -> float:
    """The capacity of one device in bytes, including what is in use."""
    if capacity := _get_accelerator_stats().get("bytes_limit"):
        return capacity
    resource_limits = [limit for limit, _ in _get_resource_limits()]
    return min([psutil.virtual_memory().total, *_get_cgroup_limits(), *_get_slurm_limits(), *resource_limits])


def get_free_memory(device_count: int = 1) -> float:
    """The bytes that each of `device_count` devices can allocate. CPU devices share the host's memory."""
    if (stats := _get_accelerator_stats()).get("bytes_limit"):
        return max(stats["bytes_limit"] - stats.get("bytes_in_use", 0), 0)
    remaining = [max(limit - used, 0) for limit, used in _get_resource_limits()]
    free_bytes = min([psutil.virtual_memory().available, *_get_cgroup_limits(), *_get_slurm_limits(), *remaining])
    return free_bytes / min(device_count, jax.local_device_count())


def _get_accelerator_stats() -> dict[str, int]:
    """Empty on a CPU. The keys that an accelerator reports depend on its allocator."""
    return {} if is_cpu_backend() else jax.local_devices()[0].memory_stats() or {}


def _get_resource_limits() -> Iterator[tuple[int, int]]:
    """The limits of `ulimit -v` and `ulimit -d`, each with the bytes that already count towards it."""
    if sys.platform == "linux":
        process = psutil.Process()
        for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit, getattr(process.memory_info(), field)


def _get_cgroup_limits() -> Iterator[int]:
    """The memory limits of this process's cgroup and of its ancestors, for cgroup v1 and v2."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, group_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # v2 lists no controllers
        group = Path(group_name.lstrip("/"))
        for directory in (group, *group.parents):
            path = CGROUP_ROOT / controllers / directory / file_name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def _get_slurm_limits() -> Iterator[int]:
    """Slurm can enforce a job's memory limit by polling, without a cgroup. Its unit is MiB, and 0 means no limit."""
    per_node, per_cpu, cpu_count = (
        os.environ.get(f"SLURM_{name}", "") for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if per_node.isdigit() and int(per_node):
        yield int(per_node) * 2**20
    if per_cpu.isdigit() and cpu_count.isdigit() and int(per_cpu):
        yield int(per_cpu) * int(cpu_count) * 2**20
