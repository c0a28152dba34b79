"""`sum_over_steps`, against the same sum over the steps that NumPy selects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_close
from conftest import cpu_only
from jax.experimental import checkify

import reinforce_jax as rj

WEIGHTS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def make_padded_steps(shape, density, seed=0):
    random = np.random.default_rng(seed)
    mask = random.random(shape) < density
    inputs = np.where(mask[..., None], random.normal(size=(*shape, 3)), np.nan).astype(np.float32)
    return mask, inputs, random.integers(0, 4, shape).astype(np.int32)


def compute_terms(weights, step, action):
    logits = step["x"] @ weights
    return {"loss": -jax.nn.log_softmax(logits)[action], "size": jnp.square(logits).sum(), "first": action == 0}


def combine_totals(totals):
    return totals["loss"] + 0.1 * totals["size"], totals


def compute_masked_loss(weights, inputs, mask, actions):
    return combine_totals(rj.sum_over_steps(lambda *step: compute_terms(weights, *step), mask, {"x": inputs}, actions))


def compute_reference_loss(weights, inputs, mask, actions):
    steps = jax.vmap(compute_terms, (None, 0, 0))(weights, {"x": inputs[mask]}, actions[mask])
    return combine_totals(jax.tree.map(jnp.sum, steps))


@pytest.mark.parametrize("shape", [(7,), (90, 11)])
def test_values_and_gradients_for_any_pattern(strict, shape):
    compiled = jax.jit(jax.value_and_grad(compute_masked_loss, (0, 1), has_aux=True))
    for density in (0, 0.1, 1):
        mask, inputs, actions = make_padded_steps(shape, density)
        with jax.numpy_dtype_promotion("standard"):
            expected = jax.value_and_grad(compute_reference_loss, (0, 1), has_aux=True)(WEIGHTS, inputs, mask, actions)
        assert_close(compiled(WEIGHTS, inputs, mask, actions), expected, 1e-4)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_under_vmap_and_grad_in_either_order(monkeypatch, backend):
    members = [make_padded_steps((20, 9), density, seed) for seed, density in enumerate([0.9, 0, 0.05])]
    mask, inputs, actions = map(np.stack, zip(*members, strict=True))
    expected = np.stack([jax.grad(compute_reference_loss, has_aux=True)(WEIGHTS, x, m, a)[0] for m, x, a in members])
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    inner = jax.vmap(jax.grad(compute_masked_loss, has_aux=True), (None, 0, 0, 0))(WEIGHTS, inputs, mask, actions)[0]
    outer = jax.grad(lambda w: jax.vmap(compute_masked_loss, (None, 0, 0, 0))(w, inputs, mask, actions)[0].sum())(
        WEIGHTS
    )
    assert_close((inner, outer), (expected, expected.sum(0)), 1e-4)


def test_masked_steps_are_not_computed():
    calls = []

    def record_call(x):
        jax.debug.callback(lambda x: calls.append(float(x)), x)
        return x

    mask = np.zeros((5000, 4), bool)
    mask[[3, 4999], [1, 2]] = True
    assert rj.sum_over_steps(record_call, mask, np.where(mask, 2.0, np.nan)) == 4
    jax.effects_barrier()
    assert set(calls) == {2} and len(calls) <= 256


def test_half_precision_is_accumulated_in_float32():
    def compute_total(weight):
        return rj.sum_over_steps(lambda x: weight * x, np.ones(100_000, bool), jnp.ones(100_000, jnp.bfloat16))

    value, gradient = jax.value_and_grad(compute_total)(jnp.bfloat16(1))
    assert value == 100_000 and float(gradient) == pytest.approx(100_000, rel=2**-8)


@pytest.mark.parametrize(
    ("function", "array", "message"),
    [(lambda x: x, np.ones((5, 2, 3)), r"shape \[3\].*scalar"), (jnp.sum, np.ones((2, 5)), r"\[2, 5\].*\[5, 2\]")],
)
def test_bad_input(function, array, message):
    with pytest.raises(ValueError, match=message):
        rj.sum_over_steps(function, np.ones((5, 2), bool), array)


def sum_cubes(weight, mask=(1, 0, 1)):
    return rj.sum_over_steps(lambda v: (weight * v) ** 3, mask, [1.0, np.nan, 3.0])


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_second_derivatives_in_every_mode(outer, inner):
    """The sum is 28·w³."""
    assert inner(sum_cubes)(1.0) == 84 and outer(inner(sum_cubes))(1.0) == 168
    assert jax.jit(outer(inner(sum_cubes)))(2.0) == 336


@pytest.mark.slow
def test_hessian_vector_products_reach_weights_and_arrays(strict):
    mask, inputs, actions = make_padded_steps((40, 11), 0.5)
    random = np.random.default_rng(1)
    direction = tuple(random.normal(size=x.shape).astype(np.float32) for x in (WEIGHTS, inputs))

    def compute_products(compute_total):
        def compute_gradient(*args):
            return jax.grad(compute_total, (0, 1), has_aux=True)(*args, mask, actions)[0]

        def project_gradient(*args):
            return sum(jnp.vdot(*pair) for pair in zip(compute_gradient(*args), direction, strict=True))

        return jax.jvp(compute_gradient, (WEIGHTS, inputs), direction)[1], jax.grad(project_gradient, (0, 1))(
            WEIGHTS, inputs
        )

    with jax.numpy_dtype_promotion("standard"):
        expected = jax.jit(lambda: compute_products(compute_reference_loss))()
    assert_close(jax.jit(lambda: compute_products(compute_masked_loss))(), expected, 2e-4)


def test_calls_without_jit_compile_once():
    compiled = []

    def record_compilation(event, seconds, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def compute_gradient(seed):
        mask, inputs, _ = make_padded_steps((30, 9), 0.3 * seed, seed)

        def compute_total(weights):
            return rj.sum_over_steps(lambda x: (seed + 0.5) * jax.nn.relu(x @ weights).sum(), mask, inputs)

        expected = (seed + 0.5) * inputs[mask].T @ (inputs[mask] @ WEIGHTS > 0)
        assert_close(jax.grad(compute_total)(WEIGHTS), expected, 1e-4)

    compute_gradient(1)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        for seed in (0, 2, 3):
            compute_gradient(seed)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert compiled == []


def test_functions_that_differ_do_not_share_a_program():
    values = np.float32([1, 2, 3])
    for scale in (2.0, 5.0):
        table = scale * values
        assert rj.sum_over_steps(jax.jit(lambda x, scale=scale: scale * x), [1, 0, 1], values) == 4 * scale
        assert rj.sum_over_steps(lambda i, table=table: jnp.asarray(table)[i], [1, 0, 1], [2, 1, 2]) == 6 * scale
    assert [rj.sum_over_steps(lambda x, n=n: x**n, [1, 0, 1], values) for n in (2, 3)] == [10, 28]


def test_custom_derivatives_and_loops_in_the_function():
    double_gradient = jax.custom_vjp(lambda x: x)
    double_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

    def compute_total(weight):
        def compute_term(x):
            return double_gradient(jax.lax.scan(lambda product, _: (product * weight, None), x, length=3)[0])

        return rj.sum_over_steps(compute_term, [1, 0, 1], [1.0, np.nan, 3.0])

    assert jax.jit(jax.grad(compute_total))(2.0) == 2 * 4 * 3 * 2**2


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradient_through_shard_map_with_uneven_shards(check_vma):
    members = [make_padded_steps((40, 9), density, seed) for seed, density in enumerate([0.9, 0, 0.05])]
    mask, inputs, actions = map(np.concatenate, zip(*members, strict=True))
    mesh, rows = jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows")
    compute_total = jax.shard_map(
        lambda *args: jax.lax.psum(compute_masked_loss(*args)[0], "rows"),
        mesh=mesh,
        in_specs=(jax.P(), rows, rows, rows),
        out_specs=jax.P(),
        check_vma=check_vma,
    )
    expected = jax.grad(compute_reference_loss, has_aux=True)(WEIGHTS, inputs, mask, actions)[0]
    assert_close(jax.jit(jax.grad(compute_total))(WEIGHTS, inputs, mask, actions), expected, 1e-4)


def test_checkify_sees_the_valid_steps_only():
    def check_positive(x):
        checkify.check(x > 0, "x is not positive")
        return x

    checked = jax.jit(checkify.checkify(lambda mask: rj.sum_over_steps(check_positive, mask, [1.0, -1.0])))
    assert checked(np.array([True, False]))[0].get() is None
    assert "x is not positive" in checked(np.array([True, True]))[0].get()


def test_64_bit_arrays_are_not_wrapped_around():
    assert rj.sum_over_steps(lambda x: x, [1, 0], np.array([5_000_000_000, 1])) == 5e9
    assert rj.sum_over_steps(lambda x: x, [1, 0], np.array([2.0, 1e300])) == 2
    with pytest.raises(ValueError, match=r"1e\+300"):
        rj.sum_over_steps(lambda x: x, [1, 1], np.array([2.0, 1e300]))
