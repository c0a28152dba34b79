"""The built-in baselines. Pass one to an agent, or call it on returns `[T, N]` to get advantages `[T, N]`.

In the formulas, i and j index episodes, t is the time step, G is the discounted return, and A is the advantage.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from reinforce_jax.core.baseline_types import Baseline, Critic, TimeStep
from reinforce_jax.core.moments import compute_std
from reinforce_jax.utils.validation import check_complete_groups, check_count

__all__ = ["Baseline", "Critic", "TimeStep", "best_of", "greedy", "leave_one_out", "standardize", "value", "value_head"]


def leave_one_out(group_size: int | None = None, *, whole_episode: bool = False, scale: bool = False) -> Baseline:
    """Subtract the mean return of the other episodes at the same time step. Unbiased.

        A_it = G_it − mean_{j≠i} G_jt

    G_jt is 0 after episode j has ended. On a masked step before that, it is the return of j's next valid step.

    Args:
        group_size: compare within groups of this many episodes, which share an initial state. Default: the batch.
        whole_episode: use C + G, where C is the reward before step t, in place of G (Kool et al. 2019). At γ = 1, every
            advantage is then the episode's total minus the mean total of the others. This suits problems in which
            a reward collected now is unavailable later, such as routing.
        scale: divide by the standard deviation of the advantages. Biased.

    Returns:
        A `Baseline`. With `whole_episode`, a direct call needs `rewards=`.

    >>> leave_one_out()(jnp.array([[1.0, 2.0, 6.0]])).tolist()
    [[-3.0, -1.5, 4.5]]
    """
    if group_size is not None:
        check_count("group_size", group_size, minimum=2)

    def predict(step: TimeStep) -> jax.Array:
        size = group_size or len(step.returns)
        if not whole_episode:
            deviations, count = _center_groups(step, step.remaining_returns, size)
        elif step.earned is not None:
            deviations, count = _center_groups(step, step.earned + step.remaining_returns, size, step.rounding)
        else:
            raise ValueError("leave_one_out(whole_episode=True) needs the rewards. Pass rewards=.")
        other_count = size - 1 if step.is_empty is None else jnp.maximum(count - 1, 1)
        return _convert_to_baseline(step, deviations * (count / other_count))

    return Baseline(predict, group_size=group_size or 1, scale=scale)


def standardize(group_size: int | None = None, *, by_length: bool = False) -> Baseline:
    """Standardise the returns over the batch, or the episodes' total rewards R within each group. Biased.

        A_it = (G_it − mean G) / (std G + 1e-8)    over all valid steps of the batch
        A_it = (R_i − mean R) / (std R + 1e-8)     over the group of episode i, with `group_size`

    Args:
        group_size: the number of episodes in a group, which share an initial state.
        by_length: with groups, also divide by the episode's length, as GRPO does (Shao et al. 2024).

    Returns:
        A `Baseline`. With groups, an agent requires γ = 1.
    """
    if group_size is None:
        if by_length:
            raise ValueError("by_length=True applies only to groups, but group_size is None. Pass a group_size.")
        return Baseline(center=True, scale=True)
    check_count("group_size", group_size, minimum=2)

    def predict(step: TimeStep) -> jax.Array:
        deviations, _ = _center_groups(step, step.totals, group_size, step.rounding)
        return _convert_to_baseline(step, deviations)

    def compute_weights(step: TimeStep) -> jax.Array:
        deviations, count = _center_groups(step, step.totals, group_size)
        std = compute_std(jnp.square(deviations).sum(1, keepdims=True), count)
        divisor = jnp.repeat(jnp.where(count > 1, std + 1e-8, 1), group_size)
        return 1 / (divisor * jnp.maximum(step.lengths, 1).astype(divisor.dtype) if by_length else divisor)

    return Baseline(predict, group_size=group_size, weigh=compute_weights, undiscounted=True)


def greedy(group_size: int = 1, *, scale: bool = False) -> Baseline:
    """Subtract the total reward R of the greedy policy from the same initial state (Rennie et al. 2017). Unbiased.

        A_it = R_i − R_greedy

    With γ below 1, each R is the undiscounted reward before step t plus the discounted return G_t.

    Args:
        group_size: the number of episodes that share an initial state and one greedy episode.
        scale: divide by the standard deviation of the advantages. Biased.

    Returns:
        A `Baseline`. A direct call needs `greedy=`.
    """

    def predict(step: TimeStep) -> jax.Array:
        if step.greedy is None:
            raise ValueError("greedy() needs the total of the greedy policy from each initial state. Pass greedy=.")
        differences = (step.totals if step.earned is None else step.earned + step.returns) - step.greedy
        return _convert_to_baseline(step, _zero_ties(differences, jnp.abs(differences) <= step.rounding))

    return Baseline(predict, group_size=group_size, scale=scale, plays_greedy=True)


def best_of(group_size: int, *, scale: bool = False) -> Baseline:
    """Credit only the best episode of each group, by its margin in total reward R (Grinsztajn et al. 2023).

        A_it = K·(max_j R_j − max_{j≠i} R_j)

    This is an unbiased gradient of the expected maximum of R over K episodes.

    Args:
        group_size: K, the number of episodes that share an initial state.
        scale: divide by the standard deviation of the advantages. Biased.

    Returns:
        A `Baseline`. An agent requires γ = 1.

    >>> best_of(3)(jnp.array([[1.0, 2.0, 6.0]])).tolist()
    [[0.0, 0.0, 12.0]]
    """
    check_count("group_size", group_size, minimum=2)

    def predict(step: TimeStep) -> jax.Array:
        totals = _split_groups(step.totals, group_size)
        is_member = jnp.ones_like(totals, bool) if step.is_empty is None else ~_split_groups(step.is_empty, group_size)
        is_best = jax.nn.one_hot(jnp.argmax(jnp.where(is_member, totals, -jnp.inf), 1), group_size, dtype=bool)
        is_other = is_member & ~is_best
        second_best = jnp.where(is_other, totals, -jnp.inf).max(1, keepdims=True)
        margin = totals - jnp.where(is_other.any(1, keepdims=True), second_best, 0)
        is_tied = jnp.abs(margin) <= _split_groups(step.rounding, group_size)
        return _convert_to_baseline(step, jnp.where(is_best & ~is_tied, group_size * margin, 0))

    return Baseline(predict, group_size=group_size, scale=scale, undiscounted=True)


def value(
    network: Any = None, optimizer: optax.GradientTransformation | None = None, *, scale: bool = False
) -> Baseline:
    """Subtract a separate value network V, which is fitted to G by the mean squared error. Unbiased.

        A_t = G_t − V(s_t)

    Args:
        network: maps one observation to a scalar. Default: `networks.Default()`.
        optimizer: the optimiser of `network`. Default: the policy's optimiser, with a separate state.
        scale: divide by the standard deviation of the advantages. Biased.

    Returns:
        A `Baseline`. A direct call needs `values=`.
    """
    return Baseline(_get_values, scale=scale, value="network", critic=Critic(network=network, optimizer=optimizer))


def value_head(coef: ArrayLike = 1.0, *, scale: bool = False) -> Baseline:
    """Subtract the second output V of a policy network that returns `(policy, value)`. Unbiased.

        A_t = G_t − V(s_t)

    Args:
        coef: the weight of the value loss, which is the mean squared error between V and G.
        scale: divide by the standard deviation of the advantages. Biased.

    Returns:
        A `Baseline`. A direct call needs `values=`.
    """
    return Baseline(_get_values, scale=scale, value="head", critic=Critic(coef))


def _get_values(step: TimeStep) -> jax.Array:
    if step.values is None:
        raise ValueError("A value baseline needs V(s) for every step. Pass values=.")
    return step.values


def _split_groups(array: jax.Array, group_size: int) -> jax.Array:
    if len(array) == 1:
        raise ValueError(
            "leave_one_out and the group baselines compare at least 2 episodes, but got 1. In arrays axis 0 is time, "
            "so for one reward per episode pass rewards[None]. In an agent, increase episodes_per_update."
        )
    check_complete_groups(len(array), group_size)
    return array.reshape(-1, group_size)


def _center_groups(
    step: TimeStep, scores: jax.Array, group_size: int, rounding: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | int]:
    """`scores` `[N]` minus their group's mean as `[groups, group_size]`, and each group's count of non-empty episodes.

    The only non-empty episode of a group keeps its score, so its baseline is 0. A group whose scores differ by no more
    than `rounding` gets exactly 0.
    """
    scores = _split_groups(scores, group_size)
    # Averaging offsets from one member of the group makes the deviations of equal scores exactly 0.
    count: jax.Array | int = group_size
    if step.is_empty is None:
        offsets = scores - scores[:, :1]
    else:
        is_member = ~_split_groups(step.is_empty, group_size)
        count = is_member.sum(1, scores.dtype, keepdims=True)
        offsets = jnp.where(is_member, scores - jnp.take_along_axis(scores, is_member.argmax(1)[:, None], 1), 0)
    if rounding is not None:
        offsets = _zero_ties(offsets, (jnp.abs(offsets) <= _split_groups(rounding, group_size)).all(1, keepdims=True))
    if step.is_empty is None:
        return offsets - offsets.mean(1, keepdims=True), count
    deviations = offsets - offsets.sum(1, keepdims=True) / jnp.maximum(count, 1)
    return jnp.where(is_member, jnp.where(count > 1, deviations, scores), 0), count


def _zero_ties(differences: jax.Array, is_tied: jax.Array) -> jax.Array:
    """Exactly 0 where `differences` are rounding error, which scaling would amplify. Derivatives are unchanged."""
    return differences - jax.lax.stop_gradient(jnp.where(is_tied, differences, 0))


def _convert_to_baseline(step: TimeStep, advantages: jax.Array) -> jax.Array:
    """The baseline b for which G − b equals `advantages`."""
    return step.returns - advantages.ravel()
