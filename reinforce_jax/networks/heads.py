"""The Gaussian policy head of the built-in networks, for `Box` action spaces."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.core.distributions import Gaussian, SquashedGaussian
from reinforce_jax.core.spaces import Box

_MAX_FINITE_BOUND = 1e30  # many environments declare the largest float in place of infinity


def make_box_distribution(mean: jax.Array, log_std: jax.Array, space: Box, is_squashed: ArrayLike) -> Gaussian:
    """A distribution whose samples are squashed into `space` if `is_squashed`, and otherwise clipped later.

    In both cases, `mean` and `log_std` are relative to the centre of `space`, in units of its half-width.
    """
    low, high = (jnp.broadcast_to(jnp.asarray(x, jnp.float32), space.shape).ravel() for x in (space.low, space.high))
    # Squashing already scales to the bounds, so only bounded elements that are clipped need an affine map.
    is_rescaled = (high - low < _MAX_FINITE_BOUND) & ~jnp.asarray(is_squashed)
    start, end = jnp.where(is_rescaled, low, -1), jnp.where(is_rescaled, high, 1)
    half_width = jnp.where(end > start, (end - start) / 2, 1)
    mean, log_std = (start + end) / 2 + half_width * mean, log_std + jnp.log(half_width)
    if is_squashed is False:
        return Gaussian(mean, log_std)
    low = jnp.where(is_squashed & (low > -_MAX_FINITE_BOUND), low, -jnp.inf)
    high = jnp.where(is_squashed & (high < _MAX_FINITE_BOUND), high, jnp.inf)
    return SquashedGaussian(mean, log_std, low, high)


def check_bounded(space: Box) -> None:
    bounds = (space.low, space.high)
    if any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        return
    with jax.ensure_compile_time_eval():
        if not any(jnp.any(jnp.abs(jnp.asarray(bound, jnp.float32)) < _MAX_FINITE_BOUND) for bound in bounds):
            raise ValueError("squash=True needs an action Box with finite bounds. Bound the Box, or omit squash.")
