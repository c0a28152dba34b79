"""One update: collect a batch, compute its advantages, and optimise."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.core.moments import merge_named_moments
from reinforce_jax.estimation.estimator import AccumulateFn, Batch, Estimator
from reinforce_jax.estimation.gradient import GradientAccumulator
from reinforce_jax.estimation.recomputation import estimate_with_recomputation
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.buffer import TrajectoryBuffer
from reinforce_jax.utils.indexing import make_zeros
from reinforce_jax.utils.prng import derive_threefry_key, wrap_threefry_key
from reinforce_jax.utils.validation import make_unknown_name_error

Clock = Literal["updates", "steps"]


class UpdateRule(NamedTuple):
    """How a batch changes the trainable weights."""

    # trainable -> opt_state
    init: Callable[[PolicyVariables], Any]
    # trainable, state, gradient -> trainable, opt_state
    apply: Callable[[PolicyVariables, State, PolicyVariables], tuple[PolicyVariables, Any]]
    # weights, batch, lengths -> sums; replaces `Estimator.compute_gradient`
    accumulate: Callable[[PolicyVariables, Batch, jax.Array], GradientAccumulator] | None = None


class UpdateResult(NamedTuple):
    state: State
    metrics: Metrics
    batch: Batch  # its buffer is that of the next update, unless the backend reuses none
    gradient: PolicyVariables


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """Pure functions, none of them compiled."""

    estimator: Estimator
    rule: UpdateRule
    clock: Clock = "updates"  # the argument of the entropy schedule

    def __post_init__(self) -> None:
        if self.clock not in ("updates", "steps"):
            raise make_unknown_name_error("clock", str(self.clock), ["updates", "steps"])

    def init(self, key: jax.Array) -> State:
        init_key, run_key = jax.random.split(derive_threefry_key(key))
        weights = self.estimator.policy.init(init_key)
        state = State(
            **weights._asdict(),
            opt_state=self.rule.init(self.estimator.policy.get_trainable(weights)),
            key=jax.random.key_data(run_key),
            update=jnp.int32(0),
            step_words=jnp.zeros(2, jnp.uint32),
        )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)  # no weak types

    def update(
        self, buffer: TrajectoryBuffer, state: State, key: jax.Array, is_active: jax.Array | bool = True
    ) -> UpdateResult:
        """Learn from the batch of episodes that `key` determines. The state does not change unless `is_active`."""
        if self.estimator.layout.page_count is not None:  # a bounded buffer repeats the same stages in a loop
            return self._update_with_recomputation(buffer, state, key, is_active)
        rollouts = self.estimator.collect(state.weights, key, buffer)
        batch = self.estimator.compute_advantages(rollouts)
        return self.optimize(state, batch, is_active)

    def optimize(self, state: State, batch: Batch, is_active: jax.Array | bool = True) -> UpdateResult:
        sums = self._make_accumulate_fn(state)(batch, batch.statistics.lengths)
        return self._apply_gradient(state, batch, sums, is_active)

    def to_master_weights(self, state: State) -> State:
        """Cast to float32 any half-precision parameters that the caller has put in `state`."""
        return state.replace(**self.estimator.policy.to_master_weights(state.weights)._asdict())

    def make_empty_metrics(self, row_count: int) -> Metrics:
        policy, zeros = self.estimator.policy, jnp.zeros(row_count, jnp.float32)
        env_steps, skipped = jnp.zeros(row_count, jnp.int32), jnp.zeros(row_count, bool)
        info = make_zeros(dict(policy.environment.tracked), row_count)
        return Metrics(zeros, zeros, env_steps, zeros, zeros, zeros, zeros if policy.has_value else None, skipped, info)

    def _update_with_recomputation(
        self, buffer: TrajectoryBuffer, state: State, key: jax.Array, is_active: jax.Array | bool
    ) -> UpdateResult:
        accumulate = self._make_accumulate_fn(state)
        batch, sums = estimate_with_recomputation(self.estimator, state.weights, key, buffer, accumulate)
        return self._apply_gradient(state, batch, sums, is_active)

    def _make_accumulate_fn(self, state: State) -> AccumulateFn:
        if self.rule.accumulate is not None:
            return functools.partial(self.rule.accumulate, state.weights)
        schedule_count = state.update if self.clock == "updates" else state.rounded_env_steps
        return functools.partial(self.estimator.compute_gradient, state.weights, schedule_count)

    def _apply_gradient(
        self, state: State, batch: Batch, local_sums: GradientAccumulator, is_active: jax.Array | bool
    ) -> UpdateResult:
        """Apply the rule to the sums of all devices, and keep the result only if it is finite."""
        policy, totals, episode_count = self.estimator.policy, batch.summed_statistics, self.estimator.num_episodes
        sums, state = local_sums.sum_over_devices(self.estimator.layout), self.to_master_weights(state)
        trainable, opt_state = self.rule.apply(policy.get_trainable(state.weights), state, sums.gradient)
        weights = policy.replace_trainable(state.weights, trainable)
        stats = merge_named_moments(state.observation_stats, sums.observation_stats)
        updated = state.replace(**weights._replace(observation_stats=stats)._asdict(), opt_state=opt_state)
        grad_norm = optax.tree.norm(sums.gradient).astype(jnp.float32)
        is_finite = jnp.isfinite(grad_norm) & jnp.isfinite(totals.returns) & _are_changes_finite(updated, state)

        def select_leaf(new: jax.Array, old: jax.Array) -> jax.Array:
            return old if new is old else jnp.where(is_finite & is_active, new.astype(old.dtype), old)

        state = jax.tree.map(select_leaf, updated, state)
        metrics = Metrics(
            episode_return=totals.returns / episode_count,
            episode_length=totals.env_steps.astype(jnp.float32) / episode_count,
            env_steps=totals.env_steps,
            loss=sums.loss,
            entropy=sums.entropy / totals.lengths.astype(jnp.float32),
            grad_norm=grad_norm,
            explained_variance=batch.moments.explained_variance,
            skipped=~is_finite,
            info={name: total / episode_count for name, total in totals.info.items()},
        )
        state = state.increment_counters(totals.env_steps, jnp.asarray(is_active))
        return UpdateResult(state, metrics, batch, sums.gradient)


def derive_batch_key(state: State) -> jax.Array:
    """The key of the episodes of the next update."""
    return jax.random.fold_in(wrap_threefry_key(state.key), state.update)


def _are_changes_finite(after: State, before: State) -> jax.Array:
    """Only changed elements count, since some optimisers store an infinity on purpose."""
    non_finite_count = jnp.zeros((), jnp.float32)  # summing floats is far faster than reducing booleans
    for new, old in zip(jax.tree.leaves(after), jax.tree.leaves(before), strict=True):
        if new is not old and jnp.issubdtype(new.dtype, jnp.inexact):
            new = new.astype(old.dtype)
            non_finite_count += jnp.where(jnp.isfinite(new) | (new == old), 0, jnp.float32(1)).sum()
    return non_finite_count == 0
