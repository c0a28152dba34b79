"""Random programs give the results of JAX run one operation at a time, at the optimization levels that users get."""

import jax
import jax.numpy as jnp
import pytest
import random_programs
from conftest import cpu_only

from reinforce_jax import compiler
from reinforce_jax.compiler import pipelines
from reinforce_jax.compiler.cpu import matmul, patterns, sparse_convolution, sparse_matmul

pytestmark = cpu_only

SEED = 0
# The (primitive, rule name) pairs that each family must trigger.
EXPECTED_REWRITES = {
    "products": {("dot_general", name) for name in ("skinny_matmul", "row_major_matmul", "fused_matmul")},
    "sparse matmuls": {("dot_general", "rewrite_sparse_matmul")},
    "sparse convolutions": {("conv_general_dilated", "rewrite_sparse_convolution")},
    "convolutions": {("conv_general_dilated", "im2col")},
    "reductions": {("cumsum", "cumsum"), *((f"reduce_{name}", "reduction") for name in ("sum", "max", "min"))},
    "sorts": set(),
    "reshapes": {("reshape", "unfused_reshape")},
    "scatters": {("scatter", "scatter"), ("scatter-add", "scatter")},
    "loops": {("scan", "scan_to_while")},
    "random numbers": {(f"random_{name}", "threefry") for name in ("bits", "fold_in", "split")},
    "chains": set(),
    "skinny shapes": {("dot_general", "skinny_matmul")},
}


@pytest.fixture
def applied_rewrites(monkeypatch):
    """The set of the (primitive, rule name) pairs that have been applied."""
    applied, apply_rule = set(), patterns.Rule.apply

    def record(name, eqn, replacement):
        if replacement is not None:
            applied.add((eqn.primitive.name, name))
        return replacement

    def wrap_rewrite(module, name):
        rewrite = getattr(module, name)
        monkeypatch.setattr(module, name, lambda eqn, *args: record(name, eqn, rewrite(eqn, *args)))

    wrap_rewrite(sparse_matmul, "rewrite_sparse_matmul")
    wrap_rewrite(sparse_convolution, "rewrite_sparse_convolution")
    monkeypatch.setattr(patterns.Rule, "apply", lambda rule, eqn: record(rule.name, eqn, apply_rule(rule, eqn)))
    return applied


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[] if name == "loops" else pytest.mark.slow) for name in random_programs.FAMILIES],
)
def test_random_programs_keep_their_values(applied_rewrites, family):
    count = len(random_programs.FAMILIES[family])
    skip_count = sum(not random_programs.compare_program(family, index, seed=SEED) for index in range(count))
    assert not random_programs.is_skipped_too_often(skip_count, count)
    assert not compiler.has_cpu_kernels() or EXPECTED_REWRITES[family] <= applied_rewrites


@pytest.mark.parametrize("family", random_programs.FAMILIES)
def test_every_argument_reaches_a_size_of_1(family):
    draws = [random_programs.Draw(seed) for seed in range(12)]
    arguments = [generate(draw)[1] for generate in random_programs.FAMILIES[family] for draw in draws]
    assert any(1 in args[0].shape for args in arguments) and any(1 in args[-1].shape for args in arguments)


def test_every_rule_has_a_family():
    rules = {(rule.pattern.primitive, rule.name) for rule in (*pipelines.CPU_RULES, matmul.FUSED)}
    assert rules <= set().union(*EXPECTED_REWRITES.values())


def test_the_comparison_compiles_at_the_production_levels(monkeypatch):
    """conftest.py turns LLVM's optimizer off, which would hide a miscompilation that users get."""
    from jax._src import compiler as jax_compiler

    levels, compile_module = [], jax_compiler.compile_or_get_cached

    def record_level(backend, module, devices, options, *args, **kwargs):
        if "stablehlo.cosine" in str(module) and "stablehlo.sine" in str(module):  # not the one-operation reference
            default_level = options.executable_build_options.debug_options.xla_backend_optimization_level
            levels.append(dict(options.env_option_overrides).get("xla_backend_optimization_level", default_level))
        return compile_module(backend, module, devices, options, *args, **kwargs)

    monkeypatch.setattr(jax_compiler, "compile_or_get_cached", record_level)
    monkeypatch.setattr(random_programs, "generate_program", lambda *_: (lambda x: jnp.cos(jnp.sin(x)), [jnp.ones(3)]))
    assert random_programs.compare_program("chains", 0, seed=1)
    assert levels == [3, 1]


def test_the_comparison_detects_an_incorrect_pass(monkeypatch):
    rule = patterns.Rule("incorrect", patterns.Pattern("sin", lambda eqn: True), lambda eqn: jax.lax.cos)
    for name in ("CPU", "CPU_WITHOUT_KERNELS"):
        monkeypatch.setattr(pipelines, name, [patterns.make_rewrite_pass(rule)])
    monkeypatch.setattr(random_programs, "generate_program", lambda *_: (jax.lax.sin, [jnp.ones(3)]))
    with pytest.raises(AssertionError, match="cpu: generate_program"):
        random_programs.compare_program("chains", 0, SEED)
