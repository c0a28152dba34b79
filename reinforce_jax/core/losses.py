"""The surrogate loss whose gradient is the policy gradient."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from reinforce_jax.core.arrays import cast_to_float, convert_array
from reinforce_jax.utils.validation import check_same_shape


def policy_gradient_loss(log_probs: ArrayLike, advantages: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
    """Compute the REINFORCE loss (Williams 1992), a sum over time and a mean over episodes.

        L = −(1/N)·Σ_i Σ_t log π(a_it | s_it)·A_it

    Args:
        log_probs: log π of the sampled actions, `[T]` for one episode or `[T, N]` for N episodes.
        advantages: A, shaped like `log_probs`. No gradient flows into them.
        mask: shaped like `log_probs`, true on the valid steps. The other steps are ignored, even if they hold NaN.

    Returns:
        The scalar loss. It is float32, or float64 for float64 `log_probs`.

    >>> float(policy_gradient_loss(jnp.array([-1.0, -2.0, -3.0]), jnp.array([3.0, 2.0, 1.0])))
    10.0
    """
    check_same_shape(log_probs=log_probs, advantages=advantages, mask=mask)
    log_probs = cast_to_float(convert_array("log_probs", log_probs, mask=mask))
    advantages = jax.lax.stop_gradient(convert_array("advantages", advantages, log_probs.dtype, mask))
    if mask is not None:
        mask = jnp.asarray(mask, bool)
        log_probs, advantages = jnp.where(mask, log_probs, 0), jnp.where(mask, advantages, 0)
    return -jnp.sum(log_probs * advantages) / math.prod(log_probs.shape[1:])
