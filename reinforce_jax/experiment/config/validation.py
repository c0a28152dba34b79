"""Validation of one setting against its dataclass field."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from reinforce_jax.utils.validation import check_count, check_range, make_unknown_name_error

TABLES = ("env_params", "env_kwargs", "network_kwargs", "value_network_kwargs")  # their entries can be swept
_STUDY_SETTINGS = {
    "seed", "num_seeds", "sweep", "sweep_presets", "track", "checkpoint_seconds", "checkpoint_every", "tensorboard",
}  # fmt: skip
_MAX_PROGRAMS = 256
_MAX_WEIGHTS = 2**31 - 1
_MAX_VALUES = {int: 2**31 - 1, float: float(np.finfo(np.float32).max)}  # compiled programs use 32 bits
_TYPE_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    dict: "a table",
    tuple: "a list",
}


def define_setting(
    default: Any,
    help: str,
    low: float = 0,
    high: float | None = None,
    choices: Collection[str] | None = None,
    traceable: bool = False,
) -> Any:
    """A dataclass field. A default of None means unset. A sweep over a `traceable` setting compiles one program."""
    metadata = {"help": help, "range": (low, high), "choices": choices, "traceable": traceable}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def validate_setting(field: dataclasses.Field, value: Any) -> Any:
    """`value` in the field's type, if the conversion is lossless: 1e5 is a valid int, and 1 a valid float."""
    name, (value_type, *is_optional) = field.name, typing.get_args(field.type) or (field.type,)
    if value is None and is_optional:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and (value_type is float or (value_type is int and value % 1 == 0)):
        low, high = field.metadata["range"]
        low, high = max(low, -_MAX_VALUES[value_type]), _MAX_VALUES[value_type] if high is None else high
        if not low <= value <= high:
            bounds = f"from {low:,} to {high:,}" if value_type is int else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} is {value}. Expected {_TYPE_NAMES[value_type]} {bounds}.")
        return value_type(value)
    if value_type is tuple and (is_number or isinstance(value, list | tuple)):
        return validate_widths(name, value)
    if value_type in (int, float) or not isinstance(value, value_type):
        raise ValueError(f"{name} is {value!r}. Expected {_TYPE_NAMES[value_type]}.")
    if field.metadata["choices"] and value not in field.metadata["choices"]:
        raise make_unknown_name_error(name, str(value), field.metadata["choices"])
    return dict(value) if value_type is dict else value  # so that configs share no mutable default


def validate_widths(name: str, value: Any) -> tuple[int, ...]:
    widths = value if isinstance(value, list | tuple) else [value]
    widths = tuple(int(width) if isinstance(width, float) and width.is_integer() else width for width in widths)
    for width in widths:
        check_count(f"A width in {name}", width)
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in zip((1, *widths), widths, strict=False))
    if weight_count > _MAX_WEIGHTS:
        raise ValueError(f"{name} is {list(widths)}, which needs over {weight_count:.1e} weights. Use narrower layers.")
    return widths


def validate_sweep(sweep: Mapping[str, Any], fields: Mapping[str, dataclasses.Field]) -> dict[str, list]:
    axes: dict[str, Any] = {}
    for name, values in sweep.items():
        # TOML parses `env_params.gravity = [...]` as a nested table.
        is_nested = name in TABLES and isinstance(values, Mapping)
        axes |= {f"{name}.{key}": entry for key, entry in values.items()} if is_nested else {name: values}
    axes = {name: _validate_axis(name, values, fields) for name, values in axes.items()}
    # Whether a field of env_params is traceable is known only once the environment exists.
    names = [name for name in axes if not name.startswith("env_params.")]
    check_program_count(
        {name: axes[name] for name in names if not (name in fields and fields[name].metadata["traceable"])}
    )
    return axes


def check_program_count(static_axes: Mapping[str, list]) -> None:
    if (program_count := math.prod(map(len, static_axes.values()))) > _MAX_PROGRAMS:
        raise ValueError(
            f"The sweep needs {program_count:,} programs, one for each combination of {', '.join(static_axes)}, "
            f"and the limit is {_MAX_PROGRAMS}. Sweep fewer of those values."
        )


def _validate_axis(name: str, values: Any, fields: Mapping[str, dataclasses.Field]) -> list:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    values = list(values) if isinstance(values, list | tuple | range) else [values]
    table, _, key = name.partition(".")
    if key and table in TABLES:
        values = [value.tolist() if isinstance(value, np.generic | np.ndarray) else value for value in values]
        for value in values:
            if isinstance(value, float):
                check_range(f"sweep.{name}", value, -math.inf)
    elif name in TABLES:
        raise ValueError(f"{name} is a table. Sweep one of its entries, as {name}.NAME.")
    elif name in _STUDY_SETTINGS:
        hint = "Use seed and num_seeds for more seeds" if "seed" in name else "Set it to one value"
        raise ValueError(f"{name} applies to the entire study, so it cannot be swept. {hint}.")
    elif name in fields:
        values = [validate_setting(fields[name], value) for value in values]
    else:
        raise make_unknown_name_error("setting to sweep", name, [key for key in fields if key not in _STUDY_SETTINGS])
    values = [list(value) if isinstance(value, tuple) else value for value in values]  # as TOML parses them
    if not values or len({value if isinstance(value, Hashable) else repr(value) for value in values}) < len(values):
        raise ValueError(f"sweep.{name} is {values}. List at least one value, and each once.")
    return values
