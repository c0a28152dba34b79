"""Synchronisation of several JAX processes. With one process, nothing here communicates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_first_process() -> bool:
    return jax.process_index() == 0


def all_reduce_max(*values: float) -> list[float]:
    if jax.process_count() == 1:
        return list(values)
    return np.max(multihost_utils.process_allgather(np.array(values, np.float32)), 0).tolist()


def run_on_all_processes[Result](action: Callable[[], Result]) -> Result:
    """Call `action` and wait for the other processes. If it raises in one, every process raises."""
    try:
        result = action()
    except BaseException:
        all_reduce_max(1, is_first_process())
        raise
    any_failed, first_failed = all_reduce_max(0, 0)
    if any_failed:
        process = "The first process" if first_failed else "Another process"
        raise ValueError(f"{process} has stopped. Its error message gives the cause.")
    return result


def run_on_first_process(action: Callable[[], Any]) -> Any:
    """Like `run_on_all_processes`, but the other processes only wait, and return None."""
    return run_on_all_processes(action if is_first_process() else lambda: None)
