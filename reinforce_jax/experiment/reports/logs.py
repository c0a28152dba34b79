"""Metrics and evaluations as rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from reinforce_jax.agents.evaluator import Evaluation
from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.sweeps import Label, label_to_columns

type Row = dict[str, Any]
_LOGGED_METRICS = ("episode_return", "episode_length", "loss", "entropy", "grad_norm", "explained_variance")


def make_metric_rows(
    labels: Mapping[int, Label], before: State, after: State, history: Metrics, config: Config
) -> Iterator[tuple[int, Row]]:
    """The logged updates between two states, each with its run's index.

    An update that was skipped or reached the step budget is logged regardless of `log_every`.
    """
    update_counts = np.asarray(after.update - before.update)
    offsets = np.arange(update_counts.max())
    updates = before.update[:, None] + 1 + offsets
    steps = before.env_steps[:, None] + np.cumsum(history.env_steps[:, offsets], 1, dtype=np.int64)
    skipped = history.skipped[:, offsets]
    is_due = (updates % config.log_every == 0) | skipped | (steps >= (config.total_steps or np.inf))
    logged = np.nonzero((offsets < update_counts[:, None]) & is_due)
    columns = {"update": updates, "env_steps": steps}
    columns |= {name: getattr(history, name) for name in _LOGGED_METRICS if getattr(history, name) is not None}
    columns |= _get_info_columns(history)
    runs, _ = logged
    rows = _make_rows(labels, runs, {name: column[logged] for name, column in columns.items()})
    for (index, row), is_skipped in zip(rows, skipped[logged].tolist(), strict=True):
        yield index, row | {"skipped": True} if is_skipped else row


def make_evaluation_rows(
    labels: Mapping[int, Label], states: State, result: Evaluation, due: np.ndarray
) -> Iterator[tuple[int, Row]]:
    """A row for each run that was `due`, with its index."""
    columns: dict[str, Any] = {"update": states.update, "env_steps": states.env_steps}
    columns |= {name: values.mean(1, dtype=np.float64) for name, values in get_episode_columns(result).items()}
    return _make_rows(labels, np.flatnonzero(due), {name: column[due] for name, column in columns.items()})


def get_episode_columns(result: Evaluation) -> dict[str, np.ndarray]:
    """The per-episode values of an evaluation, under the column names of their means."""
    columns = {"mean_return": result.returns, "mean_length": result.lengths, "truncated": result.truncated}
    return {name: np.asarray(values) for name, values in columns.items()} | _get_info_columns(result)


def _get_info_columns(report: Metrics | Evaluation) -> dict[str, np.ndarray]:
    return {f"info.{name}": np.asarray(values) for name, values in report.info.items()}


def array_to_json(values: np.ndarray) -> Any:
    """Numbers or nested lists of them, with None for non-finite values."""
    finite = np.isfinite(values)
    return (values if finite.all() else np.where(finite, values, np.array(None))).tolist()


def flatten_field(row: Row, field: str) -> dict[str, float | None]:
    """The numbers in a field of `row`, named as in `info.cost[2]`, or `(info.cost)[2]` if a field has that name."""
    if not isinstance(row[field], list):
        return {field: row[field]}
    numbers = dict(_flatten_list(field, row[field]))
    return numbers if numbers.keys().isdisjoint(row) else dict(_flatten_list(f"({field})", row[field]))


def _flatten_list(name: str, value: Any) -> Iterator[tuple[str, float | None]]:
    if isinstance(value, list):
        for index, element in enumerate(value):
            yield from _flatten_list(f"{name}[{index}]", element)
    else:
        yield name, value


def _make_rows(
    labels: Mapping[int, Label], runs: np.ndarray, columns: dict[str, np.ndarray]
) -> Iterator[tuple[int, Row]]:
    label_columns = [(index, label_to_columns(label)) for index, label in labels.items()]
    for run, *values in zip(runs.tolist(), *map(array_to_json, columns.values()), strict=True):
        index, label = label_columns[run]
        yield index, label | dict(zip(columns, values, strict=True))
