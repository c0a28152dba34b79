"""Monte Carlo returns."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from reinforce_jax.core.arrays import cast_to_float, convert_array, zero_masked
from reinforce_jax.utils.validation import check_range, check_same_shape


def discounted_returns(
    rewards: ArrayLike, discount: ArrayLike, mask: ArrayLike | None = None, bootstrap: ArrayLike = 0.0
) -> jax.Array:
    """Compute the discounted return from every step (Sutton and Barto 2018, equation 3.9).

        G_t = r_t + γ_t·G_{t+1},  with G_T = bootstrap

    Args:
        rewards: r_t, `[T]` for one episode or `[T, N]` for N episodes.
        discount: γ in [−1, 1], a scalar or shaped like `rewards`. With −1, two players' returns alternate in sign.
        mask: shaped like `rewards`, true on the valid steps. The other steps are skipped: their rewards and
            discounts, NaN included, affect no value and no gradient.
        bootstrap: the value after an episode's last valid step, a scalar or `[N]`.

    Returns:
        G_t, shaped like `rewards`, and 0 on masked steps. It is float32, or float64 for float64 rewards.

    >>> discounted_returns(jnp.ones(3), 0.5).tolist()
    [1.75, 1.5, 1.0]
    """
    if np.ndim(rewards) == 0:
        raise ValueError("rewards is a scalar. Pass an array [T] or [T, N], with time on axis 0.")
    check_same_shape(rewards=rewards, mask=mask, discount=discount if np.ndim(discount) else None)
    if np.ndim(bootstrap) and np.shape(bootstrap) != np.shape(rewards)[1:]:
        raise ValueError(
            f"bootstrap has shape {list(np.shape(bootstrap))}, and rewards has shape {list(np.shape(rewards))}. "
            "Pass a scalar, or one value per episode."
        )
    if np.ndim(discount) == 0:
        check_range("discount", discount, -1, 1)
    elif not any(isinstance(array, jax.core.Tracer) for array in (discount, mask)):
        check_range("discount", zero_masked(np.asarray(discount), mask), -1, 1)
    return _scan_returns(
        convert_array("rewards", rewards, None if isinstance(rewards, jax.Array) else float, mask),
        jnp.asarray(discount),
        None if mask is None else jnp.asarray(mask, bool),
        convert_array("bootstrap", bootstrap, float),
    )


@jax.jit
def _scan_returns(rewards: jax.Array, discount: jax.Array, mask: jax.Array | None, bootstrap: ArrayLike) -> jax.Array:
    rewards = cast_to_float(rewards)
    discount = discount.astype(rewards.dtype)

    def accumulate_return(next_return: jax.Array, step: tuple) -> tuple[jax.Array, jax.Array]:
        reward, step_discount, is_valid = step
        gamma = discount if step_discount is None else step_discount
        if is_valid is not None:  # a masked step forwards `next_return` unchanged
            reward, gamma = jnp.where(is_valid, reward, 0), jnp.where(is_valid, gamma, 1)
        value = reward + gamma * next_return
        return value, value if is_valid is None else jnp.where(is_valid, value, 0)

    # The initial carry must have the sharding type of the loop body's result.
    template = rewards * discount if mask is None else jnp.where(mask, rewards * discount, 0)
    final_return = jnp.zeros_like(template.sum(0)) + jnp.asarray(bootstrap, rewards.dtype)
    steps = (rewards, discount if discount.ndim else None, mask)
    return jax.lax.scan(accumulate_return, final_return, steps, reverse=True)[1]
