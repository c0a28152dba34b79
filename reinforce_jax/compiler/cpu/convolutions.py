"""Convolutions as matmuls (im2col). Inside a loop, XLA's convolutions and their gradients are several times slower."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from reinforce_jax.compiler.cpu.matmul import FLOAT_DTYPES, has_uniform_dtype
from reinforce_jax.compiler.cpu.patterns import Pattern, Rule
from reinforce_jax.compiler.supported_primitives import get_avals
from reinforce_jax.utils.jax_internals import JaxprEqn

_MAX_WINDOW_SIZE = 64  # elements; each one costs a copy of the image
_MAX_PATCHES_SIZE = 2**24  # elements


def is_weight_gradient(eqn: JaxprEqn) -> bool:
    """Whether `eqn` has the layout of the weight gradient of another convolution. This affects only the speed.

    Its kernel is then that convolution's cotangent, its features are that convolution's batch, and its output is small.
    """
    (batch_axis, feature_axis, *_), _, output_axes = eqn.params["dimension_numbers"]
    spatial_size = math.prod(get_avals(eqn.outvars)[0].shape[axis] for axis in output_axes[2:])
    return feature_axis < batch_axis and spatial_size <= _MAX_WINDOW_SIZE


def get_spatial_shapes(eqn: JaxprEqn) -> tuple[list[int], list[int]]:
    """The window shape and the spatial output shape of the forward convolution."""
    _, kernel_axes, output_axes = eqn.params["dimension_numbers"]
    _, kernel, output = get_avals([*eqn.invars, *eqn.outvars])
    shapes = [kernel.shape[axis] for axis in kernel_axes[2:]], [output.shape[axis] for axis in output_axes[2:]]
    return shapes[::-1] if is_weight_gradient(eqn) else shapes


def adapt_convolution(eqn: JaxprEqn, convolve: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable:
    """Adapt `convolve(padded images [N, *spatial, C], kernel)` to the layouts and the padding of `eqn`.

    `convolve` maps weights `[*window, C, F]` to outputs `[N, *spatial, F]`, or the reverse for a weight gradient.
    """
    image_axes, kernel_axes, output_axes = (
        (first, *spatial, second) for first, second, *spatial in eqn.params["dimension_numbers"]
    )
    padding = [(0, 0, 0), *((before, after, 0) for before, after in eqn.params["padding"]), (0, 0, 0)]
    out_feature_axis, *window_axes, in_feature_axis = kernel_axes
    if is_weight_gradient(eqn):
        image_axes = (image_axes[-1], *image_axes[1:-1], image_axes[0])
        kernel_axes = (in_feature_axis, *window_axes, out_feature_axis)
        output_axes = (*output_axes[1:-1], output_axes[0], output_axes[-1])
    else:
        kernel_axes = (*window_axes, in_feature_axis, out_feature_axis)

    def convolve_in_layout(images: jax.Array, kernel: jax.Array) -> jax.Array:
        images = lax.pad(images.transpose(image_axes), jnp.zeros((), images.dtype), padding)
        output = convolve(images, kernel.transpose(kernel_axes))
        return jnp.moveaxis(output, range(output.ndim), output_axes)

    return convolve_in_layout


def convolve_im2col(eqn: JaxprEqn, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """A `convolve` for `adapt_convolution`: the matmul of `kernel` with all patches of `images`."""
    window_shape, output_shape = get_spatial_shapes(eqn)
    steps = eqn.params["rhs_dilation"], eqn.params["window_strides"]
    dilations, strides = steps[::-1] if is_weight_gradient(eqn) else steps
    patches = images
    for axis in reversed(range(len(window_shape))):  # last axis first, so that later copies are of longer segments
        stride, dilation = strides[axis], dilations[axis]
        starts, length = range(0, window_shape[axis] * dilation, dilation), (output_shape[axis] - 1) * stride + 1
        patches = jnp.concatenate([lax.slice_in_dim(patches, i, i + length, stride, axis + 1) for i in starts], -1)
    if not is_weight_gradient(eqn):
        return jnp.dot(patches, kernel.reshape(-1, kernel.shape[-1]), precision=eqn.params["precision"])
    contracted_axes = tuple(range(kernel.ndim - 1))
    gradient = jnp.tensordot(patches, kernel, (contracted_axes, contracted_axes), precision=eqn.params["precision"])
    return gradient.reshape(*window_shape, images.shape[-1], kernel.shape[-1])


def count_patch_elements(eqn: JaxprEqn) -> int:
    (images, _), (batch_axis, feature_axis, *_) = get_avals(eqn.invars), eqn.params["dimension_numbers"].lhs_spec
    window_shape, output_shape = get_spatial_shapes(eqn)
    return images.shape[batch_axis] * images.shape[feature_axis] * math.prod(window_shape + output_shape)


def has_small_patches(eqn: JaxprEqn) -> bool:
    has_small_window = math.prod(get_spatial_shapes(eqn)[0]) <= _MAX_WINDOW_SIZE
    return has_uniform_dtype(eqn, *FLOAT_DTYPES) and has_small_window and count_patch_elements(eqn) <= _MAX_PATCHES_SIZE


def _rewrite_im2col(eqn: JaxprEqn) -> Callable:
    return adapt_convolution(eqn, functools.partial(convolve_im2col, eqn))


IM2COL = Rule("im2col", Pattern("conv_general_dilated", has_small_patches), _rewrite_im2col)
