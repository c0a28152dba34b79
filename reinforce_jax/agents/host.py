"""The trainer and evaluator for an environment that runs in Python. Only collection and the outer loop differ."""

import functools
from typing import Any, cast

import jax
import numpy as np

from reinforce_jax import compiler
from reinforce_jax.agents.episodes import Episodes, EpisodeSink, allocate_episodes
from reinforce_jax.agents.evaluator import (
    Evaluation,
    EvaluationOptions,
    Evaluator,
    select_best_episodes,
    summarize_evaluation,
)
from reinforce_jax.agents.learner import Learner, derive_batch_key
from reinforce_jax.agents.state import Metrics, State, check_state_structure, to_step_words, validate_variables
from reinforce_jax.agents.trainer import HISTORY_CAPACITY, Trainer
from reinforce_jax.estimation.advantages import GreedyEpisodes, RewardSink, Rollouts
from reinforce_jax.estimation.backends import Backend, HostBackend
from reinforce_jax.networks.policy import Policy, PolicyVariables
from reinforce_jax.rollouts.buffer import PaddedBufferWriter
from reinforce_jax.rollouts.episode_statistics import TRUNCATED
from reinforce_jax.rollouts.host_collector import HostCollector, HostTrajectories, check_not_traced
from reinforce_jax.rollouts.initial_states import InitialStates
from reinforce_jax.rollouts.memory_budget import check_host_memory
from reinforce_jax.rollouts.size_heuristics import select_compiler_options
from reinforce_jax.utils.xla_options import JitWithOptions, get_o0_options

_MAX_UNOPTIMIZED_SIZE = 2**11  # with so few parameters, even unoptimised code learns far faster than Python steps


class HostTrainer(Trainer):
    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        estimator, backend = learner.estimator, cast(HostBackend, learner.estimator.backend)
        self._collector = backend.make_collector(estimator.spec)
        self._greedy = backend.make_collector(estimator.greedy_spec, False) if estimator.baseline.plays_greedy else None
        self._group_count = estimator.num_episodes // estimator.baseline.group_size
        self.init = JitWithOptions(get_o0_options(), compiler.optimize_function(learner.init))
        self._jitted_key = jax.jit(self._validate_and_derive_key, compiler_options=get_o0_options())
        is_small = sum(leaf.size for leaf in jax.tree.leaves(estimator.policy.shapes)) <= _MAX_UNOPTIMIZED_SIZE
        options = get_o0_options() if is_small else select_compiler_options(estimator.policy)
        self._jitted_learn = jax.jit(compiler.optimize_function(self._learn), compiler_options=options)
        self._is_compiled = False
        self._metrics_shapes = jax.eval_shape(lambda: learner.make_empty_metrics(1))

    def run_updates(
        self, state: State, count: Any, capacity: int = HISTORY_CAPACITY, halt: bool = False, step_budget: Any = None
    ) -> tuple[State, Metrics, Metrics]:
        check_not_traced(state, count)
        if not self._is_compiled:  # also for a count of 0, with which callers time the compilation
            self._compile(state)
        if step_budget is not None and np.ndim(step_budget) == 0:
            step_budget = to_step_words(step_budget)
        history = jax.tree.map(lambda row: np.zeros((capacity, *row.shape[1:]), row.dtype), self._metrics_shapes)
        for index in range(min(int(count), capacity)):
            key = self._jitted_key(state)
            if step_budget is not None and not jax.device_get(state).is_within_budget(step_budget):
                break
            state, metrics = self._jitted_learn(state, *self._collect(state.weights, key))
            check_not_traced(state)  # a hyperparameter may be a tracer of `vmap`
            for rows, row in zip(jax.tree.leaves(history), jax.tree.leaves(metrics), strict=True):
                rows[index] = row
            if halt and history.skipped[index]:
                break
        return state, history, jax.tree.map(lambda rows: rows[0], history)

    def _compile(self, state: State) -> None:
        """Learn from empty episodes, and discard the result."""
        self._jitted_key(state)
        trajectories = self._collector.allocate_trajectories(self.learner.estimator.num_episodes)
        trajectories.done_types[0] = TRUNCATED
        self._jitted_learn(state, trajectories, self._greedy and self._greedy.allocate_trajectories(self._group_count))
        self._is_compiled = True

    def _validate_and_derive_key(self, state: State) -> jax.Array:
        check_state_structure(state, self.shapes)
        return derive_batch_key(state)

    def _collect(self, weights: PolicyVariables, key: jax.Array) -> tuple[HostTrajectories, HostTrajectories | None]:
        sampled = self._collector.run_episodes(weights, key, self.learner.estimator.num_episodes)
        if self._greedy is None:
            return sampled, None
        greedy = self._greedy.run_episodes(weights, key, self._group_count)
        # The backward pass over returns starts at the end of the longest episode of either kind.
        return self._collector.grow_trajectories(sampled, len(greedy.done_types)), greedy

    def _learn(self, state: State, sampled: HostTrajectories, greedy: HostTrajectories | None) -> tuple[State, Metrics]:
        statistics, writer = self._collector.write(sampled, PaddedBufferWriter(), state.weights)
        rollouts = Rollouts(writer.buffer, statistics, None)
        if self._greedy and greedy:
            sink = RewardSink.empty(len(writer.buffer.returns), self._group_count)
            greedy_statistics, sink = self._greedy.write(greedy, sink, state.weights)
            rollouts = rollouts._replace(greedy=GreedyEpisodes(sink.rewards, greedy_statistics))
        result = self.learner.optimize(state, self.learner.estimator.compute_advantages(rollouts))
        return result.state, result.metrics


class HostEvaluator(Evaluator):
    """It uses the same pool as training, so no more copies of the environment are created."""

    def __init__(self, policy: Policy, backend: Backend) -> None:
        self.policy, self.backend = policy, backend
        self._collectors: dict[tuple[EvaluationOptions, bool], HostCollector] = {}
        self.evaluate = functools.partial(self._run_episodes, records_steps=False)  # type: ignore[assignment]
        self.record = functools.partial(self._run_episodes, records_steps=True)  # type: ignore[assignment]

    def _run_episodes(
        self,
        weights: PolicyVariables,
        key: jax.Array,
        starts: InitialStates | None,
        options: EvaluationOptions,
        records_steps: bool,
    ) -> Evaluation | Episodes:
        weights = validate_variables(weights, self.policy.shapes)
        check_not_traced(weights, key)
        spec = self.make_spec(starts, options)
        check_host_memory(self.policy, spec.layout, records_steps)
        cache_key = (options._replace(num_episodes=0), records_steps)  # one collector serves any number of episodes
        if cache_key not in self._collectors:
            self._collectors[cache_key] = cast(HostBackend, self.backend).make_collector(spec, records_steps)
        collector = self._collectors[cache_key]
        trajectories = collector.run_episodes(weights, key, spec.layout.global_episode_count)
        return (_to_episodes if records_steps else _to_evaluation)(collector, trajectories, weights, options.best_of)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _to_evaluation(
    collector: HostCollector, trajectories: HostTrajectories, weights: PolicyVariables, best_of: int
) -> Evaluation:
    return summarize_evaluation(collector.policy, weights, collector.write(trajectories, None, weights)[0], best_of)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _to_episodes(
    collector: HostCollector, trajectories: HostTrajectories, weights: PolicyVariables, best_of: int
) -> Episodes:
    zeros = allocate_episodes(collector.policy, collector.environment.max_steps, trajectories.done_types.shape[1])
    statistics, sink = collector.write(trajectories, EpisodeSink.from_zeros(zeros), weights)
    return select_best_episodes(sink.to_episodes(zeros, statistics.lengths), statistics, best_of)
