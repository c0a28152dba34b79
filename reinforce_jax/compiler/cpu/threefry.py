"""JAX's default random numbers, bit for bit, as straight-line code on flat arrays.

On a CPU, JAX lowers each hash to a loop over arrays in the keys' shape, whose short last axes XLA does not vectorize.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from reinforce_jax.compiler.cpu.kernel_outlining import is_small
from reinforce_jax.compiler.cpu.noinline_call import call_without_fusion
from reinforce_jax.compiler.cpu.patterns import Pattern, Rule
from reinforce_jax.compiler.supported_primitives import allow_values, get_avals
from reinforce_jax.utils.jax_internals import JaxprEqn

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def _compute_hash(key_high: jax.Array, key_low: jax.Array, counters: jax.Array) -> list[jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the counters `(0, counters)`."""
    key_high, key_low, counters = key_high.ravel(), key_low.ravel(), counters.ravel()
    schedule = key_high, key_low, key_high ^ key_low ^ _PARITY
    left, right = key_high, counters + key_low
    for injection in range(1, 6):
        for shift in _ROTATIONS[(injection - 1) % 2]:
            left = lax.add(left, right)
            rotated = lax.shift_left(right, np.uint32(shift)), lax.shift_right_logical(right, np.uint32(32 - shift))
            right = lax.bitwise_xor(left, lax.bitwise_or(*rotated))
        left, right = left + schedule[injection % 3], right + schedule[(injection + 1) % 3] + np.uint32(injection)
    return [left, right]


def _compute_bits(*words: jax.Array) -> list[jax.Array]:
    return [lax.bitwise_xor(*_compute_hash(*words))]


def _rewrite_hash(eqn: JaxprEqn) -> Callable:
    """`random_fold_in` hashes its second operand. `random_split` and `random_bits` hash 0, 1, 2 and so on."""
    (output,), new_shape = get_avals(eqn.outvars), eqn.params.get("shape", ())
    returns_bits = eqn.primitive.name == "random_bits"

    def hash_counters(keys: jax.Array, counters: jax.Array | None = None) -> jax.Array:
        if counters is None:
            counters = lax.iota(jnp.uint32, math.prod(new_shape)).reshape(new_shape)
        words = jax.random.key_data(keys).reshape(*keys.shape, *[1] * len(new_shape), 2)
        inputs = [jnp.broadcast_to(x, output.shape) for x in (words[..., 0], words[..., 1], counters)]
        hashes = call_without_fusion(_compute_bits if returns_bits else _compute_hash, *inputs)
        hashes = [x.reshape(output.shape) for x in hashes]
        return hashes[0] if returns_bits else jax.random.wrap_key_data(jnp.stack(hashes, -1), impl="threefry2x32")

    return hash_counters


def _is_default_hash(eqn: JaxprEqn) -> bool:
    keys, *counters = get_avals(eqn.invars)
    is_threefry = str(keys.dtype) == "key<fry>" and all(aval.dtype == jnp.uint32 for aval in counters)
    with eqn.ctx.manager:
        return is_threefry and jax.config.values["jax_threefry_partitionable"] and is_small(eqn)


RULES = (
    Rule("threefry", Pattern("random_bits", _is_default_hash, {"bit_width": allow_values(32)}), _rewrite_hash),
    Rule("threefry", Pattern("random_fold_in", _is_default_hash), _rewrite_hash),
    Rule("threefry", Pattern("random_split", _is_default_hash), _rewrite_hash),
)
