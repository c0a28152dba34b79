"""Seeded random programs, and their comparison with JAX run one operation at a time.

A family is a list of generators, which reach some rules' primitives through JAX's public functions. A generator maps a
`Draw` to a function and its arguments. Values are small multiples of 1/4, so most sums are exact in any order.
`python tests/compiler/random_programs.py --minutes 30` draws far more programs than the tests do.
"""

import argparse
import collections
import functools
import itertools
import math
import sys
import time
import warnings
import zlib

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
from jax import lax

from reinforce_jax import compiler
from reinforce_jax.compiler import pipelines
from reinforce_jax.compiler.cpu import patterns
from reinforce_jax.compiler.dispatch import apply_pipeline

# XLA's default, and that of the agent's programs on small observations. conftest.py lowers both.
PRODUCTION_OPTIONS = [{"xla_backend_optimization_level": level, "xla_cpu_prefer_vector_width": 512} for level in (3, 1)]
FLOATS = ["float32"] * 6 + ["bfloat16", "float16"]
NUMBERS = [*FLOATS, "int32", "int32", "uint8", "int8", "complex64"]
MAX_SKIPPED_FRACTION = 0.05  # of a family's programs
REALS = [name for name in NUMBERS if name != "complex64"]


class Draw:
    def __init__(self, *seeds):
        self.random = np.random.default_rng(seeds)
        self.has_nonfinite = self.flip_coin(0.25)

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def flip_coin(self, probability=0.5):
        return bool(self.random.random() < probability)

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def integers(self, low, high, count):
        return tuple(self.integer(low, high) for _ in range(count))

    def size(self):
        return 0 if self.flip_coin(0.02) else self.choose(1, 2, 3, 4, 5, 8, 9, 17, 40, 130)

    def shape(self, min_rank=1, max_rank=3):
        axes = self.permutation(self.integer(min_rank, max_rank))
        return tuple(self.size() if axis < 2 else self.integer(1, 4) for axis in axes)

    def permutation(self, count):
        return tuple(self.random.permutation(count).tolist())

    def axes(self, count):
        return self.permutation(count)[: self.integer(0, count)]

    def array(self, shape, dtype="float32"):
        values = self.random.integers(-6, 7, shape)
        if dtype == "bool":
            return np.asarray(values > 2)
        if dtype == "complex64":
            return np.asarray(values + 1j * self.random.integers(-2, 3, shape), dtype)
        if "float" not in dtype:
            return np.asarray(values).astype(dtype)
        values = np.array(values / 4)
        for _ in range(2 * (self.has_nonfinite and values.size > 0)):
            values.flat[self.random.integers(values.size)] = self.choose(np.nan, np.inf, -np.inf)
        return values.astype(jnp.dtype(dtype))

    def indices(self, shape, size):
        """Indices with duplicates, some out of bounds at either end."""
        dtype = self.choose("int32", "int32", "int32", "int32", "int16", "uint32")
        return np.asarray(self.random.integers(0 if dtype == "uint32" else -size - 1, size + 2, shape), dtype)


def _draw_matmul_options(draw, dtype):
    wider = {"bfloat16": "float32", "float16": "float32", "int8": "int32"}.get(dtype)
    return {"precision": draw.choose(None, "default", "highest"), "preferred_element_type": draw.choose(None, wider)}


def _make_einsum_generator(form):
    def generate(draw):
        dtype = draw.choose(*NUMBERS, "bool")
        sizes = {axis: draw.size() if axis in "abc" else draw.integer(1, 3) for axis in "abcxy"}
        operands = [draw.array([sizes[axis] for axis in side], dtype) for side in form.split("->")[0].split(",")]
        return functools.partial(jnp.einsum, form, **_draw_matmul_options(draw, dtype)), operands

    return generate


def _make_binary_generator(function, left, right):
    def generate(draw):
        sizes = {axis: draw.size() if axis in "abc" else draw.integer(1, 3) for axis in "abcx"}
        dtypes = draw.choose(*NUMBERS), draw.choose("float32", "float32", "bool", "int32")
        return function, [draw.array([sizes[a] for a in side], dtype) for side, dtype in zip((left, right), dtypes)]  # noqa: B905

    return generate


def _generate_dot_general(draw):
    contracted, batch = [draw.size(), draw.integer(1, 3)][: draw.integer(0, 2)], [2] * draw.flip_coin(0.15)
    dtype = draw.choose(*NUMBERS)
    operands, axes = [], []
    for _ in range(2):
        sizes = [*contracted, *batch, *[draw.size(), draw.integer(1, 3)][: draw.integer(0, 2)]]
        order = draw.permutation(len(sizes))
        operands.append(draw.array([sizes[axis] for axis in order], dtype))
        axes.append([order.index(axis) for axis in range(len(contracted) + len(batch))])
    numbers = tuple(side[: len(contracted)] for side in axes), tuple(side[len(contracted) :] for side in axes)
    return functools.partial(lax.dot_general, dimension_numbers=numbers, **_draw_matmul_options(draw, dtype)), operands


PRODUCTS = [
    *map(
        _make_einsum_generator,
        ["ab,bc->ac", "ba,bc->ac", "ab,cb->ca", "ab,ab->", "axb,bc->axc", "axb,axc->bc", "xab,xbc->xac"],
    ),
    _generate_dot_general,
    _generate_dot_general,
    _make_binary_generator(jnp.dot, "axb", "bc"),
    _make_binary_generator(jnp.matmul, "xab", "bc"),
    _make_binary_generator(jnp.inner, "ab", "cb"),
    _make_binary_generator(jnp.vdot, "ab", "ab"),
    _make_binary_generator(jnp.vecdot, "ab", "b"),
    _make_binary_generator(jnp.matvec, "ab", "b"),
    _make_binary_generator(jnp.vecmat, "b", "bc"),
    _make_binary_generator(functools.partial(jnp.tensordot, axes=2), "axb", "xbc"),
    _make_binary_generator(lambda a, b: jnp.linalg.multi_dot([a, b, b.T]), "ab", "bc"),
    _make_binary_generator(lambda a, b: lax.dot(a.astype("float32"), b.astype("float32")), "ab", "bc"),
    _make_binary_generator(lambda a, b: lax.batch_matmul(a.astype("float32"), b.astype("float32")), "xab", "xbc"),
]


def _make_sparse_matmul_generator(cast):
    def generate(draw):
        steps, inputs, features = (
            draw.choose(1, 5, 33, 140, 600),
            draw.choose(128, 150, 400, 4200),
            draw.choose(1, 16, 20, 64),
        )
        bits = draw.random.random((steps, 2, inputs // 2)) < draw.choose(0, 0.01, 0.1, 0.5)
        # With one output, plain jax.jit turns a matmul with booleans into a select, which drops the NaN of 0·inf.
        draw.has_nonfinite = draw.flip_coin() and features > 1

        def apply_layer(bits, weights, cotangents):
            outputs, vjp = jax.vjp(lambda weights: cast(bits) @ weights, weights)
            return outputs, vjp(cotangents)

        return apply_layer, [bits, draw.array((inputs, features)), draw.array((steps, features))]

    return generate


def _flatten_rows(x):
    return x.reshape(len(x), -1)


SPARSE_MATMULS = [
    _make_sparse_matmul_generator(lambda bits: _flatten_rows(bits.astype("float32"))),
    _make_sparse_matmul_generator(lambda bits: _flatten_rows(bits.astype("uint8")).astype("float32")),
    _make_sparse_matmul_generator(lambda bits: _flatten_rows(bits.astype("float32") * 2)),
    _make_sparse_matmul_generator(
        lambda bits: lax.reshape(bits.astype("float32"), _flatten_rows(bits).shape, (0, 2, 1))
    ),
    _make_sparse_matmul_generator(
        lambda bits: jax.nn.one_hot(_flatten_rows(bits).argmax(1), bits[0].size, dtype="float32")
    ),
    _make_sparse_matmul_generator(
        lambda bits: _flatten_rows(compiler.mark_sparse(bits * (jnp.arange(bits.shape[2]) % 5 - 2))).astype("float32")
    ),
    _make_sparse_matmul_generator(
        lambda bits: _flatten_rows(compiler.mark_sparse(bits.at[0, 0, 0].set(True) / 4).at[0, 0, 0].set(jnp.nan))
    ),
    _make_sparse_matmul_generator(
        lambda bits: _flatten_rows(compiler.mark_sparse((bits / 4).at[-1, 1, -1].set(jnp.inf)))
    ),
    _make_sparse_matmul_generator(
        lambda bits: jnp.hstack([_flatten_rows(bits)[:, 3:].astype("float32"), _flatten_rows(bits)[:, :3] - 0.25])
    ),
    _make_sparse_matmul_generator(
        lambda bits: jnp.hstack(
            [_flatten_rows(bits)[:, :2] / 0, _flatten_rows(compiler.mark_sparse(bits[..., 1:] / 2))]
        )
    ),
]


def _make_sparse_conv_generator(cast):
    def generate(draw):
        shape = draw.choose((10, 10), (10, 10), (6, 9), (7, 4), (30,), (4, 5, 4), (1, 30), (24, 1))
        window = np.minimum(shape, draw.choose((3,) * len(shape), draw.integers(1, 4, len(shape)))).tolist()
        channels, filters, steps = draw.choose(1, 3, 4, 10), draw.choose(1, 1, 5, 16), draw.choose(1, 3, 40, 128)
        bits = draw.random.random((steps, *shape, channels)) < draw.choose(0, 0.02, 0.1, 0.1, 0.5)
        padding = draw.choose("VALID", "SAME", [draw.integers(-(side > 1), 2, 2) for side in shape])
        strides = (draw.choose(1, 1, 1, 1, 2),) * len(shape)
        channels_first = draw.flip_coin(0.3)
        space = "HWD"[: len(shape)]
        layout = f"NC{space}" if channels_first else f"N{space}C"

        def apply_layer(bits, weights):
            def convolve(weights):
                numbers = layout, f"{space}IO", layout
                return lax.conv_general_dilated(cast(bits), weights, strides, padding, dimension_numbers=numbers)

            outputs, vjp = jax.vjp(convolve, weights)
            return outputs, vjp(jnp.arange(outputs.size, dtype="float32").reshape(outputs.shape) % 7 - 3)

        return apply_layer, [
            np.moveaxis(bits, -1, 1) if channels_first else bits,
            draw.array((*window, channels, filters)),
        ]

    return generate


SPARSE_CONVOLUTIONS = [
    *[_make_sparse_conv_generator(lambda bits: bits.astype("float32"))] * 3,
    *[_make_sparse_conv_generator(lambda bits: compiler.mark_sparse(bits * (jnp.arange(bits.shape[-1]) % 5 - 2.5)))]
    * 2,
    _make_sparse_conv_generator(lambda bits: compiler.mark_sparse(bits * jnp.int8(3)).astype("float32")),
    _make_sparse_conv_generator(
        lambda bits: compiler.mark_sparse((bits / 4).ravel().at[bits.size // 2].set(jnp.inf)).reshape(bits.shape)
    ),
]


def _generate_convolution(draw):
    rank, dtype = draw.choose(0, 1, 1, 2, 2, 2, 3), draw.choose(*FLOATS, "int32")
    groups, batch_groups = draw.choose(*[(1, 1)] * 8, (2, 1), (1, 2))
    inputs, outputs = draw.integer(1, 4), draw.integer(1, 10) * groups * batch_groups
    image = [draw.integer(1, 3) * batch_groups, inputs * groups, *draw.integers(1, 8, rank)]
    kernel = [outputs, inputs, *draw.integers(1, 3, rank)]
    specs = [draw.permutation(rank + 2) for _ in range(3)]
    arrays = [
        draw.array([sizes[spec.index(axis)] for axis in range(rank + 2)], dtype)
        for sizes, spec in [(image, specs[0]), (kernel, specs[1])]
    ]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=draw.integers(1, 3, rank),
        padding=[draw.integers(-1, 2, 2) for _ in range(rank)],
        lhs_dilation=draw.integers(1, draw.choose(1, 1, 1, 2), rank),
        rhs_dilation=draw.integers(1, 2, rank),
        dimension_numbers=lax.ConvDimensionNumbers(*specs),
        feature_group_count=groups,
        batch_group_count=batch_groups,
        **_draw_matmul_options(draw, dtype),
    )
    return convolve, arrays


def _make_signal_generator(function, rank):
    def generate(draw):
        shapes = draw.integers(5, 90 // rank**3, rank), draw.integers(1, draw.choose(5, 80) if rank == 1 else 5, rank)
        return functools.partial(function, mode=draw.choose("full", "same", "valid")), list(map(draw.array, shapes))

    return generate


def _make_image_generator(function):
    def generate(draw):
        strides, padding = draw.integers(1, 3, 2), draw.choose("SAME", "VALID")
        batch, channels = draw.integers(1, 3, 2)
        shapes = (batch, channels, *draw.integers(1, 7, 2)), (draw.choose(1, 3), channels, *draw.integers(1, 4, 2))
        return lambda x, kernel: function(x, kernel, strides, padding), list(map(draw.array, shapes))

    return generate


CONVOLUTIONS = [
    *[_generate_convolution] * 5,
    _make_signal_generator(jnp.convolve, 1),
    _make_signal_generator(jnp.correlate, 1),
    _make_signal_generator(jax.scipy.signal.convolve2d, 2),
    _make_signal_generator(jax.scipy.signal.correlate, 2),
    _make_image_generator(lax.conv),
    _make_image_generator(functools.partial(lax.conv_transpose, dimension_numbers=("NCHW", "OIHW", "NCHW"))),
    _make_image_generator(lambda x, kernel, *rest: lax.conv_general_dilated_patches(x, kernel.shape[2:], *rest)),
    _make_image_generator(
        lambda x, kernel, strides, _: lax.conv_with_general_padding(x, kernel, strides, [(1, 0)] * 2, None, None)
    ),
    lambda draw: (jnp.polymul, [draw.array(draw.integer(1, 9)), draw.array(draw.integer(1, 9))]),
]


def _make_axes_generator(function, dtypes=(*NUMBERS, "bool")):
    def generate(draw):
        x = draw.array(draw.shape(), draw.choose(*dtypes))
        return functools.partial(function, axis=draw.axes(x.ndim)), [x]

    return generate


def _make_axis_generator(function, dtypes=NUMBERS):
    def generate(draw):
        x = draw.array(draw.shape(), draw.choose(*dtypes))
        return functools.partial(function, axis=draw.integer(0, x.ndim - 1)), [x]

    return generate


REDUCTIONS = [
    _make_axes_generator(jnp.sum),
    _make_axes_generator(lambda x, axis: jnp.sum(x, axis, x.dtype, keepdims=True, initial=1, where=x != 1), NUMBERS),
    _make_axes_generator(jnp.nansum),
    _make_axes_generator(jnp.mean),
    _make_axes_generator(jnp.var, FLOATS),
    _make_axes_generator(jnp.count_nonzero),
    _make_axes_generator(functools.partial(jnp.max, initial=0), (*REALS, "bool")),
    _make_axes_generator(functools.partial(jnp.nanmin, initial=1), REALS),
    _make_axes_generator(lambda x, axis: lax.reduce_sum(x, axis), NUMBERS),
    _make_axes_generator(lambda x, axis: lax.reduce_max(x, axis), (*REALS, "bool")),
    _make_axes_generator(lambda x, axis: lax.reduce_min(x, axis), (*REALS, "bool")),
    _make_axes_generator(lambda x, axis: lax.reduce(x, np.ones((), x.dtype), lax.max, axis), REALS),
    lambda draw: (lambda x: (x.max(0), x.min(0), jnp.ptp(x, 1)), [draw.array((draw.integer(1, 4), 9))]),
    _make_axis_generator(jnp.add.reduce),
    _make_axis_generator(jnp.cumsum, (*NUMBERS, "bool")),
    _make_axis_generator(jnp.nancumsum),
    _make_axis_generator(functools.partial(jnp.cumulative_sum, include_initial=True)),
    _make_axis_generator(functools.partial(lax.cumsum, reverse=True)),
    _make_axis_generator(jnp.add.accumulate),
    _make_axis_generator(lax.cummax, REALS),
]


def _make_sort_generator(function):
    def generate(draw):
        shape = draw.shape()
        axis = draw.integer(0, len(shape) - 1)
        shape = (*shape[:axis], draw.choose(1, 2, 5, 8, 16, 17), *shape[axis + 1 :])
        keys = draw.array(shape, draw.choose("int32", "int32", "uint8", "int8", "uint32", "float32"))
        return functools.partial(function, axis=axis), [keys, draw.array(shape, draw.choose("int32", "uint8", *REALS))]

    return generate


SORTS = [
    _make_sort_generator(lambda keys, _, axis: jnp.sort(keys, axis)),
    _make_sort_generator(lambda keys, _, axis: jnp.argsort(keys, axis)),
    _make_sort_generator(lambda keys, _, axis: jnp.argsort(keys, axis, descending=True)),
    _make_sort_generator(lambda keys, values, axis: lax.sort_key_val(keys, values, axis)),
    _make_sort_generator(lambda keys, values, axis: lax.sort((keys, values), axis, num_keys=2)),
    _make_sort_generator(
        lambda _, values, axis: jax.random.permutation(jax.random.key(0), values, axis, independent=True)
    ),
]


def _make_reshape_generator(function):
    return lambda draw: (lambda x: function(x + x), [draw.array(draw.shape(3, 4), draw.choose(*NUMBERS, "bool"))])


def _make_concatenate_generator(function):
    def generate(draw):
        shape, dtype = draw.shape(3, 4), draw.choose(*NUMBERS, "bool")
        shape = draw.choose(shape, (draw.integer(6, 12), 10, *shape[2:-1], draw.integer(6, 20)))
        other = (*shape[:-1], draw.integer(0, 7))
        return function, [draw.array(shape, dtype), draw.array(other, draw.choose(dtype, dtype, "int8"))]

    return generate


RESHAPES = [
    _make_concatenate_generator(lambda x, y: jnp.concatenate([x[..., 1:], y, x + x], -1)),
    _make_concatenate_generator(lambda x, y: jnp.concatenate([x, x[::-1]], 1)),
    _make_concatenate_generator(lambda x, y: jnp.append(x, y, -1)),
    _make_concatenate_generator(lambda x, y: jnp.block([x, y, x])),
    _make_concatenate_generator(lambda x, y: jnp.dstack([x, x])),
    _make_concatenate_generator(lambda x, y: jnp.roll(x, 2, -1)),
    _make_concatenate_generator(lambda x, y: jnp.pad(x, 2, "wrap") if x.size else x),
    _make_reshape_generator(jnp.ravel),
    _make_reshape_generator(lambda x: jnp.reshape(x.T, (x.size, 1), order="F")),
    _make_reshape_generator(lambda x: lax.reshape(x, (x.size,), (*range(1, x.ndim), 0))),
    _make_reshape_generator(lambda x: lax.collapse(x, 1)),
    _make_reshape_generator(lambda x: jnp.repeat(x, 2, 1)),
]


def _make_update_generator(method):
    """The order of writes is unspecified, so duplicate indices write the same value."""

    def generate(draw):
        x = draw.array(draw.shape(2, 3), draw.choose(*REALS, *["bool"] * 2 * (method == "set")))
        shape = draw.choose((), (1,), (5,), (3, 2))
        rows, columns = draw.indices(shape, x.shape[0]), draw.indices(shape, x.shape[1])
        where = draw.choose(
            lambda i, j: i,
            lambda i, j: (i, j),
            lambda i, j: (slice(None), j),
            lambda i, j: (i, slice(1, None)),
            lambda i, j: (slice(None, None, -2), j, None),
            lambda i, j: (slice(1, None, 2), Ellipsis),
        )
        options = {"mode": draw.choose(None, "drop", "clip", "fill"), "wrap_negative_indices": draw.flip_coin(0.7)}

        def update(x, i, j):
            at = x.at[where(i, j)]
            if method == "apply":
                return at.apply(lambda value: value + value, **options)
            values = at.get(mode="clip", wrap_negative_indices=options["wrap_negative_indices"])
            return getattr(at, method)(~values if x.dtype == bool else values + 1, **options)

        return update, [x, rows, columns]

    return generate


def _make_scatter_generator(scatter):
    def generate(draw):
        numbers = lax.ScatterDimensionNumbers((0, 2), (1,), draw.choose((0, 1), (2, 0), (1,)))
        starts = draw.indices((4, len(numbers.scatter_dims_to_operand_dims)), 5)
        mode, updates = draw.choose("drop", "clip"), draw.array((draw.integer(1, 3), 4, draw.integer(1, 4)))
        if scatter is lax.scatter:
            updates = np.full_like(updates, 7)
        return functools.partial(scatter, dimension_numbers=numbers, mode=mode), [
            draw.array((5, 6, 4)),
            starts,
            updates,
        ]

    return generate


def _make_index_generator(function):
    return lambda draw: (function, [draw.array((7, 3)), draw.indices(7, 6).astype("int32")])


SCATTERS = [
    *map(
        _make_update_generator, ["set", "set", "set", "add", "add", "add", "apply", "apply", "subtract", "min", "max"]
    ),
    *map(_make_scatter_generator, [lax.scatter, lax.scatter_add, lax.scatter_sub]),
    _make_index_generator(lambda x, i: x.at[i].multiply(2)),
    _make_index_generator(
        lambda x, i: lax.scatter_apply(
            x, i[:, None], jnp.negative, lax.ScatterDimensionNumbers((), (0, 1), (0,)), update_shape=(7,)
        )
    ),
    _make_index_generator(lambda x, i: jax.ops.segment_sum(x, i, 4, bucket_size=3)),
    _make_index_generator(lambda x, i: x.at[jnp.sort(i % 7)].add(x, indices_are_sorted=True, mode="promise_in_bounds")),
    _make_index_generator(lambda x, i: x.at[jnp.argsort(i)].set(x, unique_indices=True)),
    _make_index_generator(lambda x, i: (jnp.bincount(i, x[:, 0], length=5), jnp.histogram(i, 3)[0])),
    _make_index_generator(
        lambda x, i: (jnp.nonzero(i > 0, size=5), jnp.unique(i, size=5), jnp.repeat(x, i % 3, 0, total_repeat_length=9))
    ),
    _make_index_generator(
        lambda x, i: (jnp.put(x, i, 2, mode="wrap", inplace=False), jnp.place(i, i > 0, 3, inplace=False))
    ),
    _make_index_generator(lambda x, i: jnp.put_along_axis(x, i[:, None] % 3, 5, 1, inplace=False)),
    _make_index_generator(lambda x, i: (jnp.add.at(x, i, 1, inplace=False), jnp.fill_diagonal(x, 2, inplace=False))),
    _make_index_generator(lambda x, i: jax.vmap(lambda row, at: row.at[at % 4].add(1))(x, i)),
    _make_index_generator(
        lambda x, i: jax.vmap(lambda row, at: lax.dynamic_update_slice(row, row[:2] + 1, [at]))(x, i)
    ),
    _make_index_generator(lambda x, i: jax.grad(lambda x: (jnp.take_along_axis(x, i[:, None] % 3, 1) + x[i]).sum())(x)),
]


def _generate_scan(draw):
    """Lengths and widths are often equal, so that constants, carries and rows cannot be distinguished by shape."""
    length, width = draw.choose(0, 1, 3, 3, 7), draw.choose(1, 3, 3, 12)
    options = {"reverse": draw.flip_coin(), "unroll": draw.choose(1, 1, 2, True)}
    body = draw.choose(
        lambda carry, row, weights: (carry @ weights.T / 8 + row, carry),
        lambda carry, row, weights: (carry, weights),
        lambda carry, row, weights: (row, (row, row, carry[:0], 2.0)),
        lambda carry, row, weights: (weights.sum(0), None),
        lambda carry, row, weights: (carry + weights[0] * 2, jax.random.key(row.argmax())),
        lambda carry, row, weights: lax.scan(lambda total, weight: (total + weight * row, total), carry, weights),
    )

    def scan(weights, start, rows):
        return lax.scan(lambda carry, row: body(carry, row, weights), start, rows, **options)

    return scan, [draw.array((width, width)), draw.array(width), draw.array((length, width))]


def _make_loop_generator(function):
    return lambda draw: (function, [draw.array(draw.shape(2, 2)), np.int32(draw.integer(0, 3))])


LOOPS = [
    *[_generate_scan] * 6,
    _make_loop_generator(lambda x, n: lax.scan(lambda _, row: (None, row * 2), None, x)),
    _make_loop_generator(lambda x, n: lax.scan(lambda total, _: (total + 1, total), 0, length=4)),
    _make_loop_generator(lambda x, n: lax.map(lambda row: row.sum() * n, jnp.concatenate([x, x]))),
    _make_loop_generator(lambda x, n: lax.map(jnp.cumsum, jnp.ones((5, 2)) * n, batch_size=2)),
    _make_loop_generator(lambda x, n: lax.fori_loop(0, 3, lambda i, y: y + x.T.sum(0)[:, None] * i, x)),
    _make_loop_generator(lambda x, n: lax.fori_loop(0, n, lambda i, y: y + (x @ x.T) @ x / 8, x)),
    _make_loop_generator(
        lambda x, n: lax.while_loop(lambda c: c[0] < n * 2, lambda c: (c[0] + 6 // n, -x), (0 * n, x))
    ),
    _make_loop_generator(lambda x, n: lax.switch(n, [lambda x: x.cumsum(0), lambda x: x @ x.T @ x, jnp.negative], x)),
    _make_loop_generator(
        lambda x, n: (jax.nn.relu(x), jax.checkpoint(lambda x: x.sum(0) * 2)(x), jax.jit(lambda x: (x, 1))(x))
    ),
    _make_loop_generator(lambda x, n: jnp.searchsorted(jnp.arange(9.0), jnp.nan_to_num(x))),
]


def _make_random_generator(function):
    def generate(draw):
        batch, shape = draw.choose((), (), (1,), (8,), (5, 3)), draw.choose((), (1,), (2,), (7,), (3, 4), (0,))
        words = draw.random.integers(0, 2**32, (*batch, 2), dtype="uint32")
        is_partitionable = draw.flip_coin(0.85)

        def sample(words):
            with jax.threefry_partitionable(is_partitionable):
                return function(jax.random.wrap_key_data(words), shape)

        return functools.reduce(lambda f, _: jax.vmap(f), batch, sample), [words]

    return generate


RANDOM_NUMBERS = [
    _make_random_generator(jax.random.bits),
    _make_random_generator(functools.partial(jax.random.bits, dtype="uint8")),
    _make_random_generator(jax.random.split),
    _make_random_generator(jax.random.uniform),
    _make_random_generator(lambda key, shape: jax.random.fold_in(key, 2**32 - 1)),
    _make_random_generator(lambda key, shape: jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(-1, 4))),
    _make_random_generator(lambda key, shape: jax.random.fold_in(jax.random.key(3), jax.random.bits(key))),
    _make_random_generator(lambda key, shape: jax.random.randint(key, shape, -3, 1000)),
    _make_random_generator(lambda key, shape: jax.random.categorical(key, jnp.arange(3.0), shape=shape)),
    _make_random_generator(
        lambda key, shape: jax.random.split(jax.random.key(jax.random.bits(key), impl="rbg"), shape)
    ),
]

_STEPS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "select": lambda a, b: jnp.where(a > b, a, -b),
    "mask": lambda a, b: (a > 0) * b,
    "shift": lambda a, b: jnp.roll(a, 1, 1) - b[::-1],
    "reshape": lambda a, b: a.T.reshape(a.shape),
    "pad": lambda a, b: lax.pad(a, b[0, 0], [(1, -1, 0), (-1, 1, 0)]),
    "concatenate": lambda a, b: jnp.concatenate([a[1:], b[:1]]),
    "constant": lambda a, b: a + np.arange(a.size, dtype="float32").reshape(a.shape) % 3,
    "fill": lambda a, b: jnp.full_like(a, 2),
    "sum of rows": lambda a, b: a + b.sum(0),
    "sum of products": lambda a, b: a + (a * b).sum(1, keepdims=True),
    "total": lambda a, b: a - b.sum(),
    "maximum": lambda a, b: a - b.max(1, keepdims=True),
    "minimum": lambda a, b: jnp.minimum(a, b.min(0)),
    "cumsum": lambda a, b: a.cumsum(0),
    "matmul": lambda a, b: a @ (b.T @ b),
    "skinny matmul": lambda a, b: a[:, :2] @ (a[:, :2].T @ b),
    "sort": lambda a, b: jnp.sort(a, 1),
    "gather": lambda a, b: a[b.argmax(1) % len(a)],
    "scatter": lambda a, b: a.at[b.argmin(1)].add(b),
    "write": lambda a, b: lax.dynamic_update_slice(a, b[:1], (b.argmax() % len(a), 0)),
    "integers": lambda a, b: ((a * 4).astype("int32") // 3 ^ b.astype("int32")).astype("float32"),
    "random": lambda a, b: a + jax.random.randint(jax.random.key(b.argmax()), a.shape, 0, 3),
    "loop": lambda a, b: lax.fori_loop(0, 2, lambda _, c: c[::-1] + b * 2, a),
    "scan": lambda a, b: lax.scan(lambda c, row: (row - c + b[0], c), b[-1], a)[1],
    "branch": lambda a, b: lax.cond(b[0, 0] > 0, lambda: a + b, lambda: a - 1),
}


def run_steps(steps, *arrays):
    """Each step makes a new array from two earlier ones. Clipping and rounding keep sums exact."""
    arrays = list(arrays)
    for name, first, second in steps:
        result = _STEPS[name](arrays[first], arrays[second])
        if name not in ("add", "select", "mask", "shift", "reshape", "pad", "concatenate", "constant", "fill", "write"):
            result = jnp.round(jnp.clip(result, -2, 2) * 4) / 4
        arrays.append(result)
    return arrays[-1], arrays[len(arrays) // 2]


def _generate_chain(draw):
    draw.has_nonfinite = False
    shape = draw.choose(1, 2, 3, 8, 33, 70, 260), draw.choose(1, 2, 4, 9, 64, 130, 260)
    steps = [
        (draw.choose(*_STEPS), draw.integer(count - 2, count - 1), draw.integer(0, count - 1)) for count in range(2, 9)
    ]
    return functools.partial(run_steps, steps), [draw.array(shape), draw.array(shape)]


def _make_skinny_generator(function):
    """One dimension of 1 and one long one: XLA turns such matmuls into reductions, and long ones into library calls."""

    def generate(draw):
        draw.has_nonfinite = False
        shape = [1, draw.choose(4096, 9000), draw.choose(1, 2, 12)]
        rows, length, columns = (shape[axis] for axis in draw.permutation(3))
        return function, [draw.array((rows, length)), draw.array((length, columns))]

    return generate


SKINNY_SHAPES = [
    _make_skinny_generator(jnp.matmul),
    _make_skinny_generator(lambda a, b: lax.dot_general(a.T, b.T, (((0,), (1,)), ((), ()))) + 1),
    _make_skinny_generator(lambda a, b: ((a + 1).sum(0), (a * a).sum(1), b.sum(), b.max(0), b.min(1))),
    _make_skinny_generator(lambda a, b: jax.grad(lambda a, b: (a @ b).sum(), (0, 1))(a, b)),
]

FAMILIES = {
    "products": PRODUCTS,
    "sparse matmuls": SPARSE_MATMULS,
    "sparse convolutions": SPARSE_CONVOLUTIONS,
    "convolutions": CONVOLUTIONS,
    "reductions": REDUCTIONS,
    "sorts": SORTS,
    "reshapes": RESHAPES,
    "scatters": SCATTERS,
    "loops": LOOPS,
    "random numbers": RANDOM_NUMBERS,
    "chains": [_generate_chain] * 4,
    "skinny shapes": SKINNY_SHAPES,
}


def generate_program(family, index, seed):
    """A function and its arguments: generator `index` of `family`, sometimes under vmap, in a loop or under vjp."""
    draw = Draw(zlib.crc32(family.encode()), index, seed)
    function, args = FAMILIES[family][index](draw)
    transformation = draw.choose("plain", "plain", "plain", "mapped", "looped", "vjp")
    if transformation == "mapped":
        return jax.vmap(function, (0, *[None] * (len(args) - 1))), [np.stack([args[0], np.flip(args[0])]), *args[1:]]
    if transformation == "looped":
        return lambda *args: lax.map(lambda _: function(*args), np.arange(2)), args
    if transformation == "vjp" and family in ("products", "convolutions") and args[0].dtype == "float32":

        def compute_vjp(first, *rest):
            result, vjp = jax.vjp(lambda first: function(first, *rest), first)
            return result, vjp(jnp.ones_like(result))

        return compute_vjp, args
    return function, args


def _rewrite_padding(eqn):
    """The convolution as it is defined: pad the image with zeros, and then slide the window over that."""
    params, axes = eqn.params, eqn.params["dimension_numbers"].lhs_spec[2:]
    if not np.any(params["padding"]):
        return None

    def convolve(image, kernel):
        widths = dict(zip(axes, params["padding"], strict=True))
        image = lax.pad(image, jnp.zeros((), image.dtype), [(*widths.get(i, (0, 0)), 0) for i in range(image.ndim)])
        image = lax.optimization_barrier(image)  # or XLA would fold the padding back in
        return eqn.primitive.bind(image, kernel, **params | {"padding": ((0, 0),) * len(axes)})

    return convolve


_EXPLICIT_PADDING = patterns.Rule(
    "explicit_padding", patterns.Pattern("conv_general_dilated", lambda eqn: True), _rewrite_padding
)


def make_variants(family, function):
    """`function` as each backend compiles it. The GPU's rules are plain JAX, so they run here too."""
    variants = {"cpu": compiler.optimize_function(function)}
    if family in ("products", "convolutions", "sparse convolutions"):
        variants["cpu without kernels"] = apply_pipeline(pipelines.CPU_WITHOUT_KERNELS, function)
        variants["gpu"] = apply_pipeline(pipelines.GPU, function)
    return variants


def _to_numpy(leaf):
    return np.asarray(jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)


def assert_agree(actual_tree, expected_tree, is_half_precision, name):
    """Assert the same types, the same NaNs and infinities, and the same numbers up to rounding."""
    for actual, expected in zip(jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree), strict=True):
        expected = jnp.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        actual, expected = _to_numpy(actual), _to_numpy(expected)
        if not jnp.issubdtype(expected.dtype, jnp.inexact):
            np.testing.assert_array_equal(actual, expected, name)
            continue
        actual, expected = (x.astype(complex if np.iscomplexobj(x) else float) for x in (actual, expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, 0, scale * (0.05 if is_half_precision else 2e-6), err_msg=name)


def compare_program(family, index, seed, plain=False):
    """Raise if the compiler (or, with `plain`, `jax.jit` alone) changes the results. Return False if it is skipped."""
    function, args = generate_program(family, index, seed)
    # With negative padding, XLA's gradient of a convolution's weights can read memory that was never written.
    explicitly_padded = apply_pipeline([patterns.make_rewrite_pass(_EXPLICIT_PADDING)], function)
    try:
        expected = (explicitly_padded if family == "sparse convolutions" else function)(*map(jnp.asarray, args))
    except TypeError, IndexError:
        if all(x.size for x in args):
            raise
        return False  # JAX itself cannot index an empty axis
    functions = {"plain jit": function} if plain else make_variants(family, function)
    # A GPU's convolutions are not rewritten, so they get the reference's padding.
    if family == "sparse convolutions" and not plain:
        functions["gpu"] = make_variants(family, explicitly_padded)["gpu"]
    lowered = jax.jit(lambda *args: {name: variant(*args) for name, variant in functions.items()}).lower(*args)
    # XLA's default level always, and level 1 for half of the programs.
    levels = PRODUCTION_OPTIONS if (index + seed) % 2 else PRODUCTION_OPTIONS[:1]
    results = [item for level in levels for item in lowered.compile(level)(*args).items()]
    is_finite = all(np.isfinite(x.astype(complex)).all() for x in args)
    is_half_precision = any(x.dtype.name in ("bfloat16", "float16") for x in args)
    for name, actual in results:
        label = f"{name}: generate_program({family!r}, {index}, {seed})"
        try:
            assert_agree(actual, expected, is_half_precision, label)
        except AssertionError:
            if family != "convolutions" or is_finite:
                raise
            # Padding times an infinite weight is NaN by definition. XLA skips it at some shapes, and in some loops.
            assert_agree(actual, explicitly_padded(*map(jnp.asarray, args)), is_half_precision, label)
    return True


def is_skipped_too_often(skip_count, program_count):
    return skip_count > math.ceil(MAX_SKIPPED_FRACTION * program_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--plain", action="store_true", help="test jax.jit without the compiler")
    options = parser.parse_args()
    warnings.filterwarnings("error", "reinforce_jax")
    end, failures = time.monotonic() + 60 * options.minutes, 0
    counts, skip_counts = collections.Counter(), collections.Counter()
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.first_seed)):
        print(f"seed {seed}", flush=True)  # XLA may abort
        for family in options.families:
            for index in range(len(FAMILIES[family])):
                counts[family] += 1
                try:
                    skip_counts[family] += not compare_program(family, index, seed, options.plain)
                except Exception as error:
                    failures += 1
                    print(f"FAILED {family!r}, {index}, {seed}: {' '.join(repr(error).split())[:400]}", flush=True)
        jax.clear_caches()
    print(f"{failures} of {counts.total()} programs failed on JAX {jax.__version__}; skipped: {dict(+skip_counts)}")
    return failures > 0 or any(is_skipped_too_often(skip_counts[family], count) for family, count in counts.items())


if __name__ == "__main__":
    sys.exit(main())
