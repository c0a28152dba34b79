"""Unsupported equations and oversized programs are left to JAX, and the passes compose with JAX's transformations."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_environments
from assertions import assert_close, assert_same
from conftest import cpu_only
from jax import lax
from jax.experimental import checkify
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax import compiler
from reinforce_jax.compiler import optimize_function, passes, pipelines, supported_primitives
from reinforce_jax.compiler.cpu import kernel_outlining, lowering_primitive

pytestmark = cpu_only
with_kernels = pytest.mark.skipif(not compiler.has_cpu_kernels(), reason="kernels are off here")
PIPELINES = (pipelines.CPU, pipelines.CPU_WITHOUT_KERNELS, pipelines.GPU)


def make_aval(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def run_pipeline(pipeline, program):
    for run_pass in pipeline:
        program = run_pass(program)
    return program


def trigger_every_rule(x, bits, i):
    return (
        x @ x[:4].T, x.T @ x, bits.astype(float) @ jnp.ones((128, 16)), x.sum(0), x[:2].max(0), x[:2].min(0),
        x.reshape(2, 2, -1).ravel(), lax.cumsum(x), x.at[i].set(1.0), x.at[i].add(1.0), jnp.convolve(x[0], x[1, :3]),
        lax.scan(lambda total, row: (total + row * jnp.tanh(x[0]), total), x[0], x),
        lax.while_loop(lambda y: y[0] < 3, lambda y: y + jnp.exp(x[0]), x[0]), jax.nn.relu(x),
    )  # fmt: skip


def test_an_equation_with_a_new_parameter_is_neither_rewritten_nor_moved(monkeypatch):
    monkeypatch.setattr(passes, "dce_jaxpr", lambda jaxpr, *_, **__: [jaxpr])  # JAX's would reject the parameter
    program = jax.make_jaxpr(trigger_every_rule)(
        make_aval(20, 12), make_aval(3, 128, dtype=bool), make_aval(2, dtype="int32")
    )
    program = run_pipeline([passes.inline_calls], program)
    eqns = program.eqns
    assert all(map(supported_primitives.is_supported_equation, eqns))
    for name in {eqn.primitive.name for eqn in eqns}:
        marked = [eqn.replace(params=eqn.params | {"new": 1}) if eqn.primitive.name == name else eqn for eqn in eqns]
        for pipeline in PIPELINES:
            result = run_pipeline(pipeline, program.replace(eqns=marked))
            kept = [eqn.params for eqn in result.eqns if "new" in eqn.params]
            assert len(kept) == sum("new" in eqn.params for eqn in marked), name


def test_only_supported_equations_are_hoisted():
    def run_loop(x):
        def body(y):
            return y + jnp.sin(x) + lax.rng_uniform(x[0], x[1], (2,))

        return lax.while_loop(lambda y: y[0] < 3, body, x)

    outside = {
        eqn.primitive.name
        for eqn in run_pipeline([passes.hoist_loop_invariants], jax.make_jaxpr(run_loop)(make_aval(2))).eqns
    }
    assert "sin" in outside and "rng_uniform" not in outside


def _make_convolution(strides, padding, **options):
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, strides, padding, **options)


UNSUPPORTED_PROGRAMS = {
    "a function in a scatter": (lambda x: x.at[jnp.int32(x[0])].apply(jnp.sin), make_aval(3)),
    "a matmul's algorithm": (lambda a, b: lax.dot(a, b, precision="BF16_BF16_F32"), make_aval(20, 4), make_aval(4, 30)),
    "a matmul that narrows": (lambda a: lax.dot(a, a.T, preferred_element_type="bfloat16"), make_aval(20, 4)),
    "a matmul of integers": (
        lambda a: lax.dot(a, a.T, preferred_element_type="float32"),
        make_aval(20, 4, dtype="int8"),
    ),
    "a stated accuracy": (lambda x: lax.exp(x + 1, accuracy=lax.AccuracyMode.HIGHEST), make_aval(3)),
    "a long convolution": (jnp.convolve, make_aval(4000), make_aval(1501)),
    "a convolution of huge patches": (
        _make_convolution((1, 1), "SAME"),
        make_aval(64, 32, 84, 84),
        make_aval(8, 32, 3, 3),
    ),
    "an empty convolution": (_make_convolution((2,), "VALID"), make_aval(1, 1, 2), make_aval(1, 1, 5)),
    "a huge cumsum": (lax.cumsum, make_aval(10**6)),
    "a huge scatter": (lambda x: x.at[jnp.int32(x)].add(x), make_aval(10**6)),
    "a huge layer on booleans": (
        lambda a, b: a.astype(float) @ b,
        make_aval(10**5, 128, dtype=bool),
        make_aval(128, 16),
    ),
    "symbolic sizes": (lambda a, b: a @ b, make_aval(*jax.export.symbolic_shape("n, 4")), make_aval(4, 30)),
}


@pytest.mark.parametrize("name", UNSUPPORTED_PROGRAMS)
def test_unsupported_values_and_large_sizes_are_not_rewritten(name):
    function, *args = UNSUPPORTED_PROGRAMS[name]
    program = run_pipeline([passes.inline_calls], jax.make_jaxpr(function)(*args))
    last = program.eqns[-1]
    for pipeline in PIPELINES:
        assert [(last.primitive, last.params)] == [
            (eqn.primitive, eqn.params)
            for eqn in run_pipeline(pipeline, program).eqns
            if eqn.primitive is last.primitive
        ]


@with_kernels
def test_a_very_long_program_is_not_optimized(monkeypatch):
    def has_kernel():
        return "small_call" in jax.jit(optimize_function(lambda x: jnp.sin(x) * x + x)).lower(1.0).as_text()

    assert has_kernel()
    monkeypatch.setattr(lowering_primitive, "_MAX_EQUATION_COUNT", 2)
    assert not has_kernel()


@with_kernels
def test_a_pass_that_fails_is_reported_and_the_program_runs(monkeypatch):
    monkeypatch.setattr(passes, "dce_jaxpr", lambda: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert jax.jit(optimize_function(lambda x: x * 2 + 1))(3.0) == 7
    assert "left a program unoptimized (TypeError" in str(caught[0].message)


@with_kernels
@pytest.mark.parametrize("is_ahead_of_time", [False, True])
def test_a_program_that_xla_rejects_is_compiled_as_written_with_one_warning(monkeypatch, is_ahead_of_time):
    monkeypatch.setattr(kernel_outlining, "_is_outlinable", lambda eqn: True)  # puts a library call in a kernel
    x, compiled = np.ones((256, 256), np.float32), jax.jit(jax.vmap(optimize_function(lambda x: (x * 2).max(0) + 1)))
    with pytest.warns(RuntimeWarning, match="left a program unoptimized .*UNIMPLEMENTED") as caught:
        if is_ahead_of_time:
            assert_same(compiled.lower(x[None]).compile()(x[None]), np.full((1, 256), 3))
        for _ in range(2):
            assert_same(compiled(x[None]), np.full((1, 256), 3))
    assert len(caught) == 1


@with_kernels
def test_the_gradient_of_sum_over_steps_falls_back_too(monkeypatch):
    monkeypatch.setattr(kernel_outlining, "_is_outlinable", lambda eqn: True)
    rows = np.ones((200, 256), np.float32)
    with pytest.warns(RuntimeWarning, match="left a program unoptimized"):
        assert jax.jit(jax.grad(lambda w: rj.sum_over_steps(lambda x: w * x.max(), rows[:, 0], rows)))(1.0) == 200


def test_an_error_of_the_original_program_is_raised_without_a_warning():
    call_missing_target = jax.ffi.ffi_call("missing_target", make_aval(3))
    with pytest.raises(jax.errors.JaxRuntimeError, match="missing_target"):
        jax.jit(optimize_function(lambda x: call_missing_target(x * 2 + 1)))(np.ones(3, np.float32))


def test_an_environment_that_applies_a_function_at_an_index():
    def apply_action(key, stock, action, time):
        stock = stock.at[action].apply(lambda count: count + 1)
        return stock, stock.sum(), False

    env = toy_environments.ToyEnvironment(apply_action, reset_fn=lambda key: jnp.ones(3))
    episodes = rj.rollout(lambda *_: jnp.zeros(2), None, env, toy_environments.Params(5), KEY, 6)
    assert_same(episodes.rewards.sum(0), np.full(6, 4 + 5 + 6 + 7 + 8))


@pytest.mark.parametrize("inputs", [150, 9000])
def test_a_layer_on_booleans_keeps_weights_that_are_not_finite(inputs):
    bits, compiled = (
        np.eye(2, inputs, dtype=bool),
        jax.jit(optimize_function(lambda bits, weights: bits.astype(float) @ weights)),
    )
    for nonfinite in (np.inf, np.nan):
        weights, expected = np.ones((inputs, 16), np.float32), np.ones((2, 16))
        weights[1, 3], expected[:, 3] = nonfinite, (np.nan, nonfinite)
        np.testing.assert_array_equal(compiled(bits, weights), expected)


def _reject_action(data, action):
    checkify.check(action < 0, "not this action")
    return 1.0


@pytest.mark.parametrize("enabled", ["1", "0"])
@pytest.mark.parametrize(
    "reward_fn, errors, message",
    [
        (lambda data, action: jnp.ones(2)[action + 5], checkify.index_checks, r"out-of-bounds .* shape \(2,\)"),
        (lambda data, action: jnp.log(action - 5.0), checkify.nan_checks, "nan generated by primitive: log"),
        (_reject_action, checkify.user_checks, "not this action"),
    ],
)
def test_checkify_finds_an_error_in_an_environment(monkeypatch, enabled, reward_fn, errors, message):
    monkeypatch.setenv("REINFORCE_JAX_KERNELS", enabled)
    checked = checkify.checkify(
        lambda key: rj.rollout(lambda *_: jnp.zeros(2), None, *toy_environments.make_one_step_env(reward_fn), key, 2),
        errors,
    )
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        jax.jit(checked)(KEY)[0].throw()


def test_vmap_with_a_named_axis():
    def use_named_axis(x):
        return lax.pmean(x * 2, "runs"), x.sum() + lax.axis_index("runs"), jnp.ones(1)

    mapped = jax.vmap(optimize_function(use_named_axis), axis_name="runs", out_axes=(None, 0, None))
    actual = jax.jit(jax.vmap(mapped))(jnp.arange(6.0).reshape(1, 3, 2))
    assert_same(actual, (np.array([[4, 6]]), np.array([[1, 6, 11]]), np.ones((1, 1))))
    assert jax.vmap(optimize_function(jnp.sum))(jnp.ones((0, 2))).shape == (0,)


def test_inside_a_shard_map_that_checks_varying_axes():
    def compute_shard(x):
        layer = (jnp.tile(x, (1, 8)) > 9).astype(float) @ jnp.ones((160, 20))
        return lax.scan(lambda total, row: (total + row, total), x[0], x)[1].cumsum(0) + layer + lax.psum(x, "rows")

    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    x = np.arange(120, dtype=np.float32).reshape(6, 20) % 11
    actual = jax.jit(
        jax.shard_map(optimize_function(compute_shard), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    )(x)
    assert_close(actual, jax.vmap(compute_shard, axis_name="rows")(x.reshape(3, 2, 20)).reshape(6, 20))


def test_nested_and_inside_a_custom_derivative(strict):
    inner = optimize_function(lambda weights, x: (x @ weights).sum())
    total = jax.custom_vjp(inner)
    compute_vjp = optimize_function(lambda weights, x, scale: (scale * jax.grad(inner)(weights, x), None))
    total.defvjp(lambda *args: (inner(*args), args), lambda args, scale: compute_vjp(*args, scale))
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    compiled = jax.jit(jax.vmap(optimize_function(jax.value_and_grad(total)), (None, 0)))
    assert_same(compiled(jnp.ones((4, 20)), x), (20 * x.sum((1, 2)), np.repeat(x.sum(1)[..., None], 20, 2)))


def test_without_jit_the_function_sees_concrete_values():
    with jax.disable_jit():
        assert optimize_function(lambda x: float(x) + 1)(jnp.float32(2)) == 3
