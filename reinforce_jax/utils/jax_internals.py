"""All use of JAX beyond its stable API. No other file imports `jax._src` or `jax.interpreters`.

Importing this module never fails. Each name is imported on access, and raises `ImportError` if JAX has moved it.

- In a module that `import reinforce_jax` loads, import this module and access the name inside the function that
  needs it: `jax_internals.dce_jaxpr(...)`. Only that feature then fails on an incompatible JAX.
- In a module that is itself imported on first use, such as the compiler's, use `from ...jax_internals import name`.
  The module then fails to import before it has registered anything.

To add a name, list it both in the `TYPE_CHECKING` block and in `_NAMES_BY_MODULE`.
"""

# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING

import jax

_NAMES_BY_MODULE = {
    "jax._src": ("distributed", "pjit"),
    "jax._src.checkify": ("checkify_jaxpr", "error_checks"),
    "jax._src.compilation_cache": ("compress_executable", "decompress_executable"),
    "jax._src.pjit": ("_pjit_lower",),
    "jax.core": ("ShapedArray",),
    "jax.extend.core": ("Jaxpr", "JaxprEqn", "Literal", "Primitive", "Var", "jaxpr_as_fun", "jaxprs_in_params"),
    "jax.extend.mlir.dialects.stablehlo": ("OptimizationBarrierOp",),
    "jax.extend.mlir.ir": ("InsertionPoint", "Value"),
    "jax.interpreters.ad": ("Zero", "is_undefined_primal", "primitive_jvps", "primitive_transposes"),
    "jax.interpreters.batching": ("fancy_primitive_batchers",),
    "jax.interpreters.mlir": (
        "LoweringRuleContext", "ModuleContext", "ShardingContext", "core_call_lowering", "ir_attribute", "lower_fun",
        "register_lowering",
    ),
    "jax.interpreters.partial_eval": ("dce_jaxpr",),
}  # fmt: skip
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if TYPE_CHECKING:
    from jax._src import distributed, pjit
    from jax._src.checkify import checkify_jaxpr, error_checks
    from jax._src.compilation_cache import compress_executable, decompress_executable
    from jax._src.pjit import _pjit_lower
    from jax.core import ShapedArray
    from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun, jaxprs_in_params
    from jax.extend.mlir.dialects.stablehlo import OptimizationBarrierOp
    from jax.extend.mlir.ir import InsertionPoint, Value
    from jax.interpreters.ad import Zero, is_undefined_primal, primitive_jvps, primitive_transposes
    from jax.interpreters.batching import fancy_primitive_batchers
    from jax.interpreters.mlir import (
        LoweringRuleContext,
        ModuleContext,
        ShardingContext,
        core_call_lowering,
        ir_attribute,
        lower_fun,
        register_lowering,
    )
    from jax.interpreters.partial_eval import dce_jaxpr
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _MODULE_BY_NAME[name]
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"reinforce_jax needs {module}.{name}, which JAX {jax.__version__} does not have. "
                "Upgrade reinforce-jax, or install an older JAX."
            ) from error
