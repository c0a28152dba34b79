"""A trained experiment, in memory."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.evaluator import Evaluation, EvaluationOptions
from reinforce_jax.agents.sharded_map import select_run
from reinforce_jax.agents.state import State
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.reports.summaries import RunEvaluation, summarize_study
from reinforce_jax.experiment.storage import checkpoints
from reinforce_jax.experiment.storage.checkpoints import Checkpoint
from reinforce_jax.experiment.storage.provenance import check_config_matches_checkpoint
from reinforce_jax.experiment.storage.run_directory import RunDirectory
from reinforce_jax.experiment.study import Study
from reinforce_jax.experiment.sweeps import Label, format_label, has_values
from reinforce_jax.utils.validation import check_count


class BestStates(NamedTuple):
    """For each run of a batch, the state with the highest evaluation return during training."""

    states: State
    returns: np.ndarray  # [runs]; -inf until the first evaluation

    @staticmethod
    def create_empty(states: State) -> BestStates:
        return BestStates(states, np.full(len(states.update), -np.inf))

    def update_best(self, states: State, evaluation: Evaluation, is_evaluated: np.ndarray) -> BestStates:
        """On a tie the later state is kept, since it has trained for longer."""
        returns = np.asarray(evaluation.returns).mean(1, dtype=np.float64)
        is_better = is_evaluated & np.isfinite(returns) & (returns >= self.returns)
        return _select_runs(is_better, BestStates(states, returns), self) if is_better.any() else self


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """The runs of one config. The active runs have completed `update` updates."""

    directory: Path | None  # None on all processes but the first
    study: Study
    batch_states: list[State]  # for each of the study's batches, with its runs on axis 0
    best: list[BestStates]  # likewise
    update: int
    failures: dict[int, dict[str, Any]]  # by run index: the label, `update` and `cause` of each non-finite run
    has_best_states: bool = False  # the states are the best ones, and not the last
    # Measured over the call of `train` or `resume` that returned this:
    steps_played: int = 0
    compile_seconds: float = 0.0
    train_seconds: float = 0.0

    @staticmethod
    def from_initial_states(directory: Path | None, study: Study, states: list[State]) -> Experiment:
        return Experiment(directory, study, states, list(map(BestStates.create_empty, states)), 0, {})

    @staticmethod
    def from_checkpoint(directory: Path | None, study: Study, checkpoint: Checkpoint) -> Experiment:
        checkpoint = checkpoint.regroup_runs([indices.tolist() for indices in study.indices])
        templates = [batch.template for batch in study.batches]
        states = _to_list(checkpoint.to_tree(_unwrap_single(templates)))
        best = list(map(BestStates.create_empty, states))
        if "best" in checkpoint.groups:
            best_states = _to_list(checkpoint.to_tree(_unwrap_single(templates), "best"))
            returns = np.array([-np.inf if value is None else value for value in checkpoint.extras["best_returns"]])
            best = [
                BestStates(state, returns[indices]) for state, indices in zip(best_states, study.indices, strict=True)
            ]
        return Experiment(directory, study, states, best, checkpoint.number, dict(checkpoint.extras["failures"]))

    def save(self, directory: RunDirectory) -> None:
        """Add a checkpoint to `directory`."""
        trees, extras = {"state": self.states}, {"failures": [[*item] for item in self.failures.items()]}
        if len(self.study.batches) > 1:
            extras["programs"] = [indices.tolist() for indices in self.study.indices]
        if np.isfinite(returns := self.best_returns).any():
            trees["best"] = _unwrap_single([best.states for best in self.best])
            extras["best_returns"] = np.where(np.isfinite(returns), returns, np.array(None)).tolist()
        directory.save(self.update, self.config, trees, extras)

    @property
    def config(self) -> Config:
        return self.study.config

    @property
    def labels(self) -> list[Label]:
        """The seed and swept values of each run."""
        return self.study.labels

    @property
    def states(self) -> Any:
        """A `State` with the runs on axis 0, in the order of `labels`. A sweep of several programs has one for each."""
        return _unwrap_single(self.batch_states)

    @property
    def env_steps(self) -> np.ndarray:
        """The environment steps of each run, shaped `[runs]`."""
        return self.study.concatenate_runs([states.env_steps for states in self.batch_states])

    @property
    def best_returns(self) -> np.ndarray:
        """Each run's highest evaluation return during training, or -inf, shaped `[runs]`."""
        return self.study.concatenate_runs([best.returns for best in self.best])

    def index(self, **label: Any) -> int:
        """Find a run.

        Args:
            **label: a seed and swept values, such as `seed=3, learning_rate=0.01`. Any may be omitted.

        Returns:
            The index in `labels` of the first match, preferring runs that have not failed.
        """
        matches = [index for index, candidate in enumerate(self.labels) if has_values(candidate, label)]
        if not matches:
            available = {"seed": f"{self.labels[0]['seed']} to {self.labels[-1]['seed']}", **self.config.sweep}
            raise ValueError(f"No run has {format_label(label)}. Available: {format_label(available)}.")
        return next((index for index in matches if index not in self.failures), matches[0])

    def config_of(self, **label: Any) -> Config:
        """Get the settings of one run.

        Args:
            **label: selects the run, as in `index`.

        Returns:
            A `Config` with the run's swept values fixed.
        """
        batch_index, row = self.study.locate_run(self.index(**label))
        batch = self.study.batches[batch_index]
        return batch.config.select_point(batch.get_point(row))

    def select(self, **label: Any) -> tuple[Agent, State]:
        """Get the agent and the state of one run.

        Args:
            **label: selects the run, as in `index`.

        Returns:
            `(agent, state)`. The state has no run axis.
        """
        batch_index, row = self.study.locate_run(self.index(**label))
        batch = self.study.batches[batch_index]
        state = jax.tree.map(jnp.asarray, select_run(self.batch_states[batch_index], row))
        return batch.make_agent(batch.get_point(row)), state

    def evaluate(
        self, num_episodes: int | None = None, greedy: bool | None = None, best_of: int = 1, multistart: bool = False
    ) -> dict[str, Any]:
        """Evaluate every run.

        Args:
            num_episodes, greedy: by default the run's `eval_episodes` and `eval_greedy`.
            best_of, multistart: as in `Agent.evaluate`.

        Returns:
            The report that `eval --json` prints. Non-finite runs are listed under "failed" and otherwise excluded.
        """
        check_count("best_of", best_of)
        evaluations: dict[int, RunEvaluation] = {}
        for batch, states, indices in zip(self.study.batches, self.batch_states, self.study.indices, strict=True):
            options = EvaluationOptions(
                batch.config.eval_episodes if num_episodes is None else num_episodes,
                (batch.config.eval_greedy and (best_of == 1 or multistart)) if greedy is None else greedy,
                best_of,
                multistart,
            )
            result, steps = batch.evaluate(states, options), states.env_steps
            for row, index in enumerate(indices.tolist()):
                evaluations[index] = RunEvaluation(
                    options, select_run(result, row), int(states.update[row]), int(steps[row])
                )
        header = {"env": self.config.env, "update": self.update, "policy": "best" if self.has_best_states else "last"}
        return header | summarize_study(
            self.config, [evaluations[index] for index in range(len(evaluations))], self.failures
        )


def load_run(
    directory: str | os.PathLike,
    *,
    best: bool = False,
    env_params: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Experiment:
    """Load the newest valid checkpoint of a run, without modifying its directory.

    Args:
        directory: written by `train`.
        best: take each run's state at its highest evaluation during training, instead of its last.
        env_params, env_kwargs: overrides of the environment that the policies run in.

    Returns:
        The `Experiment`.
    """
    run_directory = RunDirectory(Path(directory))
    config, checkpoint = run_directory.read_config(), checkpoints.read_newest(run_directory.checkpoints)
    if checkpoint is None:
        raise ValueError(f"{directory} has no valid checkpoint yet. Run: reinforce-jax resume {directory}")
    if best and "best" not in checkpoint.groups:
        raise ValueError(
            f"{directory} has made no evaluations, so no policy is best. Omit --best, or train with eval_every."
        )
    check_config_matches_checkpoint(run_directory, config, checkpoint)
    experiment = Experiment.from_checkpoint(
        run_directory.path, Study.from_config(config, for_training=False), checkpoint
    )
    if best:
        experiment = _select_best_states(experiment)
    if env_params or env_kwargs:
        experiment = _override_environment(experiment, env_params or {}, env_kwargs or {})
    return experiment


def _select_best_states(experiment: Experiment) -> Experiment:
    if unevaluated_count := int(np.isinf(experiment.best_returns).sum()):
        warnings.warn(f"{unevaluated_count} runs were never evaluated, so their last policy is used.", stacklevel=3)
    pairs = zip(experiment.best, experiment.batch_states, strict=True)
    states = [_select_runs(np.isfinite(best.returns), best.states, last) for best, last in pairs]
    return dataclasses.replace(experiment, batch_states=states, has_best_states=True)


def _override_environment(
    experiment: Experiment, env_params: Mapping[str, Any], env_kwargs: Mapping[str, Any]
) -> Experiment:
    study, batch_states = experiment.study.override_environment(env_params, env_kwargs), []
    for batch, states in zip(study.batches, experiment.batch_states, strict=True):
        arrays = checkpoints.get_arrays_by_name(states)
        if differences := checkpoints.describe_differences(arrays, checkpoints.get_shapes_by_name(batch.template)):
            raise ValueError(
                f"The policy does not fit the environment with {format_label({**env_params, **env_kwargs})}: "
                f"{differences}. Keep the observation and action shapes, or train a network that accepts any size."
            )
        batch_states.append(checkpoints.unflatten_arrays(arrays, batch.template))
    return dataclasses.replace(experiment, study=study, batch_states=batch_states)


def _select_runs[Tree](mask: np.ndarray, chosen: Tree, other: Tree) -> Tree:
    """`chosen` for the runs where `mask` is true, and `other` elsewhere."""
    return jax.tree.map(lambda a, b: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)


def _unwrap_single(states: list[State]) -> State | list[State]:
    return states[0] if len(states) == 1 else states


def _to_list(states: State | list[State]) -> list[State]:
    return states if isinstance(states, list) else [states]
