"""The public interface of an agent, for any update rule."""

import functools
from typing import Any

import jax

from reinforce_jax.agents.actor import Actor
from reinforce_jax.agents.episodes import Episodes
from reinforce_jax.agents.evaluator import Evaluation, EvaluationOptions, Evaluator
from reinforce_jax.agents.host import HostEvaluator, HostTrainer
from reinforce_jax.agents.learner import Learner
from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.agents.trainer import HISTORY_CAPACITY, Trainer, warn_about_skipped_updates
from reinforce_jax.networks.policy import Carry
from reinforce_jax.rollouts.initial_states import InitialStates
from reinforce_jax.utils.validation import check_count


class Agent:
    """Pure functions of a `State`, to call directly or under `jit`, `vmap` and `scan`.

    Build one with `reinforce` or `per_step_reinforce`. Attributes that are not listed here are internal.

    Attributes:
        network: the policy's network. A built-in one is sized for the environment.
        implementation: "triton" if episodes run in a generated GPU kernel, and else "xla".
        fallback_reason: why `implementation` is not "triton", or None.
    """

    def __init__(self, learner: Learner, network: Any) -> None:
        self.network, self.learner, self.estimator = network, learner, learner.estimator
        policy, backend = self.estimator.policy, self.estimator.backend
        self.implementation, self.fallback_reason = backend.name, backend.fallback_reason
        trainer, evaluator = (Trainer, Evaluator) if backend.is_traceable else (HostTrainer, HostEvaluator)
        self.trainer, self.evaluator, self.actor = trainer(learner), evaluator(policy, backend), Actor(policy)

    def init(self, key: jax.Array) -> State:
        """Initialize the networks and the optimiser.

        Args:
            key: determines the entire run.

        Returns:
            The `State` before the first update.
        """
        return self.trainer.init(key)

    def update(self, state: State) -> tuple[State, Metrics]:
        """Collect one batch of episodes, and learn from it.

        Args:
            state: from `init`, `update` or `train`.

        Returns:
            The next `State`, and the update's scalar `Metrics`.
        """
        next_state, _, metrics = self.trainer.run_updates(state, 1)
        warn_about_skipped_updates(state, metrics)
        return next_state, metrics

    def train(self, state: State, num_updates: int) -> tuple[State, Metrics]:
        """Run several updates in one compiled loop.

        Args:
            state: from `init`, `update` or `train`.
            num_updates: a Python int.

        Returns:
            The last `State`, and `Metrics` with arrays `[num_updates]`.
        """
        check_count("num_updates", num_updates, minimum=0)
        next_state, history = self.trainer.advance(state, num_updates, max(num_updates, HISTORY_CAPACITY))
        history = _truncate_history(history, num_updates)
        warn_about_skipped_updates(state, history)
        return next_state, history

    def initial_carry(self, state: State, observation: Any) -> Carry:
        """Start an episode of a recurrent policy.

        Args:
            state: holds the policy.
            observation: the episode's first one, without a batch axis.

        Returns:
            The `carry` for the first call of `act`.
        """
        return self.actor.init_carry(state.weights, observation)

    def act(
        self, state: State, observation: Any, key: jax.Array, greedy: bool = False, *, carry: Carry | None = None
    ) -> Any:
        """Select an action. Outside `jit`, a policy that returns NaN raises `ValueError`.

        Args:
            state: holds the policy.
            observation: as the environment gives it, without a batch axis.
            key: for the sample.
            greedy: take the most likely action instead.
            carry: of a recurrent policy.

        Returns:
            The action, as the environment takes it. With a `carry`, the pair `(action, next_carry)`.
        """
        return self.actor.act(state.weights, observation, key, carry, bool(greedy))

    def evaluate(
        self,
        state: State,
        key: jax.Array,
        num_episodes: int,
        greedy: bool = False,
        *,
        best_of: int = 1,
        starts: InitialStates | None = None,
        multistart: bool = False,
    ) -> Evaluation:
        """Run new episodes without learning.

        Args:
            state: holds the policy.
            key: one key gives the same initial states, whatever the other arguments are.
            num_episodes: N, the number of initial states.
            greedy: take the most likely action at every step.
            best_of: run this many episodes from each initial state, and keep the best.
            starts: `(observations, env_states)` as `jax.vmap(env.reset)` gives them. Episode i begins at row i.
            multistart: the `best_of` episodes of an initial state take different allowed first actions.

        Returns:
            An `Evaluation` with arrays `[N]`.
        """
        options = _make_options(num_episodes, greedy, best_of, multistart)
        return self.evaluator.evaluate(state.weights, key, starts, options)

    def play(
        self,
        state: State,
        key: jax.Array,
        num_episodes: int,
        greedy: bool = False,
        *,
        best_of: int = 1,
        starts: InitialStates | None = None,
        multistart: bool = False,
    ) -> Episodes:
        """Record every step of the episodes that `evaluate` scores.

        Args:
            state, key, num_episodes, greedy, best_of, starts, multistart: as in `evaluate`.

        Returns:
            `Episodes` with arrays `[T, N, ...]`, where T is the time limit.
        """
        options = _make_options(num_episodes, greedy, best_of, multistart)
        return self.evaluator.record(state.weights, key, starts, options)


@functools.partial(jax.jit, static_argnums=1)
def _truncate_history(history: Metrics, row_count: int) -> Metrics:
    return jax.tree.map(lambda rows: rows[:row_count], history)


def _make_options(num_episodes: int, greedy: bool, best_of: int, multistart: bool) -> EvaluationOptions:
    check_count("num_episodes", num_episodes)
    check_count("best_of", best_of)
    return EvaluationOptions(num_episodes, bool(greedy), best_of, bool(multistart))
