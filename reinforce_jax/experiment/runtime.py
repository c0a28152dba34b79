"""Process-wide settings. JAX reads them once, when its backend starts."""

import os
from pathlib import Path
from typing import Any

import jax
import platformdirs

from reinforce_jax.experiment import compile_cache

# Compiles a small loop as one kernel, since one kernel call for each operation would cost more than the work.
_SMALL_LOOP_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536"


def configure(*, cpu_devices: int | None = None, cache: bool = True, distributed: dict[str, Any] | None = None) -> None:
    """Configure JAX as the command line does. Call it first: before `import gymnax`, which starts the backend.

    Environment variables (`XLA_FLAGS`, `JAX_NUM_CPU_DEVICES`, `JAX_COMPILATION_CACHE_DIR`) take precedence.

    Args:
        cpu_devices: the number of CPU devices. Default: one for each core.
        cache: keep compiled programs in the user's cache directory, up to 1 GiB of them.
        distributed: arguments of `jax.distributed.initialize`, to join other processes. Empty under Slurm.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    has_device_count = jax.config.values["jax_num_cpu_devices"] >= 0 or "host_platform_device_count" in flags
    if cpu_devices is None and not has_device_count:
        cpu_devices = os.process_cpu_count()
    if cpu_devices is not None:
        try:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
        except RuntimeError as error:
            raise ValueError(
                "JAX has already started. Call rj.configure() before importing gymnax or making any array."
            ) from error
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_SMALL_LOOP_FLAG}".strip()
    if cache:
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("reinforce-jax"))
            compile_cache.evict_least_recently_used(platformdirs.user_cache_path("reinforce-jax"))
        if directory := jax.config.values["jax_compilation_cache_dir"]:
            compile_cache.remove_truncated_entries(Path(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if distributed is not None:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(**distributed)
