"""The points of a sweep, and the labels of their runs."""

import datetime
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.imports import convert_field, override_params
from reinforce_jax.utils.conversion import convert_value

type Point = dict[str, Any]  # a value for each swept setting
type Label = dict[str, Any]  # a seed and a point


def list_points(config: Config) -> list[Point]:
    """Every combination of the swept values; a single empty point without a sweep."""
    return [dict(zip(config.sweep, values, strict=True)) for values in itertools.product(*config.sweep.values())]


def list_seeds(config: Config) -> range:
    return range(config.seed, config.seed + config.num_seeds)


def list_run_labels(config: Config) -> list[Label]:
    """The seed and swept values of each run: points in order, and seeds within each."""
    return [{"seed": seed, **point} for point in list_points(config) for seed in list_seeds(config)]


def has_values(label: Label, values: Mapping[str, Any]) -> bool:
    """Whether a label has all these values. A list matches a tuple, and a list of one matches its entry."""

    def to_list(value: Any) -> list:
        return list(value) if isinstance(value, list | tuple) else [value]

    return all(name in label and to_list(label[name]) == to_list(value) for name, value in values.items())


def convert_swept_values(name: str, values: list, env_params: Any) -> np.ndarray:
    """The values of a traced setting as one array, in the dtype of their field."""
    if name.startswith("env_params."):
        values = [convert_field(env_params, name.removeprefix("env_params."), value) for value in values]
    return convert_value(f"sweep.{name}", values)


def label_to_json(label: Label) -> dict[str, Any]:
    """A label with its dates and times as strings, since TOML has them and JSON does not."""
    return json.loads(json.dumps(label, default=str))


def label_to_columns(label: Label) -> dict[str, Any]:
    """A label as log columns. In the logs `loss` is a metric, so the setting of that name is `sweep.loss`."""
    return {"sweep.loss" if name == "loss" else name: value for name, value in label_to_json(label).items()}


def format_value(value: Any) -> str:
    """A value on one line. A string is quoted only where it would be invisible or look like another value."""
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    if isinstance(value, str) and value and value == value.strip() and value.isprintable():
        try:
            json.loads(value)
        except ValueError:
            return value
    return json.dumps(value, ensure_ascii=False, default=str)


def format_label(label: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {format_value(value)}" for name, value in label.items())


def get_env_params_at(point: Point, env_params: Any) -> Any:
    prefix = "env_params."
    overrides = {name.removeprefix(prefix): value for name, value in point.items() if name.startswith(prefix)}
    return override_params(env_params, overrides)
