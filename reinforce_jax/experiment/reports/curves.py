"""Reads learning curves from a run's logs, with a common x axis for all seeds."""

import collections
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.reports.logs import Row, flatten_field
from reinforce_jax.experiment.storage.run_directory import RunDirectory
from reinforce_jax.experiment.sweeps import Point, label_to_columns, list_points
from reinforce_jax.utils.validation import make_unknown_name_error

_MAX_POINTS = 150


class Curve(NamedTuple):
    """One scalar metric at one sweep point."""

    point: Point
    metric: str  # such as `entropy` or `info.cost[2]`
    xs: np.ndarray  # [X]
    values: np.ndarray  # [seeds, X]; NaN past a seed's end
    failed_count: int  # non-finite seeds, which `values` excludes


def read_curves(directory: RunDirectory, config: Config, log: str, metric: str, x: str) -> Iterator[Curve]:
    """A curve for each point that has the metric, and for each entry of it if it is an array."""
    points = list_points(config)
    names = list(label_to_columns(points[0]))

    def get_point_key(row: Row) -> str:
        return json.dumps([row.get(name) for name in names]) if names else ""

    failed, final_steps = set(), {}
    for row in directory.read_log("metrics"):
        final_steps[get_point_key(row), row["seed"]] = row["env_steps"]
        if row.get("skipped"):
            failed.add((get_point_key(row), row["seed"]))

    series: dict[str, dict[str, dict[int, list]]] = collections.defaultdict(dict)  # by point, entry and seed
    fields: dict[str, object] = {}
    for row in directory.read_log(log):
        fields |= row
        for field in (field for field in row if field in metric and field not in names):
            for entry, value in flatten_field(row, field).items():
                if metric in (field, entry) or entry.startswith(f"{metric}["):
                    series[get_point_key(row)].setdefault(entry, {}).setdefault(row["seed"], []).append((row[x], value))
    if not fields:
        hint = "Set eval_every" if log == "evaluations" and not config.eval_every else "Continue it with resume"
        raise ValueError(f"{directory.path} has no {log} yet. {hint}.")
    if not series:
        available = [entry for name in fields if name not in ("seed", *names) for entry in flatten_field(fields, name)]
        raise make_unknown_name_error(f"metric of {log}.jsonl", metric, available)

    for point in points:
        key = get_point_key(label_to_columns(point))
        budget = config.select_point(point).total_steps if x == "env_steps" else None
        for entry, seeds in series[key].items():
            finite_seeds = {seed: np.array(rows, float) for seed, rows in seeds.items() if (key, seed) not in failed}
            # A run that reached its budget ends there, and its last value is extended to it.
            ends = [
                budget if budget and final_steps.get((key, seed), 0) >= budget else rows[-1, 0]
                for seed, rows in finite_seeds.items()
            ]
            failed_count = sum(failed_key == key for failed_key, _ in failed)
            yield Curve(
                point, entry, *_interpolate_seeds(list(finite_seeds.values()), np.array(ends, float)), failed_count
            )


def _interpolate_seeds(seeds: list[np.ndarray], ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Seeds reach an update after different numbers of steps, so each `[rows, (x, value)]` is interpolated."""
    if not seeds:
        return np.zeros(0), np.zeros((0, 0))
    binned_curves = [
        np.array([part.mean(0) for part in np.array_split(rows, min(len(rows), _MAX_POINTS))]) for rows in seeds
    ]
    xs = np.unique(np.concatenate([curve[:, 0] for curve in binned_curves]))
    start = min(max(curve[0, 0] for curve in binned_curves), ends.min())
    if len(xs) > _MAX_POINTS:
        xs = np.linspace(start, ends.max(), _MAX_POINTS)
    xs = np.union1d(np.clip(xs, start, ends.max()), ends)
    values = np.array([np.interp(xs, curve[:, 0], curve[:, 1]) for curve in binned_curves])
    return xs, np.where(xs <= ends[:, None], values, np.nan)
