"""If XLA rejects a program that the CPU passes rewrote, the original program is compiled instead.

XLA compiles when the outermost `jit` is called, which may be the user's, and JAX has no hook there. So this wraps the
function through which `jit` lowers. A program that was not rewritten gets that function's result unchanged.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from reinforce_jax.compiler import pipelines
from reinforce_jax.utils.jax_internals import Jaxpr, ModuleContext, Primitive, _pjit_lower, ir_attribute, pjit

_REWRITTEN_ATTRIBUTE = "reinforce_jax.rewritten"  # an attribute of the lowered module
_rejected_programs: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


@dataclasses.dataclass
class _LoweringWithFallback:
    program: Jaxpr
    lowering: Any
    lower_original: Callable[[], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lowering, name)

    def compile(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.lowering.compile(*args, **kwargs)
        except jax.errors.JaxRuntimeError as error:
            rejection = error
        self.lowering = self.lower_original()
        executable = self.lowering.compile(*args, **kwargs)  # an error here is the original program's
        pipelines.warn_about_fallback(rejection)
        _rejected_programs.add(self.program)
        return executable


def mark_rewritten(context: ModuleContext) -> None:
    if not context.lowering_parameters.for_export:
        context.module.operation.attributes[_REWRITTEN_ATTRIBUTE] = ir_attribute(True)


def install_fallback(primitive: Primitive, original_rule: Callable) -> None:
    """Lower `primitive` by `original_rule` in any program that XLA rejects."""

    def lower(program: Jaxpr, *args: Any, lowering_parameters: Any, **kwargs: Any) -> Any:
        lower_with = functools.partial(_pjit_lower, program, *args, **kwargs)

        def lower_original() -> Any:
            rules = (*(lowering_parameters.override_lowering_rules or ()), (primitive, original_rule))
            parameters = dataclasses.replace(lowering_parameters, override_lowering_rules=rules)
            return lower_with(lowering_parameters=parameters)

        if program in _rejected_programs:
            return lower_original()
        lowering = lower_with(lowering_parameters=lowering_parameters)
        is_rewritten = _REWRITTEN_ATTRIBUTE in lowering.stablehlo().operation.attributes
        return _LoweringWithFallback(program, lowering, lower_original) if is_rewritten else lowering

    pjit._pjit_lower = lower  # type: ignore[assignment]
