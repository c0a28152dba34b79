"""The `Baseline` interface, which turns returns into advantages. `baselines` holds the built-in ones."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from reinforce_jax.core.arrays import convert_array
from reinforce_jax.core.moments import Moments
from reinforce_jax.core.returns import discounted_returns
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.validation import check_count, check_range, check_same_shape, make_unknown_name_error


class TimeStep(NamedTuple):
    """The argument of a baseline: one time step t of all N episodes. Every array has shape `[N]`.

    Attributes:
        returns: G_t, and 0 where `mask` is false.
        mask: true for the episodes in which step t is valid.
        earned: the undiscounted reward before step t, which is the total once an episode has ended.
            None if the baseline was called without rewards.
        values: V(s_t), or None without a value function.
        totals: the undiscounted reward of the complete episode.
        lengths: the episode's number of valid steps.
        rounding: an estimated bound on the rounding error of `totals`.
        greedy: `earned + returns` of the greedy policy from the same initial state, or None unless requested.
        remaining_returns: the return of the first valid step at or after t, or 0 if there is none.
        is_empty: true for an episode without a valid step. None if no episode can be empty.
    """

    returns: jax.Array
    mask: jax.Array
    earned: jax.Array | None
    values: jax.Array | None
    totals: jax.Array
    lengths: jax.Array
    rounding: jax.Array
    greedy: jax.Array | None
    remaining_returns: jax.Array
    is_empty: jax.Array | None


def make_time_steps(
    mask: jax.Array,
    remaining_returns: jax.Array,
    remaining_rewards: jax.Array | None,
    values: jax.Array | None,
    greedy: jax.Array | None,
    *,
    totals: jax.Array,
    lengths: jax.Array,
    absolute_reward_sums: jax.Array,
    is_empty: jax.Array | None = None,
) -> TimeStep:
    """The `TimeStep`s of consecutive steps, with every field but `is_empty` stacked to `[T, N]`.

    The positional arguments are `[T, N]`, and the keyword arguments `[N]`. `remaining_rewards` is the undiscounted
    reward-to-go, and `absolute_reward_sums` is Σ_t |r_t| of each episode.
    """

    def broadcast_over_time(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array[None], mask.shape)

    # A conservative estimate of the rounding error in a float32 sum of `lengths` terms.
    rounding = (
        2.0**-22 * jnp.sqrt(jnp.maximum(lengths - 1, 0).astype(absolute_reward_sums.dtype)) * absolute_reward_sums
    )
    return TimeStep(
        returns=jnp.where(mask, remaining_returns, 0),
        mask=mask,
        earned=None if remaining_rewards is None else totals[None] - remaining_rewards,
        values=None if values is None else jnp.where(mask, values, 0),
        totals=broadcast_over_time(totals),
        lengths=broadcast_over_time(lengths),
        rounding=broadcast_over_time(rounding),
        greedy=greedy,
        remaining_returns=remaining_returns,
        is_empty=is_empty,
    )


@jax.jit
def _fill_backward(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Replace each masked element of `values` `[T, N]` by that of the next valid step, or by 0 if there is none."""

    def fill_step(next_value: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, is_valid = step
        value = jnp.where(is_valid, value, next_value)
        return value, value

    return jax.lax.scan(fill_step, jnp.zeros_like(values[0]), (values, mask), reverse=True)[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Critic:
    """How a value function V is fitted. Its loss is coef·mean_t (V(s_t) − G_t)².

    Attributes:
        coef: the weight of the value loss.
        network: a separate value network, which maps one observation to a scalar. Default: `networks.Default()`.
        optimizer: the optimiser of that network. Default: the policy's optimiser, with a separate state.
    """

    coef: ArrayLike = 1.0
    network: Any = None
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        check_range("The value loss's coef", self.coef, 0)


_DEFAULT_CRITIC = Critic()


def _predict_zero(step: TimeStep) -> jax.Array:
    return jnp.zeros_like(step.returns)


@dataclasses.dataclass(frozen=True)
class Baseline:
    """A rule that turns returns into advantages. To define a custom baseline, pass `predict`.

        A_t = (G_t − predict(step_t))·weigh(step_t),  then optionally centred and scaled over the batch

    Attributes:
        predict: maps a `TimeStep` to the baseline `[N]`. The gradient is unbiased if element i does not depend on
            the actions of episode i from this step on.
        group_size: the number of consecutive episodes that share an initial state.
        center: subtract the mean advantage over all valid steps of the batch. Biased.
        scale: divide the advantages by their standard deviation. Biased.
        value: the source of `step.values`: "head" for the policy network's second output, "network" for a separate
            network, or None.
        critic: how that value function is fitted.
        weigh: maps a `TimeStep` to factors `[N]` that multiply the advantages. Biased, unless they are constant.
        plays_greedy: also collect a greedy episode from each initial state, for `step.greedy`.
        undiscounted: the baseline reads only episode totals, so an agent rejects a discount below 1.
    """

    predict: Callable[[TimeStep], jax.Array] = _predict_zero
    group_size: int = 1
    center: bool = False
    scale: bool = False
    value: Literal["head", "network"] | None = None
    critic: Critic = _DEFAULT_CRITIC
    weigh: Callable[[TimeStep], jax.Array] | None = None
    plays_greedy: bool = False
    undiscounted: bool = False

    def __post_init__(self) -> None:
        check_count("group_size", self.group_size)
        if self.value not in (None, "head", "network"):
            raise make_unknown_name_error("value function", str(self.value), ["head", "network"])
        if self.value is None and self.critic is not _DEFAULT_CRITIC:
            raise ValueError('critic needs a value function, but value is None. Pass value="head" or value="network".')
        if self.value == "head" and not (self.critic.network is None and self.critic.optimizer is None):
            raise ValueError('With value="head", critic takes no network or optimizer. Pass value="network" for those.')

    @ignore_ambient_mesh
    def __call__(
        self,
        returns: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        values: ArrayLike | None = None,
        rewards: ArrayLike | None = None,
        greedy: ArrayLike | None = None,
    ) -> jax.Array:
        """Compute the advantages of a batch of episodes.

        Args:
            returns: G_t, `[T]` for one episode or `[T, N]` for N episodes.
            mask: shaped like `returns`, true on the valid steps, in any pattern. Empty episodes are ignored.
            values: V(s_t), shaped like `returns`, for a value baseline.
            rewards: r_t, shaped like `returns`, for a baseline that compares episode totals. Without them,
                an episode's total is taken to be its first valid return.
            greedy: the total of the greedy policy from each initial state, `[N]` or `[N / group_size]`, for `greedy()`.

        Returns:
            The advantages, shaped like `returns`, and 0 on masked steps.
        """
        check_same_shape(returns=returns, mask=mask, values=values, rewards=rewards)
        if not (shape := np.shape(returns)):
            raise ValueError("returns is a scalar. Pass an array [T] or [T, N], with time on axis 0.")
        if 0 in shape:
            return jnp.zeros(shape, float)
        is_valid = (jnp.ones(shape, bool) if mask is None else jnp.asarray(mask, bool)).reshape(shape[0], -1)

        def convert_masked(name: str, array: ArrayLike) -> jax.Array:
            return jnp.where(is_valid, convert_array(name, array, float, mask).reshape(is_valid.shape), 0)

        remaining_returns = _fill_backward(convert_masked("returns", returns), is_valid)
        if rewards is None:
            remaining_rewards, totals, absolute_reward_sums = (
                None,
                remaining_returns[0],
                jnp.abs(remaining_returns).max(0),
            )
        else:
            rewards = convert_masked("rewards", rewards)
            remaining_rewards = discounted_returns(rewards, 1.0)
            totals, absolute_reward_sums = remaining_rewards[0], jnp.abs(rewards).sum(0)
        steps = make_time_steps(
            is_valid,
            remaining_returns,
            remaining_rewards,
            None if values is None else convert_masked("values", values),
            None if greedy is None else self._broadcast_greedy_totals(greedy, *is_valid.shape),
            totals=totals,
            lengths=is_valid.sum(0, dtype=jnp.int32),
            absolute_reward_sums=absolute_reward_sums,
            is_empty=~is_valid.any(0),
        )
        advantages = self.compute_raw_advantages(steps)
        return jnp.where(
            is_valid, self.normalize_advantages(advantages, Moments.from_samples(advantages, is_valid, float)), 0
        ).reshape(shape)

    def _broadcast_greedy_totals(self, greedy: ArrayLike, step_count: int, episode_count: int) -> jax.Array:
        totals = jnp.atleast_1d(convert_array("greedy", greedy, float))
        if totals.shape not in ((episode_count,), (episode_count / self.group_size,)):
            raise ValueError(
                f"greedy has shape {list(totals.shape)}. Pass one total for each of the {episode_count} episodes, "
                "or for each group. Axis 0 of returns is time, and axis 1 is the episode."
            )
        return jnp.broadcast_to(jnp.repeat(totals, episode_count // len(totals)), (step_count, episode_count))

    def compute_raw_advantages(self, steps: TimeStep) -> jax.Array:
        """The advantages `[T, N]` of the stacked `steps`, before any centring and scaling."""
        in_axes = (TimeStep._make(None if name == "is_empty" else 0 for name in TimeStep._fields),)
        baseline = jax.vmap(self.predict, in_axes)(steps)
        check_same_shape(returns=steps.returns, baseline=baseline)
        advantages = steps.returns - baseline
        if self.weigh is not None:
            factors = jax.vmap(self.weigh, in_axes)(steps)
            check_same_shape(returns=steps.returns, factors=factors)
            advantages = advantages * factors
        return jnp.where(steps.mask, advantages, 0)

    def normalize_advantages(self, advantages: jax.Array, moments: Moments) -> jax.Array:
        """Centre and scale `advantages` by the `moments` of the full batch. A batch of one step is unchanged."""
        has_multiple_steps = moments.size > 1
        if self.center:
            advantages = advantages - jnp.where(has_multiple_steps, moments.mean, 0)
        if self.scale:
            # Equal advantages have std 0, and need not be 0 themselves: dividing by 1e-8 would amplify them.
            advantages = advantages / jnp.where(moments.std > 0, moments.std + 1e-8, 1)
        return advantages
