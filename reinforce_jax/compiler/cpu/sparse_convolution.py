"""Convolutions of sparse images, and their weight gradients, computed one nonzero entry at a time.

Each entry adds its weights to one window of the output, or one window of the cotangent to its weights' gradient. In a
flattened output, a window is one contiguous segment with gaps. XLA vectorizes that, but not the short rows of a window.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reinforce_jax.compiler.cpu import bitsets, convolutions
from reinforce_jax.compiler.cpu.bitsets import get_row
from reinforce_jax.compiler.cpu.noinline_call import force_row_major
from reinforce_jax.compiler.supported_primitives import get_avals
from reinforce_jax.utils.jax_internals import JaxprEqn

# (total, offset of the entry's segment in the padded output, the entry's channel, its value) -> total
type AddEntry = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class _OutputLayout(NamedTuple):
    """The output, padded to the row length of an image, with leading rows for the windows that start before it."""

    window_shape: list[int]
    output_shape: list[int]
    feature_count: int

    @property
    def image_shape(self) -> list[int]:
        return [window + output - 1 for window, output in zip(self.window_shape, self.output_shape, strict=True)]

    @property
    def segment_length(self) -> int:
        """Pixels from the first of a window to its last."""
        return int(np.ravel_multi_index([size - 1 for size in self.window_shape], self.image_shape)) + 1

    @property
    def padding(self) -> list[tuple[int, int]]:
        """Before and after the output, on each axis of `merge_features`."""
        before = [self.window_shape[0], *[0] * (len(self.window_shape) - 1)]
        after = [size - 1 for size in self.window_shape]
        return list(zip(self.merge_features(before), self.merge_features(after), strict=True))

    def merge_features(self, shape: Sequence[int]) -> list[int]:
        """Merge the features into the last spatial axis, so that copies are of long rows."""
        return [*shape[:-1], shape[-1] * self.feature_count]

    def get_segment_offset(self, pixel: jax.Array) -> jax.Array:
        leading_size = self.window_shape[0] * math.prod(self.image_shape[1:])
        return (pixel + (leading_size - (self.segment_length - 1))) * self.feature_count


class _SparseImages(NamedTuple):
    entries: jax.Array  # [images, pixels * channels]
    words: jax.Array  # the bitset of nonzero entries
    channel_count: int

    def fold_entries(self, index: jax.Array, layout: _OutputLayout, add: AddEntry, initial: jax.Array) -> jax.Array:
        def add_bit(total: jax.Array, position: jax.Array) -> jax.Array:
            channel_count = np.int32(self.channel_count)
            pixel, channel = lax.div(position, channel_count), lax.rem(position, channel_count)
            value = jnp.float32(1) if self.entries.dtype == bool else bitsets.get_entry(self.entries, index, position)
            return add(total, layout.get_segment_offset(pixel), channel, value)

        return bitsets.fold_set_bits(get_row(self.words, index), add_bit, initial)


def rewrite_sparse_convolution(eqn: JaxprEqn) -> Callable | None:
    """`eqn` must have no strides or dilation. The returned function accepts the images in any shape and dtype."""
    image_aval, kernel_aval = get_avals(eqn.invars)
    feature_count = kernel_aval.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    layout = _OutputLayout(*convolutions.get_spatial_shapes(eqn), feature_count)
    window_size = math.prod(layout.window_shape)
    if window_size < 4 or math.prod(layout.output_shape) < 16 or layout.segment_length > 4 * window_size:
        return None
    convolve_sparse = _compute_weight_gradient if convolutions.is_weight_gradient(eqn) else _compute_output

    def convolve(padded: jax.Array, kernel: jax.Array) -> jax.Array:
        entries = padded.reshape(len(padded), -1)
        images = _SparseImages(entries, bitsets.pack_bits(entries.astype(bool), 1), padded.shape[-1])
        # Zero times infinity is NaN, which a skipped entry would lose and the gaps of a segment would introduce.
        can_skip = bitsets.is_sparse_enough(images.words, entries)
        can_skip &= bitsets.has_finite_sums(kernel.reshape(-1, feature_count))
        if entries.dtype != bool:
            can_skip &= bitsets.has_finite_sums(entries.astype(kernel.dtype))
        return lax.cond(
            can_skip,
            lambda: convolve_sparse(images, layout, kernel),
            lambda: convolutions.convolve_im2col(eqn, padded.astype(kernel.dtype), kernel),
        )

    convolve_in_layout = convolutions.adapt_convolution(eqn, convolve)
    return lambda images, kernel: convolve_in_layout(images.reshape(image_aval.shape), kernel)


def _compute_output(images: _SparseImages, layout: _OutputLayout, weights: jax.Array) -> jax.Array:
    gaps = [(0, size - 1) for size in layout.output_shape]
    padded_weights = jnp.pad(jnp.moveaxis(weights, -2, 0), [(0, 0), *gaps, (0, 0)])
    flat_weights = padded_weights.reshape(images.channel_count, -1, layout.feature_count)
    segments = force_row_major(flat_weights[:, layout.segment_length - 1 :: -1].reshape(images.channel_count, -1))
    shape = layout.merge_features(layout.output_shape)
    padded_shape = [before + size + after for size, (before, after) in zip(shape, layout.padding, strict=True)]
    start = [before for before, _ in layout.padding]

    def add_entry(total: jax.Array, offset: jax.Array, channel: jax.Array, value: jax.Array) -> jax.Array:
        return _add_segment(total, offset, value * get_row(segments, channel))

    def convolve_image(index: jax.Array) -> jax.Array:
        total = images.fold_entries(index, layout, add_entry, jnp.zeros_like(weights, shape=math.prod(padded_shape)))
        return lax.slice(total.reshape(padded_shape), start, np.add(start, shape).tolist())

    outputs = lax.map(convolve_image, lax.iota(jnp.int32, len(images.entries)))
    return outputs.reshape(-1, *layout.output_shape, layout.feature_count)


def _compute_weight_gradient(images: _SparseImages, layout: _OutputLayout, cotangents: jax.Array) -> jax.Array:
    rows = cotangents.reshape(len(cotangents), *layout.merge_features(layout.output_shape))
    channel_count, length = images.channel_count, layout.segment_length * layout.feature_count

    def add_image(index: jax.Array, total: jax.Array) -> jax.Array:
        cotangent = force_row_major(jnp.pad(get_row(rows, index), layout.padding)).ravel()

        def add_entry(total: jax.Array, offset: jax.Array, channel: jax.Array, value: jax.Array) -> jax.Array:
            return _add_segment(total, channel * length, value * _get_segment(cotangent, offset, length))

        return images.fold_entries(index, layout, add_entry, total)

    total = lax.fori_loop(np.int32(0), len(rows), add_image, jnp.zeros_like(cotangents, shape=channel_count * length))
    segments = total.reshape(channel_count, layout.segment_length, -1)[:, ::-1]
    padded = jnp.pad(segments, [(0, 0), (0, math.prod(layout.image_shape) - layout.segment_length), (0, 0)])
    windows = padded.reshape(channel_count, *layout.image_shape, -1)[:, *map(slice, layout.window_shape)]
    return jnp.moveaxis(windows, 0, -2)


def _get_segment(vector: jax.Array, offset: jax.Array, length: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(vector, offset, length, allow_negative_indices=False)


def _add_segment(vector: jax.Array, offset: jax.Array, segment: jax.Array) -> jax.Array:
    updated = _get_segment(vector, offset, len(segment)) + segment
    return lax.dynamic_update_slice(vector, updated, [offset], allow_negative_indices=False)
