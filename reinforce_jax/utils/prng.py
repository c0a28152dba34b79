"""PRNG keys. The library uses Threefry keys whatever the caller's implementation, and stores them as raw data."""

import jax
import jax.numpy as jnp


def wrap_threefry_key(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def derive_threefry_key(key: jax.Array) -> jax.Array:
    """Derive a Threefry key from a key of any implementation."""
    return wrap_threefry_key(jax.random.bits(key, (2,), jnp.uint32))


def make_abstract_key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(wrap_threefry_key, jax.ShapeDtypeStruct((2,), jnp.uint32))
