"""Running a policy without learning."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from reinforce_jax import compiler
from reinforce_jax.agents.episodes import Episodes, record_episodes
from reinforce_jax.agents.state import validate_variables
from reinforce_jax.estimation.backends import Backend
from reinforce_jax.networks.policy import Policy, PolicyVariables
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics
from reinforce_jax.rollouts.initial_states import InitialStates, check_multistart, validate_initial_states
from reinforce_jax.rollouts.layout import make_layout
from reinforce_jax.rollouts.memory_budget import check_evaluation_memory
from reinforce_jax.rollouts.size_heuristics import select_compiler_options
from reinforce_jax.rollouts.spec import RolloutSpec
from reinforce_jax.utils.batching import vmap_sequentially
from reinforce_jax.utils.indexing import gather_rows, make_zeros
from reinforce_jax.utils.xla_options import JitWithOptions


class Evaluation(NamedTuple):
    """One entry for each episode."""

    returns: jax.Array  # [N], undiscounted; NaN where the policy returned NaN
    lengths: jax.Array  # [N], in environment steps
    truncated: jax.Array  # [N], true where the time limit ended the episode
    info: dict[str, jax.Array]  # [N, ...], the tracked entries


class EvaluationOptions(NamedTuple):
    """The static arguments of `Agent.evaluate`."""

    num_episodes: int
    greedy: bool
    best_of: int
    multistart: bool


class Evaluator:
    def __init__(self, policy: Policy, backend: Backend) -> None:
        self.policy, self.backend = policy, backend
        self.evaluate = JitWithOptions(select_compiler_options(policy), self._evaluate, static_argnums=3)
        self.record = JitWithOptions(select_compiler_options(policy), self._record, static_argnums=3)

    def make_empty_evaluation(self, num_episodes: int) -> Evaluation:
        episode = Evaluation(jnp.float32(0), jnp.int32(0), jnp.bool(False), self.policy.environment.tracked)  # type: ignore[arg-type]
        return make_zeros(episode, num_episodes)

    def make_spec(self, starts: InitialStates | None, options: EvaluationOptions) -> RolloutSpec:
        policy, (num_episodes, greedy, best_of, multistart) = self.policy, options
        starts = validate_initial_states(starts, policy.environment, num_episodes)
        if multistart:
            check_multistart(policy, best_of, "Pass best_of=, such as the number of first actions.")
        layout = make_layout(policy, num_episodes * best_of, best_of)
        check_evaluation_memory(policy, layout)
        return RolloutSpec(policy, layout, greedy, starts=starts, multistart=multistart, is_evaluation=True)

    def _evaluate(
        self, weights: PolicyVariables, key: jax.Array, starts: InitialStates | None, options: EvaluationOptions
    ) -> Evaluation:
        weights = validate_variables(weights, self.policy.shapes)
        collect = compiler.optimize_function(self.backend.make_collector(self.make_spec(starts, options)).collect)
        _, statistics = vmap_sequentially(lambda _, *args: ((), collect(*args, None)[0]), (), weights, key)
        return summarize_evaluation(self.policy, weights, statistics, options.best_of)

    def _record(
        self, weights: PolicyVariables, key: jax.Array, starts: InitialStates | None, options: EvaluationOptions
    ) -> Episodes:
        collector = self.backend.make_collector(self.make_spec(starts, options))
        episodes, statistics = record_episodes(collector, validate_variables(weights, self.policy.shapes), key)
        return select_best_episodes(episodes, statistics, options.best_of)


def summarize_evaluation(
    policy: Policy, weights: PolicyVariables, statistics: EpisodeStatistics, best_of: int
) -> Evaluation:
    """The results of the best episode of each group."""
    best = gather_rows(statistics, _find_best_indices(statistics, best_of))
    # A NaN parameter invalidates the result even if it did not affect these episodes.
    has_nan = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(policy.get_trainable(weights).params)]
    returns = jnp.where(functools.reduce(jnp.logical_or, has_nan, jnp.bool(False)), jnp.nan, best.returns)
    assert best.truncated is not None
    return Evaluation(returns, best.env_steps, best.truncated, best.info)


def select_best_episodes(episodes: Episodes, statistics: EpisodeStatistics, best_of: int) -> Episodes:
    if best_of == 1:
        return episodes
    indices = _find_best_indices(statistics, best_of)
    return jax.tree.map(lambda steps: steps[:, indices], episodes)


def _find_best_indices(statistics: EpisodeStatistics, group_size: int) -> jax.Array:
    best = jnp.argmax(statistics.returns.reshape(-1, group_size), 1)
    return best + group_size * jnp.arange(len(best), dtype=best.dtype)
