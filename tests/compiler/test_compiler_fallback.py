"""The library works without its compiler, and each backend gets its own passes."""

import json
import os

import jax
import optax
import pytest
import toy_environments
from assertions import assert_close
from conftest import cpu_only, wait_for_process
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax import compiler

TRAIN = """
import json, sys, warnings
import jax, jax.extend.core, optax, toy_environments
from jax._src import checkify
from jax.interpreters import batching, mlir

for module, names in {moved}:
    for name in names.split():
        delattr(module, name)

import reinforce_jax as rj

with warnings.catch_warnings(record=True) as caught:
    network = toy_environments.make_sigmoid_policy()
    agent = rj.reinforce(*toy_environments.make_bandit(), network=network, optimizer=optax.sgd(1.0))
    train = jax.jit(lambda key: agent.train(agent.init(key), 3)[0].params).trace(toy_environments.KEY)
    params = train.lower().compile()(toy_environments.KEY)
print(json.dumps({{
    "params": [leaf.tolist() for leaf in jax.tree.leaves(params)],
    "modules": [name for name in sys.modules if name.startswith("reinforce_jax.compiler.")],
    "is_bound": "deferred_cpu_passes" in str(train.jaxpr),
    "warnings": [str(warning.message) for warning in caught if "compiler" in str(warning.message)],
}}))
"""
MOVED = """[
    (jax.extend.core, "Jaxpr Primitive Var jaxpr_as_fun jaxprs_in_params"), (mlir, "core_call_lowering"),
    (batching, "fancy_primitive_batchers"), (checkify, "error_checks"),
]"""


@cpu_only
@pytest.mark.slow
def test_an_agent_trains_identically_when_disabled_and_when_jax_internals_have_moved(python):
    off = python("-c", TRAIN.format(moved="[]"), env={"REINFORCE_JAX_KERNELS": "0"})
    moved = python("-c", TRAIN.format(moved=MOVED), env={"REINFORCE_JAX_KERNELS": "1"})
    agent = rj.reinforce(
        *toy_environments.make_bandit(), network=toy_environments.make_sigmoid_policy(), optimizer=optax.sgd(1.0)
    )
    expected = [leaf.tolist() for leaf in jax.tree.leaves(agent.train(agent.init(KEY), 3)[0].params)]
    off, moved = (json.loads(wait_for_process(process)[0]) for process in (off, moved))
    for report in (off, moved):
        assert report["modules"] == [] and not report["is_bound"]
        assert_close(report["params"], expected)
    assert off["warnings"] == []
    assert len(moved["warnings"]) == 1 and "is incompatible with JAX" in moved["warnings"][0]


@cpu_only
@pytest.mark.skipif(not os.environ.get("CI") and not compiler.has_cpu_kernels(), reason="kernels are off here")
def test_this_jax_gets_kernels():
    """In CI this fails where the other tests of kernels are skipped. docs/compiler.md says how to admit a new JAX."""
    assert compiler.has_cpu_kernels(), (
        f"no kernels on JAX {jax.__version__}; NEWEST_TESTED_JAX is {compiler.NEWEST_TESTED_JAX}"
    )
    agent = rj.reinforce(*toy_environments.make_cart_pole())
    text = jax.jit(lambda state: agent.train(state, 5)).lower(jax.eval_shape(agent.init, KEY)).as_text()
    assert "xla_cpu_small_call" in text and "stablehlo.scatter" not in text


@pytest.mark.parametrize("backend, platform, has_matmuls", [("gpu", "cuda", False), ("tpu", "tpu", True)])
def test_train_lowers_for_accelerators_without_host_callbacks(monkeypatch, backend, platform, has_matmuls):
    """Each matmul of this network is skinny, so on a GPU none is left."""
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    agent = rj.reinforce(*toy_environments.make_cart_pole(), network=rj.networks.MLP(hidden=(32,)))
    train = jax.jit(lambda state: agent.train(state, 5))
    text = jax.export.export(train, platforms=[platform])(jax.eval_shape(agent.init, KEY)).mlir_module()
    assert "stablehlo.while" in text and "custom_call" not in text and "small_call" not in text
    assert ("stablehlo.dot_general" in text) == has_matmuls
