"""Each primitive in a generated kernel beside XLA, on seeded inputs that include every special value."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from reinforce_jax.compiler.passes import iterate_equations
from reinforce_jax.compiler.triton.builder import UnsupportedProgramError
from reinforce_jax.compiler.triton.kernel import Kernel
from reinforce_jax.compiler.triton.launch import LaunchConfig
from reinforce_jax.compiler.triton.translator import PRIMITIVES
from reinforce_jax.utils.indexing import gather_rows, update_rows

pytestmark = pytest.mark.kernels
LANE_COUNT = 300  # more than one block, and no multiple of one
INTEGER_DTYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
SPECIAL_FLOATS = [
    0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2.5,
    127.5,
    300,
    -300,
    3e9,
    -3e9,
    2**31,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
GENERATOR = np.random.default_rng(0)


def draw_floats(*shape):
    return GENERATOR.normal(size=(LANE_COUNT, *shape)).astype(np.float32)


def draw_special_floats(*shape):
    ordinary = draw_floats(*shape)
    return np.where(
        GENERATOR.random(ordinary.shape) < 0.6, GENERATOR.choice(SPECIAL_FLOATS, ordinary.shape), ordinary
    ).astype(np.float32)


def draw_integers(dtype):
    limits = np.iinfo(dtype)
    special = np.array([0, 1, -1, 2, -2, 7, -7, limits.bits - 1, limits.bits, 33, limits.min, limits.max]).astype(dtype)
    ordinary = GENERATOR.integers(limits.min, limits.max, LANE_COUNT, dtype)
    return np.where(GENERATOR.random(LANE_COUNT) < 0.8, GENERATOR.choice(special, LANE_COUNT), ordinary)


def draw_indices(*shape):
    return GENERATOR.integers(-7, 8, (LANE_COUNT, *shape), np.int32)


def draw_weights(*shape):
    return (GENERATOR.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)


def draw_keys():
    return GENERATOR.integers(0, 2**32, (LANE_COUNT, 2), np.uint32)


def apply_float_functions(x, y):
    unary = (
        "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2 expm1 floor is_finite "
        "lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt square stop_gradient tan tanh"
    )
    binary = "add atan2 div eq ge gt le lt max min mul ne pow rem sub"
    return (
        {name: getattr(lax, name)(x) for name in unary.split()},
        {name: getattr(lax, name)(x, y) for name in binary.split()},
        [x**power for power in (0, 1, 2, 3, 5, -1, -2)],
        [
            jnp.round(x),
            lax.clamp(-1.0, x, y),
            1 / -x,
            jnp.copy(x),
            x % y,
            lax.nextafter(x + 4, y),
            jnp.pow(x, (y > 0) + 1),
        ],
        [x.astype(dtype) for dtype in (*INTEGER_DTYPES, bool)],
        [
            jax.grad(lambda x: jnp.sum(jnp.tanh(x) + x))(x),
            lax.optimization_barrier(x),
            jax.ad_checkpoint.checkpoint_name(x, "x"),
        ],
    )


def apply_integer_functions(x, y):
    binary = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor lt le gt ge eq ne"
    shifts = "shift_left shift_right_logical shift_right_arithmetic"
    return (
        {name: getattr(lax, name)(x, y) for name in [*binary.split(), *shifts.split()]},
        [-x, ~x, abs(x), lax.sign(x), lax.population_count(x), x // y, x % y, x**3, x // 3, x % 3, x << 3, x >> 3],
        [x.astype(dtype) for dtype in (*INTEGER_DTYPES, bool, "float32")],
    )


def apply_boolean_functions(x, y):
    x, y = x > 0, y > 0
    return (
        x & y,
        x | y,
        x ^ y,
        ~x,
        x == y,
        x < y,
        x >= y,
        lax.max(x, y),
        lax.min(x, y),
        x + 1,
        x * 1.5,
        jnp.where(x, y, ~y),
    )


def move_elements(x):
    return (
        [x.T, x[::-1, 1::2], lax.slice(x, (0, 1), (3, 4), (2, 2)), x.reshape(2, 6), lax.reshape(x, (12,), (1, 0))],
        [jnp.concatenate([x, x[:1]]), jnp.stack([x, -x], 1), jnp.unstack(x), jnp.split(x, [1], 1), lax.tile(x, (1, 2))],
        [jnp.broadcast_to(x[:, None], (3, 2, 4)), x[:1].squeeze(0), x + jnp.arange(4.0), x[:0].sum(), jnp.eye(3) @ x],
        [lax.pad(x, 7.0, ((1, -1, 0), (-1, 2, 1))), lax.bitcast_convert_type(x, jnp.uint32)],
    )


def reduce_elements(x):
    functions = (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)
    return (
        [function(jnp.clip(x, -9, 9), axis) for function in functions for axis in (0, 1, None)],
        [(x > 0).any(0), (x > 0).all(1), (x > 0).sum(), jnp.argmax(x > 0), lax.cummax(x, 1), lax.cummin(x, 0, True)],
        [lax.cumsum(jnp.clip(x, -9, 9), 1, True), lax.cumprod(jnp.clip(x, -9, 9), 0)],
    )


def sort_elements(x, y):
    table = jnp.array([-1.0, 0, 0, 2.5])
    return (
        [jnp.sort(x, 0), jnp.argsort(x, 1), jnp.argsort(x[0] > 0), jnp.sort(x[0, :1]), lax.top_k(jnp.nan_to_num(x), 2)],
        [jnp.searchsorted(table, y, side) for side in ("left", "right")],
    )


def read_indices(table, x, index):
    def read_array(array):
        return (
            [array.at[index[0]].get(mode=mode) for mode in ("clip", "fill")],
            [array[index[0], index[1]], array[index], array[:, index[:2]], array[np.array([2, 0])]],
            [lax.dynamic_slice(array, index[:2], (2, 2)), array.at[index, 1].get(mode="fill", fill_value=5)],
            [
                jnp.take_along_axis(array, jnp.tile(index[:1], len(array))[:, None], 1),
                array[index[0].astype(jnp.uint32)],
            ],
        )

    return [read_array(array) for array in (x, table, jnp.asarray(np.arange(20).reshape(4, 5)), table[:3, :2] > 0)]


def write_indices(x, index, y):
    methods = ("add", "subtract", "multiply", "min", "max")
    return (
        [x.at[index[0], index[1]].set(y, mode=mode) for mode in ("drop", "clip")],
        [getattr(x.at[index, 1], method)(y + jnp.arange(3)) for method in methods],
        [x.at[index[0]].set(y), x.at[:, index[0]].add(x[:, 0]), x.at[1, 1:3].set(y), jnp.roll(x, index[0], 1)],
        [lax.dynamic_update_slice(x, -x[:2, :2], index[:2]), jax.vmap(lambda row, i: row.at[i].set(y))(x, index)],
    )


def run_control_flow(x, count):
    def decay(x):  # it would never end for x ≤ 0, where its branch is not taken
        return lax.while_loop(lambda value: (value < 3) & (value != jnp.inf), lambda value: value * 2, x)

    def run_cell(state, number):
        return (state[1], jnp.sin(state[0]) + number), state[0] * number

    return (
        lax.switch(count, [jnp.sin, jnp.cos, lambda x: 2 * x], x),
        lax.cond(x[0] > 0, lambda: decay(jnp.where(x[0] > 0, x[0], 1)), lambda: x[1]),
        lax.fori_loop(0, count, lambda i, total: lax.fori_loop(0, i, lambda j, inner: inner + x[j], total), 0.0),
        [lax.scan(run_cell, (x[0], x[1]), x, reverse=reverse) for reverse in (False, True)],
        lax.scan(lambda value, _: (lax.fori_loop(0, 40, lambda i, v: 0.5 * v + i, value),) * 2, x[0], length=6),
        lax.select_n(jnp.clip(count, 0, 2), x[0], x[1], x[2]),
        jax.checkpoint(jnp.sin)(x),
        jax.nn.relu(x),
        jax.custom_batching.sequential_vmap(jnp.cos)(x),
    )


def draw_random_numbers(data, x):
    key = random.wrap_key_data(data)
    probabilities = jax.nn.softmax(x)
    return (
        [random.key_data(random.split(key, (2, 2))[(x[0] > 0) * 1]), random.key_data(random.fold_in(key, data[0]))],
        [
            random.key_data(random.key(data[0].astype(jnp.int32))),
            random.bits(data, (2,)),
            random.bits(key, (2,), jnp.uint8),
        ],
        [random.uniform(key, (2,)), random.normal(key), random.randint(key, (), -5, 9), random.bernoulli(key, 0.3)],
        [
            random.categorical(key, x),
            random.choice(key, 3, p=probabilities),
            random.choice(key, 3, (2,), False, probabilities),
        ],
        [random.permutation(key, 5), random.truncated_normal(key, -1, 1), random.exponential(key), random.laplace(key)],
        [random.poisson(key, 12 * probabilities[0] + 5), random.beta(key, 2.0, 0.7), random.binomial(key, 6, 0.3)],
    )


def multiply_matrices(weights, x, wide):
    first, second, last, bias, small = weights
    hidden = jnp.tanh(x @ first + bias)
    normalized = (hidden - hidden.mean()) * lax.rsqrt(hidden.var() + 1e-3)
    return (
        [hidden, nn.gelu(normalized @ second), (hidden @ second) @ last, second @ (hidden @ second), first @ hidden],
        [
            jnp.concatenate([x, hidden[3:]]) @ second,
            jnp.stack([x, -x]) @ first,
            first.T @ jnp.stack([x, -x], 1),
            wide @ last,
        ],
        [
            x @ small,
            jnp.outer(x, wide[:4]),
            hidden @ hidden,
            hidden.max(),
            hidden.argmax(),
            (x > 0).astype(int) @ jnp.arange(3),
        ],
        [jnp.einsum("ij,ij->i", wide.reshape(4, 5), wide.reshape(4, 5)), hidden @ (2 * second + 1), hidden @ bias],
        lax.fori_loop(0, (x > 0).sum(), lambda _, h: jnp.tanh(h @ second @ second.T), jnp.ones(70)),
    )


WEIGHTS = [draw_weights(*shape) for shape in ((3, 70), (70, 20), (20, 2), (70,), (3, 2))]
# A function, the arguments that all lanes share, and those with a row for each lane.
CASES = {
    "floats": (apply_float_functions, [], [draw_special_floats(), draw_special_floats()]),
    **{dtype: (apply_integer_functions, [], [draw_integers(dtype), draw_integers(dtype)]) for dtype in INTEGER_DTYPES},
    "booleans": (apply_boolean_functions, [], [draw_floats(), draw_floats()]),
    "structure": (move_elements, [], [draw_floats(3, 4)]),
    "reductions": (reduce_elements, [], [draw_special_floats(2, 3)]),
    "sorting": (sort_elements, [], [draw_special_floats(4, 5), draw_special_floats()]),
    "gathers": (read_indices, [draw_weights(5, 4)], [draw_floats(3, 4), draw_indices(3)]),
    "scatters": (write_indices, [], [draw_floats(3, 4), draw_indices(3), draw_floats()]),
    "wide gathers": (read_indices, [draw_weights(5, 70)], [draw_floats(3, 10), draw_indices(3)]),
    "wide scatters": (write_indices, [], [draw_floats(3, 30), draw_indices(3), draw_floats()]),
    "wide integers": (
        apply_integer_functions,
        [],
        [np.stack([draw_integers("int8") for _ in range(9)], 1) for _ in "xy"],
    ),
    "wide floats": (apply_float_functions, [], [draw_special_floats(9), draw_special_floats(9)]),
    "wide booleans": (apply_boolean_functions, [], [draw_floats(9), draw_floats(9)]),
    "control flow": (run_control_flow, [], [draw_floats(3), draw_indices()]),
    "random": (draw_random_numbers, [], [draw_keys(), draw_floats(3)]),
    "products": (multiply_matrices, [WEIGHTS], [draw_floats(3), draw_floats(20)]),
}


def select_config(lane_count, worker_count=1):
    return LaunchConfig(32, 2, worker_count)


def map_in_kernel(function, *arrays):
    def run_lane(index, buffers, sums):
        results = jax.tree.map(lambda result: jnp.asarray(result)[None], function(*gather_rows(arrays, index.lane)))
        return update_rows(buffers, results, jnp.int32(0)), sums

    shapes = jax.eval_shape(jax.vmap(function), *[array[:1] for array in arrays])
    return jax.tree.map(lambda rows: rows[0], Kernel("test", len(arrays[0]), select_config, shapes).run(run_lane)[0])


def assert_matches(actual, expected, tolerance=3e-5):
    for (path, first), second in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert first.dtype == second.dtype
        margin = tolerance * (first.dtype == np.float32)
        np.testing.assert_allclose(np.float64(first), second, margin, margin, err_msg=jax.tree_util.keystr(path))


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_the_results_of_xla(name):
    function, shared, arrays = CASES[name]
    actual = jax.jit(lambda shared, arrays: map_in_kernel(functools.partial(function, *shared), *arrays))(
        shared, arrays
    )
    expected = jax.jit(lambda shared, arrays: lax.map(lambda row: function(*shared, *row), arrays))(shared, arrays)
    assert_matches(actual, expected)


def test_the_cases_hold_every_supported_primitive():
    programs = [jax.make_jaxpr(f)(*shared, *(array[0] for array in arrays)) for f, shared, arrays in CASES.values()]
    used = {equation.primitive.name for program in programs for equation in iterate_equations(program)}
    # These only wrap a body or mark a type, and share their rule with `jit` or `copy`.
    assert PRIMITIVES - used == {"closed_call", "custom_vjp_call", "eval_jaxpr", "pvary", "deferred_cpu_passes"}


@pytest.mark.parametrize("worker_count", [1, 3])
def test_gradients_are_summed_over_lanes_and_workers(worker_count):
    counts, x = np.abs(draw_indices()), draw_floats(7, 3)
    x = np.where(np.arange(7)[:, None] < counts[:, None, None], x, np.nan)

    def compute_loss(weights, x):
        first, second, last, bias, _unused = weights
        hidden = jnp.tanh(x @ first + bias)
        return jnp.sum(jnp.sin((hidden @ second + jnp.cos(hidden) @ second) @ last))

    @jax.jit
    def sum_in_kernel(weights, x, counts):
        def run_lane(index, buffers, sums):
            def add_term(carry):
                is_active = carry[0] < counts[index.lane]
                row = jnp.where(is_active, x[index.lane, carry[0]], 0)
                terms = jax.value_and_grad(lambda weights: jnp.where(is_active, compute_loss(weights, row), 0))(weights)
                return carry[0] + index.worker_count, jax.tree.map(jnp.add, carry[1], terms)

            return buffers, lax.while_loop(lambda carry: carry[0] < counts[index.lane], add_term, (index.worker, sums))[
                1
            ]

        shapes = jax.eval_shape(lambda: (jnp.float32(0), weights))
        config = functools.partial(select_config, worker_count=worker_count)
        return Kernel("test", LANE_COUNT, config, sums=shapes).run(run_lane)[1]

    valid = x[~np.isnan(x[..., 0])]
    expected = jax.value_and_grad(lambda weights: jax.vmap(compute_loss, (None, 0))(weights, valid).sum())(WEIGHTS)
    assert_matches(sum_in_kernel(WEIGHTS, x, counts), expected, 1e-3)


def test_nested_vmaps_are_one_launch():
    x, scales, offsets = draw_floats(2), np.float32([1, 2, 3]), draw_weights(2, 2)

    def transform(scale, offset):
        return map_in_kernel(lambda row: scale * row + offset, jnp.asarray(x))

    mapped = jax.jit(jax.vmap(jax.vmap(transform, (0, None)), (None, 0)))
    assert_matches(mapped(scales, offsets), scales[:, None, None] * x + offsets[:, None, None])
    names = [equation.primitive.name for equation in iterate_equations(mapped.trace(scales, offsets).jaxpr)]
    assert names.count("pure_callback") + names.count("triton_kernel_call") == 1 and "scan" not in names


def test_tf32_operands_are_rounded_to_the_nearest_and_keep_nan():
    x = np.abs(draw_floats(16)) + 1
    x[0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)  # a GPU's NaN, which a rounding increment would overflow
    with jax.default_matmul_precision("tensorfloat32"):
        actual = jax.jit(lambda x, weights: map_in_kernel(lambda row: row @ weights, x))(
            x, np.eye(16, dtype=np.float32)
        )
    assert np.isnan(actual[0]).all() and 2**-13 < np.abs(actual[1:] / x[1:] - 1).max() <= 2**-11


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: jnp.fft.fft(x).real, "dtype complex64|primitive fft"),
        (lambda x: jnp.linalg.cholesky(jnp.outer(x, x)), "primitive cholesky"),
        (lambda x: x.at[0].apply(jnp.sin), "primitive scatter is not supported with these parameters"),
        (lambda x: (jax.debug.print("{}", x), x)[1], "primitive debug_print has a side effect"),
        (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "dtype bfloat16"),
        (lambda x: random.uniform(random.key((x[0] > 0) * 1, impl="rbg")), "dtype key<rbg>"),
        (lambda x: (x[0] * jnp.arange(5000.0)).sum(), r"shape \[5000\].* 4,096 elements"),
    ],
)
def test_what_is_not_supported_is_named(function, cause):
    with pytest.raises(UnsupportedProgramError, match=cause):
        jax.eval_shape(functools.partial(map_in_kernel, function), draw_floats(3))
