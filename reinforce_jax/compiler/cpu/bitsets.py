"""Loops over the nonzero entries of an array, and the conditions under which they may replace a dense operation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from reinforce_jax.compiler.cpu.decompositions import multiply_by_vectors
from reinforce_jax.compiler.cpu.kernel_outlining import MAX_ARRAY_BYTES
from reinforce_jax.compiler.cpu.noinline_call import call_without_fusion

MIN_ENTRIES_PER_NONZERO = 6  # on denser arrays, a dense matmul is as fast
type FoldCarry = tuple[jax.Array, jax.Array]  # the remaining bits of a word, and the total


def pack_bits(bits: jax.Array, axis: int) -> jax.Array:
    """Pack a boolean matrix along `axis` into 32-bit words, shaped `[other axis, words]`."""
    padding = [(0, -size % 32 * (index == axis)) for index, size in enumerate(bits.shape)]
    bits = jnp.pad(bits, padding).reshape(*bits.shape[:axis], -1, 32, *bits.shape[axis + 1 :])
    positions = lax.broadcasted_iota(jnp.uint32, bits.shape, axis + 1)
    words = lax.reduce_or(bits.astype(jnp.uint32) << positions, (axis + 1,))
    return words if axis else words.T


def get_row(x: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)


def get_entry(matrix: jax.Array, *indices: jax.Array) -> jax.Array:
    return lax.dynamic_slice(matrix, indices, (1, 1), allow_negative_indices=False)[0, 0]


def is_sparse_enough(words: jax.Array, entries: jax.Array) -> jax.Array:
    return lax.population_count(words).sum() <= entries.size // MIN_ENTRIES_PER_NONZERO


def has_finite_sums(matrix: jax.Array) -> jax.Array:
    """Summing is faster than testing each entry. It is a single equation, so for weights it is hoisted out of loops."""
    # XLA turns a one-column matmul into a reduction, and a long reduction into a library call, which no kernel allows.
    if matrix.shape[1] == 1 or matrix.size * matrix.dtype.itemsize > MAX_ARRAY_BYTES:
        return jnp.isfinite(matrix.sum())

    def check_column_sums(matrix: jax.Array) -> jax.Array:
        (sums,) = multiply_by_vectors(matrix, (0,), [jnp.ones(len(matrix), matrix.dtype)])
        return jnp.isfinite(sums).all()

    return call_without_fusion(check_column_sums, matrix)


def fold_set_bits(
    words: jax.Array,
    add_bit: Callable[[jax.Array, jax.Array], jax.Array],
    initial: jax.Array,
    unroll_factors: tuple[int, ...] = (1,),
) -> jax.Array:
    """`total = add_bit(total, position)` for each set bit. Each word gets one loop for each of `unroll_factors`."""

    def add_bits(unroll_factor: int, offset: jax.Array, carry: FoldCarry) -> FoldCarry:
        def add_lowest_bits(carry: FoldCarry) -> FoldCarry:
            word, total = carry
            for _ in range(unroll_factor):
                remaining = word & (word - 1)  # clears the lowest set bit
                position = lax.population_count((word ^ remaining) - 1).astype(jnp.int32)
                word, total = remaining, add_bit(total, offset + position)
            return word, total

        return lax.while_loop(lambda carry: lax.population_count(carry[0]) >= unroll_factor, add_lowest_bits, carry)

    def add_word(index: jax.Array, total: jax.Array) -> jax.Array:
        word = get_row(words, index)
        for unroll_factor in unroll_factors:
            word, total = add_bits(unroll_factor, 32 * index, (word, total))
        return total

    return lax.fori_loop(jnp.int32(0), len(words), add_word, initial)
