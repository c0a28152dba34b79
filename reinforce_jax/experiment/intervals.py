"""One training interval: some updates of every active run, followed by the evaluations that are due.

All active runs are at the same update, so the logs do not depend on the interval boundaries.
"""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from reinforce_jax.agents.sharded_map import select_run
from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.experiment.experiment import BestStates, Experiment
from reinforce_jax.experiment.reports.logs import Row, make_evaluation_rows, make_metric_rows
from reinforce_jax.experiment.sweeps import Label, format_label, label_to_json


class LogRows(NamedTuple):
    metrics: list[Row]
    evaluations: list[Row]


def get_active_runs(experiment: Experiment) -> list[np.ndarray]:
    """For each batch, a mask of the runs that have neither finished nor failed."""
    study, masks = experiment.study, []
    for batch, indices, states, best in zip(
        study.batches, study.indices, experiment.batch_states, experiment.best, strict=True
    ):
        config = batch.config
        mask = (np.asarray(states.update) < config.num_updates) & ~np.isin(indices, list(experiment.failures))
        if config.total_steps:
            mask &= states.env_steps < config.total_steps
        if config.target_return is not None:
            mask &= best.returns < config.target_return
        masks.append(mask)
    return masks


def is_finished(experiment: Experiment) -> bool:
    return not any(mask.any() for mask in get_active_runs(experiment))


def get_progress(experiment: Experiment) -> float:
    """The mean fraction of its update or step limit, whichever is greater, that a run has used."""
    fractions, masks = [], get_active_runs(experiment)
    for batch, states, mask in zip(experiment.study.batches, experiment.batch_states, masks, strict=True):
        step_fraction = states.env_steps / (batch.config.total_steps or np.inf)
        fractions.append(np.where(mask, np.maximum(states.update / batch.config.num_updates, step_fraction), 1))
    return float(np.concatenate(fractions).mean())


def compile_programs(experiment: Experiment) -> None:
    """Call each program with no work, so that compilation is timed separately from training."""
    masks = get_active_runs(experiment)
    for batch, states, mask in zip(experiment.study.batches, experiment.batch_states, masks, strict=True):
        if mask.any():
            batch.advance(states, np.zeros(batch.size))
            if batch.config.eval_every:
                batch.evaluate(states, batch.evaluation_options, np.zeros(batch.size, bool))


def run_interval(experiment: Experiment, max_updates: int) -> tuple[Experiment, LogRows]:
    """The interval ends before `max_updates` if a checkpoint or an evaluation is due."""
    study, start = experiment.study, experiment.update
    masks = {batch_index: mask for batch_index, mask in enumerate(get_active_runs(experiment)) if mask.any()}
    batches = [study.batches[batch_index] for batch_index in masks]
    periods = filter(None, [experiment.config.checkpoint_every, *(batch.config.eval_every for batch in batches)])
    limits = [max_updates, *(batch.capacity for batch in batches), *(period - start % period for period in periods)]

    batch_states, best, failures = list(experiment.batch_states), list(experiment.best), dict(experiment.failures)
    metrics: list[tuple[int, Row]] = []
    evaluations: list[tuple[int, Row]] = []
    step_count = 0
    for batch, (batch_index, mask) in zip(batches, masks.items(), strict=True):
        before, indices = batch_states[batch_index], study.indices[batch_index]
        labels = {index: study.labels[index] for index in indices.tolist()}
        after, history = batch.advance(before, mask * min(*limits, batch.config.num_updates - start))
        batch_states[batch_index] = after
        step_count += int((after.env_steps - before.env_steps).sum())
        metrics += make_metric_rows(labels, before, after, history, batch.config)
        failures |= _report_failures(labels, before, after, history)
        if period := batch.config.eval_every:
            due = mask & (after.update % period == 0) & ~np.isin(indices, list(failures))
            if due.any():
                result = batch.evaluate(after, batch.evaluation_options, due)
                best[batch_index] = best[batch_index].update_best(after, result, due)
                evaluations += make_evaluation_rows(labels, after, result, due)
    experiment = dataclasses.replace(
        experiment,
        batch_states=batch_states,
        best=best,
        update=max(int(states.update.max()) for states in batch_states),
        failures=dict(sorted(failures.items())),
        steps_played=experiment.steps_played + step_count,
    )
    return experiment, LogRows(_sort_rows(metrics), _sort_rows(evaluations))


def reevaluate_best(experiment: Experiment) -> Experiment:
    """Evaluate the best and the current states with the current settings, so that later returns are comparable.

    A run that has reached `target_return` keeps its return: it has stopped, at an earlier update than the others.
    """
    updated = []
    for batch, states, best in zip(experiment.study.batches, experiment.batch_states, experiment.best, strict=True):
        target = np.inf if batch.config.target_return is None else batch.config.target_return
        if (due := np.isfinite(best.returns) & (best.returns < target)).any():
            best = BestStates(best.states, np.where(due, -np.inf, best.returns))
            for candidate in (best.states, states):
                best = best.update_best(candidate, batch.evaluate(candidate, batch.evaluation_options, due), due)
        updated.append(best)
    return dataclasses.replace(experiment, best=updated)


def _sort_rows(indexed_rows: list[tuple[int, Row]]) -> list[Row]:
    """By update, and then by run index."""
    rows = {(row["update"], index): row for index, row in indexed_rows}
    return [rows[key] for key in sorted(rows)]


def _report_failures(
    labels: dict[int, Label], before: State, after: State, history: Metrics
) -> dict[int, dict[str, Any]]:
    failures, update_counts = {}, after.update - before.update
    for row, ((index, label), count) in enumerate(zip(labels.items(), update_counts, strict=True)):
        if count and history.skipped[row, count - 1]:
            cause = select_run(history, (row, count - 1)).non_finite_source
            failures[index] = {**label_to_json(label), "update": int(after.update[row]), "cause": cause}
            warnings.warn(
                f"The run with {format_label(label)} had a non-finite {cause} at update {after.update[row]}. "
                "It stops there and keeps its last finite state.",
                stacklevel=2,
            )
    return failures
