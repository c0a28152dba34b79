"""Rewrites of traced programs into equivalent forms that XLA compiles to faster code.

The passes depend on JAX internals, so they are imported on first use, and never when `REINFORCE_JAX_KERNELS=0`.
Without them, the functions here return their argument unchanged.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType

import jax
from jax.ad_checkpoint import checkpoint_name

NEWEST_TESTED_JAX = (0, 12, 2)  # the newest version on which CPU kernels have been tested
MAX_SKINNY_SIZE = 8  # a matmul with a dimension of at most this size needs no matrix library
SPARSE_MARK = "reinforce_jax.sparse"


def optimize_function[T](function: Callable[..., T]) -> Callable[..., T]:
    """Apply the backend's passes to a function of array pytrees. The result supports vmap, autodiff and nesting."""
    dispatch = _get_dispatch()
    return function if dispatch is None else dispatch.optimize_function(function, has_cpu_kernels())


def optimize_before_autodiff[T](function: Callable[..., T]) -> Callable[..., T]:
    """Apply the rewrites that must precede differentiation. Use it inside `optimize_function`."""
    dispatch = _get_dispatch()
    return function if dispatch is None else dispatch.optimize_before_autodiff(function)


def mark_sparse(x: jax.Array) -> jax.Array:
    """Return `x` with the hint that most of its entries are 0, so that a layer applied to it may skip them."""
    return checkpoint_name(x, SPARSE_MARK) if has_cpu_kernels() else x


def has_cpu_kernels() -> bool:
    """Whether `optimize_function` outlines kernels, which needs a CPU backend whose XLA is known to accept them."""
    has_library_flags = any(name in os.environ.get("XLA_FLAGS", "") for name in ("onednn", "xnn", "ynn"))
    is_tested = jax.default_backend() == "cpu" and jax.__version_info__ <= NEWEST_TESTED_JAX and not has_library_flags
    return is_tested and is_enabled()


def is_enabled() -> bool:
    return _get_dispatch() is not None


def _get_dispatch() -> ModuleType | None:
    return None if os.environ.get("REINFORCE_JAX_KERNELS") == "0" else _import_dispatch()


@functools.cache
def _import_dispatch() -> ModuleType | None:
    try:
        return importlib.import_module("reinforce_jax.compiler.dispatch")
    except (ImportError, AttributeError, TypeError) as error:
        warnings.warn(
            f"reinforce_jax's compiler is incompatible with JAX {jax.__version__} ({error}). Results are the same "
            "without it, but slower. Upgrade reinforce-jax, or set REINFORCE_JAX_KERNELS=0 to turn the compiler off.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
