"""Mergeable means and standard deviations. Values are rescaled before they are squared, to prevent overflow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike


class Moments(NamedTuple):
    """The count, mean and sample standard deviation (divisor n − 1) of samples of shape `[...]`."""

    size: jax.Array  # []
    mean: jax.Array  # [...]
    std: jax.Array  # [...]

    @staticmethod
    def empty(shape: tuple[int, ...] = ()) -> Moments:
        return Moments(jnp.zeros((), jnp.float32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    @staticmethod
    def from_samples(samples: jax.Array, mask: jax.Array, dtype: DTypeLike = jnp.float32) -> Moments:
        """The moments of `samples[mask]`, where `mask` covers the leading axes."""
        samples = samples.reshape(mask.size, *samples.shape[mask.ndim :]).astype(dtype)
        count = jnp.sum(mask, dtype=dtype)
        mask = mask.reshape(-1, *[1] * (samples.ndim - 1))
        # Averaging offsets from the maximum makes the mean of equal samples exact.
        maximum = jnp.where(count > 0, jnp.max(jnp.where(mask, samples, -jnp.inf), 0, keepdims=True), 0)
        offsets = jnp.where(mask, jax.lax.stop_gradient(maximum) - samples, 0)
        mean_offset = (offsets * (1 / jnp.maximum(count, 1))).sum(0, keepdims=True)
        scale = _make_scale(mean_offset)  # no deviation exceeds count·scale
        sum_of_squares = jnp.square(jnp.where(mask, offsets - mean_offset, 0) * (1 / scale)).sum(0)
        mean = (jax.lax.stop_gradient(maximum) - mean_offset)[0]
        return Moments(count, mean, scale[0] * compute_std(sum_of_squares, count))

    def merge(self, other: Moments) -> Moments:
        """The moments of the union of both sets of samples (Chan, Golub and LeVeque 1979)."""
        count = self.size + other.size
        other_fraction = other.size / jnp.maximum(count, 1)
        mean_difference = other.mean - self.mean
        between_std = jnp.abs(mean_difference) * jnp.sqrt(other_fraction * jnp.minimum(self.size, 1))
        scale = _make_scale(jnp.maximum(jnp.maximum(self.std, other.std), between_std))
        sum_of_squares = self.size * jnp.square(between_std / scale)
        for moments in (self, other):
            sum_of_squares += jnp.maximum(moments.size - 1, 0) * jnp.square(moments.std / scale)
        return Moments(count, self.mean + mean_difference * other_fraction, scale * compute_std(sum_of_squares, count))

    def merge_across_devices(self, axis_name: str | None) -> Moments:
        """Merge the moments of all devices on the mesh axis `axis_name`. None means a single device."""
        if axis_name is None:
            return self
        shards = jax.lax.all_gather(self, axis_name)
        return jax.lax.scan(lambda total, shard: (total.merge(shard), None), Moments.empty(self.mean.shape), shards)[0]


def _make_scale(magnitude: jax.Array) -> jax.Array:
    """`magnitude` as a constant, clipped so that it and its reciprocal are normal float32 numbers."""
    return jax.lax.stop_gradient(jnp.clip(magnitude, 1e-37, 1e37))


def compute_std(sum_of_squares: jax.Array, count: ArrayLike) -> jax.Array:
    """The sample standard deviation from the sum of squared deviations, with a finite gradient at 0."""
    is_zero = sum_of_squares == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, sum_of_squares) / jnp.maximum(count - 1, 1)))


def merge_named_moments(first: dict[str, Moments], second: dict[str, Moments]) -> dict[str, Moments]:
    return {name: moments.merge(second[name]) for name, moments in first.items()}


def normalize_observation(observation: jax.Array, moments: Moments) -> jax.Array:
    """(x − mean) / std, clipped to ±10. An element whose std is 0 is only centred."""
    std = moments.std
    return jnp.clip((observation.astype(jnp.float32) - moments.mean) / jnp.where(std > 0, std, 1), -10, 10)
