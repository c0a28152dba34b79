"""The compiled programs for instances of one size: greedy decoding, and one update of the search."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from reinforce_jax import compiler
from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.evaluator import EvaluationOptions
from reinforce_jax.agents.learner import derive_batch_key
from reinforce_jax.agents.reinforce import reinforce
from reinforce_jax.agents.state import State, validate_variables
from reinforce_jax.core import baselines
from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk, TrajectoryBuffer
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.routing.augmentation import AugmentedInstance, make_initial_states
from reinforce_jax.utils.indexing import arange_int32, scatter_rows

SEARCH_EPISODES = 64
_SEARCH_GROUP_SIZE = 32
_SEARCH_LEARNING_RATE = 1e-3
_SEARCH_ENTROPY_COEF = 0.1


class _ActionSink(NamedTuple):
    """A sink for the actions alone. With n nodes, the observations would take n times the memory."""

    rows: jax.Array  # [T·N]

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> _ActionSink:
        return _ActionSink(scatter_rows(self.rows, chunk.steps.samples, chunk.get_step_indices(layout)))


class RoutingDecoder:
    """The policy of `trained`, in an environment of another size. Actions are `[N, T]`, and 0 after an episode."""

    def __init__(
        self, trained: Agent, weights: PolicyVariables, env: Any, env_params: Any, initial_action_count: int
    ) -> None:
        def make_agent(episode_count: int, group_size: int) -> Agent:
            baseline = baselines.leave_one_out(group_size, whole_episode=True, scale=True)
            if trained.estimator.baseline.value == "head":  # the head's parameters are among the policy's
                baseline = dataclasses.replace(baseline, value="head", critic=baselines.Critic(coef=0.0))
            return reinforce(
                env,
                env_params,
                network=trained.network,
                optimizer=optax.flatten(optax.adam(_SEARCH_LEARNING_RATE)),
                baseline=baseline,
                gamma=1.0,
                entropy_coef=_SEARCH_ENTROPY_COEF,
                episodes_per_update=episode_count,
                normalize_observations=bool(weights.observation_stats),
                multistart=True,
                implementation="xla",
            )

        self._env, self._initial_action_count = env, initial_action_count
        # An agent rejects a batch that does not fit in memory, so decoding uses one with the smallest batch.
        self._evaluator = make_agent(2, 2).evaluator
        self._get_search_agent = functools.cache(lambda: make_agent(SEARCH_EPISODES, _SEARCH_GROUP_SIZE))
        try:
            weights = validate_variables(weights, self._evaluator.policy.shapes)
        except ValueError as error:
            raise ValueError(
                "The policy fits only the size that it was trained on. "
                "Train one with network = attention and normalize_observations = false, as the presets do."
            ) from error
        self.decode = functools.partial(jax.jit(compiler.optimize_function(self._decode)), weights)
        self.begin_search = functools.partial(jax.jit(self._begin_search), weights)
        self.search = jax.jit(compiler.optimize_function(self._search), donate_argnums=0)

    def _decode(self, weights: PolicyVariables, augmentations: AugmentedInstance) -> tuple[jax.Array, jax.Array]:
        """The greedy actions after each initial action of each augmentation, and whether all returns are finite."""
        options = EvaluationOptions(
            len(augmentations.coordinates), greedy=True, best_of=self._initial_action_count, multistart=True
        )
        spec = self._evaluator.make_spec(make_initial_states(self._env, augmentations), options)
        episode_count = spec.layout.local_episode_count
        sink = _ActionSink(jnp.zeros(spec.policy.environment.max_steps * episode_count, spec.policy.sample.dtype))
        statistics, sink = self._evaluator.backend.make_collector(spec).collect(weights, jax.random.key(0), sink)
        return sink.rows.reshape(-1, episode_count).T, jnp.isfinite(statistics.returns).all()

    def _begin_search(self, weights: PolicyVariables, seed: jax.Array) -> tuple[TrajectoryBuffer, State]:
        agent = self._get_search_agent()
        return agent.estimator.allocate_buffer(), agent.init(jax.random.key(seed)).replace(**weights._asdict())

    def _search(
        self, buffer: TrajectoryBuffer, state: State, augmentations: AugmentedInstance
    ) -> tuple[TrajectoryBuffer, State, jax.Array]:
        """One update of the learner on `augmentations`, and the actions that it sampled."""
        agent = self._get_search_agent()
        estimator = dataclasses.replace(agent.estimator, starts=make_initial_states(self._env, augmentations))
        learner = dataclasses.replace(agent.learner, estimator=estimator)
        state, _, batch, _ = learner.update(buffer, state, derive_batch_key(state))
        time = arange_int32(estimator.policy.environment.max_steps)[None]
        actions = batch.buffer.read_metadata(estimator.layout, time, arange_int32(SEARCH_EPISODES)[:, None]).samples
        return batch.buffer, state, jnp.where(time < batch.statistics.lengths[:, None], actions, 0)
