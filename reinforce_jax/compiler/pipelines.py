"""The passes of each backend, in order."""

import warnings
from collections.abc import Sequence

import jax

from reinforce_jax.compiler import passes
from reinforce_jax.compiler.cpu import convolutions, decompositions, kernel_outlining, matmul, sparse_matmul, threefry
from reinforce_jax.compiler.cpu.patterns import make_rewrite_pass
from reinforce_jax.compiler.passes import Pass
from reinforce_jax.utils.jax_internals import Jaxpr, jaxpr_as_fun

CPU_RULES = (*decompositions.RULES, *threefry.RULES, convolutions.IM2COL, matmul.ROW_MAJOR)
CPU = [
    passes.inline_calls,
    sparse_matmul.rewrite_sparse_layers,
    passes.eliminate_dead_code,
    make_rewrite_pass(*CPU_RULES),
    passes.inline_calls,
    passes.hoist_loop_invariants,
    kernel_outlining.outline_kernels,
]
CPU_BEFORE_AUTODIFF = [sparse_matmul.rewrite_dense_convolutions]
CPU_WITHOUT_KERNELS = [make_rewrite_pass(convolutions.IM2COL, matmul.ROW_MAJOR)]
GPU = [make_rewrite_pass(matmul.FUSED)]


def evaluate_with_passes(pipeline: Sequence[Pass], jaxpr: Jaxpr, args: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluate `jaxpr` after the passes of `pipeline`. If a pass raises, warn and evaluate the original."""
    optimized = jaxpr
    try:
        for run_pass in pipeline:
            optimized = run_pass(optimized)
    except Exception as error:
        warn_about_fallback(error)
        optimized = jaxpr
    return jaxpr_as_fun(optimized)(*args)


def warn_about_fallback(error: Exception) -> None:
    warnings.warn(
        f"reinforce_jax's compiler left a program unoptimized ({repr(error):.300}). Results are the same, but slower. "
        "Upgrade reinforce-jax, or set REINFORCE_JAX_KERNELS=0 to turn the compiler off.",
        RuntimeWarning,
        stacklevel=2,
    )
