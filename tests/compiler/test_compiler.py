"""The compiler's passes preserve every value. References are NumPy, or JAX without the passes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from assertions import assert_close
from conftest import cpu_only
from jax import lax
from toy_environments import KEY, make_cart_pole

import reinforce_jax as rj
from reinforce_jax import compiler
from reinforce_jax.compiler import optimize_function, passes, supported_primitives
from reinforce_jax.compiler.cpu import convolutions, sparse_convolution

pytestmark = cpu_only
with_kernels = pytest.mark.skipif(not compiler.has_cpu_kernels(), reason="kernels are off here")


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def count_kernels(function, *args):
    return jax.jit(function).lower(*args).as_text().count("xla_cpu_small_call")


def apply_listed_operations(x, i, key):
    unary = (
        lax.abs, lax.ceil, lax.cos, lax.erf, lax.exp, lax.exp2, lax.expm1, lax.floor, lax.is_finite, lax.log, lax.log1p,
        lax.logistic, lax.neg, lax.round, lax.rsqrt, lax.sign, lax.sin, lax.sqrt, lax.square, lax.tan, lax.tanh,
        lax.erf_inv, lax.stop_gradient, lax.optimization_barrier, jnp.copy, jnp.transpose, jnp.ravel, jnp.flip,
        jnp.argmax, jnp.argmin, jnp.unstack, compiler.mark_sparse, jax.grad(lambda x: (x * x).sum()),
    )  # fmt: skip
    binary = (lax.add, lax.atan2, lax.div, lax.eq, lax.ge, lax.gt, lax.le, lax.lt, lax.max, lax.min, lax.ne, lax.pow)
    on_integers = (
        lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.rem, lax.sub, lax.shift_left, lax.shift_right_arithmetic,
        lax.shift_right_logical,
    )  # fmt: skip
    keys = jax.random.split(jax.random.fold_in(jax.random.key(i[0]), 1))
    return (
        [function(x) for function in unary],
        [function(x, x[::-1]) for function in binary],
        [function(-i, i[::-1]) for function in on_integers],
        [~i, lax.population_count(i), (i > 2).all(), (i > 2).any(), lax.bitcast_convert_type(x, jnp.int32), x**3],
        [lax.clamp(0.2, x, 0.5), jnp.concatenate([x, x]), jnp.stack([x, x]), jnp.split(x, 2), jnp.tile(x, (2, 1))],
        [x[i], x[i[0]], lax.dynamic_update_slice(x, x[:2], (i[0], i[1])), lax.pad(x, 1.0, [(1, -1, 1)] * 2)],
        [i.astype(jnp.uint8) + jnp.arange(4, dtype=jnp.uint8), jax.random.key_data(keys)],
        jax.random.bits(jax.random.wrap_key_data(key), (3,)),
    )


@with_kernels
def test_every_listed_operation_runs_in_a_kernel():
    args = (np.abs(draw_normal(6, 5)) / 4, np.array([3, 1, 7, 2], np.int32), jax.random.key_data(KEY))
    used = passes.inline_calls(jax.make_jaxpr(apply_listed_operations)(*args)).eqns
    listed = supported_primitives.ARITHMETIC.keys() | supported_primitives.VIEWS.keys()
    assert listed - {eqn.primitive.name for eqn in used} == {"pvary"}
    assert count_kernels(optimize_function(apply_listed_operations), *args) == 1
    assert_close(jax.jit(optimize_function(apply_listed_operations))(*args), jax.jit(apply_listed_operations)(*args))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_matmuls_and_reductions_of_any_shape(strict, seed):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abc", random.choice([1, 2, 5, 8, 9, 70, 300], (3, 10)), strict=True))
    all_subscripts = [
        "ab,bc->ac",
        "ba,bc->ac",
        "ab,cb->ac",
        "ba,cb->ca",
        "ab,b->a",
        "ab,ab->",
        "a,c->ac",
        "axb,bc->axc",
        "axb,axc->bc",
    ]
    cases = [
        (
            subscripts,
            [
                draw_normal(*(sizes[axis][n] if axis in sizes else 3 for axis in side), seed=n)
                for side in subscripts.split("->")[0].split(",")
            ],
        )
        for n, subscripts in enumerate([*all_subscripts, "xab,xbc->xac"])
    ]
    arrays = [pair for _, pair in cases]

    def compute_results(xp, arrays):
        products = [xp.einsum(subscripts, *pair) for (subscripts, _), pair in zip(cases, arrays, strict=True)]
        return products, [(a.sum(), a.sum(0), a.sum(-1), a.max(-1), a.min(0), a.cumsum(-1)) for a, _ in arrays]

    actual = jax.jit(optimize_function(lambda arrays: compute_results(jnp, arrays)))(arrays)
    assert_close(actual, compute_results(np, jax.tree.map(lambda x: x.astype(float), arrays)), 1e-3)


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters(strict, mode):
    def apply_scatters(x, i, rows):
        return (
            x.at[i].set(rows, mode=mode, wrap_negative_indices=False),
            x.at[i // 2, :, i % 3].add(rows[:, :, 0], mode=mode),
            x.at[:, i[1], 1:].set(5.0, mode=mode),
            jax.vmap(lambda x, i: x.at[i, 1].add(2.0, mode=mode))(x[:4], i),
            jax.vmap(lambda x, i: x.at[:, i].set(True, mode=mode), (1, 0))(x > 0, i),
            jax.grad(lambda x: (x.at[i // 2].get(mode=mode, fill_value=0) * rows).sum())(x),
        )

    args = (draw_normal(6, 4, 3), np.array([3, 1, 9, -2], np.int32), draw_normal(4, 4, 3))
    assert_close(jax.jit(optimize_function(apply_scatters))(*args), jax.jit(apply_scatters)(*args))


@pytest.mark.parametrize("reverse", [False, True])
def test_loops_with_invariant_operations(reverse):
    def run_loop(weights, rows):
        def step(state, row):
            inner = lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ (weights.T / 4)), state + row)
            return inner, (inner, weights[0] * 2)

        return lax.scan(step, jnp.zeros((3, 12)), rows, reverse=reverse)

    weights, rows = draw_normal(12, 12), draw_normal(5, 3, 12)
    state, states = np.zeros((3, 12)), np.zeros_like(rows)
    for time in reversed(range(5)) if reverse else range(5):
        state = states[time] = np.tanh(np.tanh((state + rows[time]) @ weights.T / 4) @ weights.T / 4)
    assert_close(
        jax.jit(optimize_function(run_loop))(weights, rows), (state, (states, np.tile(weights[0] * 2, (5, 1))))
    )


@pytest.mark.parametrize("steps", [1, 45])
def test_a_layer_on_booleans_and_its_gradient_at_any_density(strict, steps):
    def apply_layer(weights, images, cotangents):
        outputs, vjp = jax.vjp(lambda weights: images.astype(jnp.float32).reshape(steps, -1) @ weights, weights)
        return outputs, vjp(cotangents)[0]

    weights, cotangents, compiled = (
        draw_normal(150, 20),
        draw_normal(steps, 20),
        jax.jit(optimize_function(apply_layer)),
    )
    for density in (0, 0.03, 0.12, 0.5, 1):
        bits = np.random.default_rng(0).random((steps, 150)) < density
        bits[:, [31, 149]] = bits[0, :11] = density > 0  # a word's highest bit, the last one, and adjacent ones
        assert_close(
            compiled(weights, bits.reshape(steps, 5, 30), cotangents), (bits @ weights, bits.T @ cotangents), 1e-4
        )
    if compiler.has_cpu_kernels():
        assert "popcnt" in compiled.lower(weights, bits.reshape(steps, 5, 30), cotangents).as_text()


def test_a_convolution_of_sparse_images_and_its_gradient_at_any_density(strict):
    def convolve(weights, image):  # as in the gradient: rewritten for one step, and then mapped and differentiated
        layouts = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(jnp.float32(image)[None], weights, (1, 1), "VALID", None, None, layouts)[0]

    def apply_layer(weights, images, cotangents):
        convolve_steps = jax.vmap(compiler.optimize_before_autodiff(convolve), (None, 0))
        outputs, vjp = jax.vjp(lambda weights: convolve_steps(weights, images), weights)
        return outputs, vjp(cotangents)[0]

    weights, cotangents, compiled = (
        draw_normal(3, 2, 4, 5),
        draw_normal(6, 7, 9, 5),
        jax.jit(optimize_function(apply_layer)),
    )
    for density in (0, 0.03, 0.12, 0.5, 1):
        images = np.random.default_rng(0).random((6, 9, 10, 4)) < density
        images[:, ::8, ::9, ::3] = density > 0  # the corners, whose windows reach furthest beyond the result
        windows = np.lib.stride_tricks.sliding_window_view(images, (3, 2), (1, 2)).astype(float)
        expected = np.einsum("nyxcij,ijcf->nyxf", windows, weights), np.einsum("nyxcij,nyxf->ijcf", windows, cotangents)
        assert_close(compiled(weights, images, cotangents), expected, 1e-4)
    if compiler.has_cpu_kernels():
        assert compiled.lower(weights, images, cotangents).as_text().count("stablehlo.case") == 2  # both sparse


def test_the_gradient_of_a_convolution_with_one_filter_on_many_images():
    def compute_total(weights, images):
        layouts = "NHWC", "HWIO", "NHWC"
        outputs = lax.conv_general_dilated(jnp.float32(images), weights, (1, 1), "VALID", None, None, layouts)
        return jnp.square(outputs).sum()

    args = draw_normal(3, 3, 4, 1), np.random.default_rng(0).random((128, 10, 10, 4)) < 0.1
    assert_close(
        jax.jit(optimize_function(jax.grad(compute_total)))(*args), jax.jit(jax.grad(compute_total))(*args), 1e-3
    )


@with_kernels
@pytest.mark.parametrize(("width", "skips"), [(16, True), (17, False)])
def test_the_widest_image_whose_zeros_a_convolution_skips(width, skips):
    def apply_layer(images, weights):
        layouts = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(jnp.float32(images), weights, (1, 1), "VALID", None, None, layouts)

    images, weights = np.random.default_rng(0).random((2, 5, width, 3)) < 0.1, draw_normal(3, 3, 3, 4)
    windows, compiled = (
        np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2)),
        jax.jit(optimize_function(apply_layer)),
    )
    assert_close(compiled(images, weights), np.einsum("nyxcij,ijcf->nyxf", windows.astype(float), weights), 1e-4)
    assert ("stablehlo.case" in compiled.lower(images, weights).as_text()) == skips


@with_kernels
@pytest.mark.slow
def test_an_agent_skips_the_zeros_of_an_image_in_rollouts_and_in_both_passes_of_the_gradient(monkeypatch):
    is_gradient, rewrite = [], sparse_convolution.rewrite_sparse_convolution

    def record_rewrite(eqn):
        is_gradient.append(convolutions.is_weight_gradient(eqn))
        return rewrite(eqn)

    monkeypatch.setattr(sparse_convolution, "rewrite_sparse_convolution", record_rewrite)
    agent = rj.reinforce(*rj.make("Breakout-MinAtar"), network=rj.networks.CNN(hidden=(8,)), episodes_per_update=4)
    jax.jit(agent.update).lower(agent.trainer.shapes)
    assert is_gradient.count(False) >= 2 and is_gradient.count(True) == 1


def _scale_between_sorts(x):
    scale = jnp.asarray(np.float32([2, 3]))
    return lax.sort(lax.sort(x) * scale[0] + 1) * scale[0] + scale[1]


def _update_mutable_array(x):
    reference = jax.new_ref(x[0])
    lax.fori_loop(0, 3, lambda index, _: reference.set(reference[...] * 2 + x[index]), None)
    return reference[...] + 1


KERNEL_HAZARDS = {
    "an argument that simplifies away": lambda x: jnp.sin(x[0]) + lax.select(True, 1.0, lax.sort(x)[0, 0]),
    "constants between two sorts": lambda x: lax.sort(jnp.float32([2, 3]))[0] * 0 + _scale_between_sorts(x),
    "a result that XLA would share among threads": lambda x: jnp.sin(jnp.tanh(x[:, :4] @ x[:4]) * x + x * x),
    "a loop over one large array": lambda x: lax.while_loop(
        lambda x: x[0, 0] < 9, lambda x: jnp.sin(x) ** 2 * x * 0 + x + 1, x
    ),
    "a large constant": lambda x: jnp.cos(x + draw_normal(256, 256, seed=1)) * 2,
    "reductions for a library": lambda x: (x.max(0) + 1, (x * 2).sum(), x.ravel() @ x.ravel(), jnp.int8(x).sum()),
    "empty arrays": lambda x: jnp.concatenate([x[:0] * 2, x + 1]).sum(0) + (x[:, :0] @ x[:0]),
    "half precision": lambda x: (x.astype(jnp.bfloat16)[:, :4] @ x.astype(jnp.bfloat16)[:4]).astype(float) + 1,
    "other keys": lambda x: jax.random.bits(jax.random.key(jnp.int32(x[0, 0]), impl="rbg"), (3,)) + 1,
    "a mutable array": _update_mutable_array,
    "branches": lambda x: lax.switch(jnp.int32(x[0, 0]), [lambda x: jnp.sin(x) * x, lambda x: x * 2 + 1], x),
}


@pytest.mark.parametrize("name", KERNEL_HAZARDS)
def test_programs_that_xla_would_reject_in_a_kernel(name):
    x = draw_normal(256, 256)
    assert_close(jax.jit(optimize_function(KERNEL_HAZARDS[name]))(x), jax.jit(KERNEL_HAZARDS[name])(x), 1e-3)


def compute_total(weights, x):
    return jnp.tanh(x @ weights).sum(), jnp.argmax(x)


def test_an_optimized_function_may_be_mapped_and_differentiated():
    weights, x = draw_normal(4, 40), draw_normal(3, 30, 4)
    assert_close(
        jax.jit(jax.vmap(optimize_function(compute_total), (None, 0)))(weights, x),
        jax.vmap(compute_total, (None, 0))(weights, x),
    )
    assert_close(
        *(
            jax.grad(function, has_aux=True)(weights, x[0])
            for function in (optimize_function(compute_total), compute_total)
        )
    )
    closing_over = jax.vmap(lambda weights: optimize_function(lambda x: compute_total(weights, x))(x[0]))
    assert_close(
        jax.jit(closing_over)(np.stack([weights, -weights]))[0], compute_total(weights, x[0])[0] * np.array([1, -1])
    )


def test_a_mesh_of_one_device():
    weights, x = draw_normal(4, 40), draw_normal(30, 4)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:1])):
        actual = jax.jit(optimize_function(compute_total))(weights, x)
    assert_close(actual, (np.tanh(x @ weights).sum(), x.argmax()), 1e-4)


def test_prints_keep_their_order():
    seen = []

    def call_with_callback(x):
        for index in range(3):
            jax.debug.callback(lambda x: seen.append(float(x)), x * index + 1, ordered=True)

    jax.jit(optimize_function(call_with_callback))(2.0)
    jax.effects_barrier()
    assert seen == [1, 3, 5]


@with_kernels
@pytest.mark.parametrize("kernel", [[np.inf, 1, 1], [np.inf, 1]])
def test_padding_times_an_infinite_weight_is_nan(kernel):
    convolve = jax.jit(optimize_function(lambda image, kernel: lax.conv(image, kernel, (1,), "SAME_LOWER")))
    actual = convolve(np.ones((1, 1, 4), np.float32), np.float32([[kernel]]))
    np.testing.assert_array_equal(actual[0, 0], [np.nan, np.inf, np.inf, np.inf])


def test_a_program_that_calls_back_still_gets_its_convolutions_as_matmuls():
    def convolve(image, kernel):
        return lax.conv(image, kernel, (1, 1), "VALID")

    def call_with_callback(image, kernel):
        jax.debug.callback(lambda _: None, image)
        return convolve(image, kernel)

    args = (draw_normal(2, 3, 6, 6), draw_normal(4, 3, 3, 3))
    assert "stablehlo.convolution" not in jax.jit(optimize_function(call_with_callback)).lower(*args).as_text()
    assert_close(jax.jit(optimize_function(call_with_callback))(*args), convolve(*args), 1e-4)


@with_kernels
def test_there_are_no_kernels_where_they_are_not_known_to_be_safe(monkeypatch):
    weights, x = draw_normal(4, 40), draw_normal(30, 4)
    assert count_kernels(optimize_function(compute_total), weights, x) == 1
    sharded = jax.device_put(x, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows")))
    assert count_kernels(optimize_function(compute_total), weights, sharded) == 0
    assert_close(jax.jit(optimize_function(compute_total))(weights, sharded), compute_total(weights, x))
    assert (
        "small_call"
        not in jax.export.export(jax.jit(optimize_function(compute_total)), platforms=["cpu"])(weights, x).mlir_module()
    )
    for change in (
        lambda patch: patch.setenv("REINFORCE_JAX_KERNELS", "0"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_use_onednn=true"),
        lambda patch: patch.setattr(compiler, "NEWEST_TESTED_JAX", (0, 10, 1)),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert count_kernels(optimize_function(compute_total), weights, x) == 0


@with_kernels
@pytest.mark.slow
def test_without_kernels_the_batch_layout_is_wider_and_the_updates_are_the_same(monkeypatch):
    def train_agent():
        agent = rj.reinforce(
            *make_cart_pole(30), network=nn.Dense(2), optimizer=optax.sgd(0.01), episodes_per_update=70
        )
        return agent.estimator.layout, agent.train(agent.init(KEY), 2)

    narrow, expected = train_agent()
    monkeypatch.setenv("REINFORCE_JAX_KERNELS", "0")
    wide, actual = train_agent()
    assert wide.num_slots == 70 > narrow.num_slots and wide.microbatch_size > narrow.microbatch_size
    assert_close(actual, expected, 1e-4)
