"""Detection of the JAX backend."""

import jax


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"
