"""XLA compiler options for the library's programs. On a CPU, LLVM's optimiser dominates a small one's compile time."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from reinforce_jax.utils.batching import is_tracing
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.platform import is_cpu_backend

type CompilerOptions = dict[str, Any]

_OPTIMIZATION_LEVEL = "xla_backend_optimization_level"


def get_cpu_option(name: str, value: int) -> CompilerOptions:
    """`{name: value}` on a CPU, unless the user has set `name` in `XLA_FLAGS`."""
    return {name: value} if is_cpu_backend() and name not in os.environ.get("XLA_FLAGS", "") else {}


def get_o0_options() -> CompilerOptions:
    """LLVM's -O0, which compiles in a third of the time. It suits programs that cost less than a host environment."""
    return get_cpu_option(_OPTIMIZATION_LEVEL, 0)


def get_o1_options() -> CompilerOptions:
    """LLVM's -O1, which takes 50 to 75% of the compile time of XLA's default, -O3."""
    return get_cpu_option(_OPTIMIZATION_LEVEL, 1)


def get_collective_timeout_options() -> CompilerOptions:
    """Disable the timeout by which XLA terminates the process when one CPU device has waited 40 s for another."""
    return {"xla_cpu_collective_call_terminate_timeout_seconds": 2**31 - 1} if is_cpu_backend() else {}


class JitWithOptions:
    """`jax.jit(function, **jit_kwargs)` with compiler options. A nested call uses the enclosing program's options."""

    def __init__(self, options: CompilerOptions, function: Callable, **jit_kwargs: Any) -> None:
        self._nested = jax.jit(function, **jit_kwargs)
        self._top_level = jax.jit(function, compiler_options=options, **jit_kwargs) if options else self._nested
        self.lower = self._top_level.lower

    @ignore_ambient_mesh
    def __call__(self, *args: Any) -> Any:
        return (self._nested if is_tracing(args) else self._top_level)(*args)


def compile_concurrently(programs: Iterable[jax.stages.Lowered]) -> None:
    """Compile in a thread pool while this thread lowers the next program. JAX caches the executables."""
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(jax.stages.Lowered.compile, programs))
