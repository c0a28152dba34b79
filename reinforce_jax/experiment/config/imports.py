"""Loads environments and users' factories by name, and overrides fields of `env_params`."""

import annotationlib
import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.environments.registry import has_prefix, make_by_name
from reinforce_jax.environments.suites.gymnasium import from_gymnasium, is_gymnasium
from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.validation import make_unknown_name_error


def make(name: str, /, **kwargs: Any) -> tuple[Any, Any]:
    """Create an environment by name.

    >>> env, env_params = make("CartPole-v1")
    >>> env_params.max_steps_in_episode
    500

    Args:
        name: a gymnax id, `SUITE/ID` or `module:factory`.
        **kwargs: arguments of the constructor or factory.

    Returns:
        `(env, env_params)`.
    """
    if ":" not in name or has_prefix(name):
        return make_by_name(name, kwargs)
    result = call_factory(name, kwargs)
    if is_gymnasium(result):
        result.close()
        return from_gymnasium(functools.partial(call_factory, name, kwargs))
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(
            f"{name} returns a {type(result).__name__}. Return the pair (env, env_params), or a Gymnasium environment."
        )
    return result


def load_environment(name: str, kwargs: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[Any, Any]:
    env, env_params = make(name, **kwargs)
    return env, override_params(env_params, overrides)


def find_function(name: str) -> Callable:
    """Import `module:factory`, searching the working directory too."""
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise ValueError(f"{name!r} is not module:factory. For make() in the file my_env.py, write my_env:make.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"Cannot import {name}: there is no module {error.name!r}. "
            "Run from the directory that contains it, or install it."
        ) from error
    factory: Callable | None = getattr(module, attribute, None)
    if not callable(factory):
        raise make_unknown_name_error(
            f"factory of {module_name}", attribute, [key for key, value in vars(module).items() if callable(value)]
        )
    return factory


def call_factory(name: str, kwargs: Mapping[str, Any]) -> Any:
    factory = find_function(name)
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise ValueError(f"Cannot call {name} with {dict(kwargs)}: {error}. Correct its arguments.") from error
    return factory(**kwargs)


def override_params(env_params: Any, overrides: Mapping[str, Any]) -> Any:
    """`env_params`, a dataclass, named tuple or dict, with `overrides` converted to the types of their fields."""
    if not overrides:
        return env_params
    converted = {name: convert_field(env_params, name, value) for name, value in overrides.items()}
    if dataclasses.is_dataclass(env_params) and not isinstance(env_params, type):
        return dataclasses.replace(env_params, **converted)
    return env_params._replace(**converted) if hasattr(env_params, "_replace") else dict(env_params) | converted


def convert_field(env_params: Any, name: str, value: Any) -> Any:
    """`value` in the type of the field `name` of `env_params`."""
    if dataclasses.is_dataclass(env_params):
        fields = {field.name: getattr(env_params, field.name) for field in dataclasses.fields(env_params)}
    else:
        fields = env_params._asdict() if hasattr(env_params, "_asdict") else dict(env_params or {})
    if name not in fields:
        raise make_unknown_name_error("field of env_params", name, fields)
    if isinstance(value, jax.core.Tracer):
        return value
    return _convert_to_type_of(f"env_params.{name}", value, fields[name], _is_annotated_float(type(env_params), name))


def _is_annotated_float(owner: type, name: str) -> bool:
    """Whether the field is annotated as a float, even with an integer default, as in `capacity: float = 100`."""
    annotations = (annotationlib.get_annotations(base, format=annotationlib.Format.STRING) for base in owner.__mro__)
    type_names = re.findall(r"\w+", next((table[name] for table in annotations if name in table), ""))
    return "float" in type_names and "int" not in type_names


def _convert_to_type_of(name: str, value: Any, default: Any, is_float: bool) -> Any:
    if default is None and type(value) in (int, float):
        default = type(value)()
    if default is None or (isinstance(default, str) and isinstance(value, str)):
        return value
    array, dtype = np.asarray(value), np.asarray(default).dtype
    are_numbers = (array.dtype.kind in "biuf" or isinstance(value, int)) and dtype.kind not in "OSU"
    if not are_numbers or (array.dtype == bool) != (dtype.kind == "b") or array.shape != np.shape(default):
        raise ValueError(f"{name} is {value!r}. Expected the type and shape of its default, {default!r}.")
    if isinstance(default, tuple | list):
        return type(default)(_convert_to_type_of(name, *pair, is_float) for pair in zip(value, default, strict=True))
    is_python_number = isinstance(default, int | float)
    try:
        dtype = jax.dtypes.canonicalize_dtype(float if is_float and type(default) is int else dtype)
        converted = convert_value(name, value, dtype)
    except ValueError:  # many real-valued fields have an integer default, so a fraction or a large value is kept
        converted = convert_value(name, value, jax.dtypes.canonicalize_dtype(float))
    if not is_python_number:
        return jnp.asarray(converted)
    return float(value) if converted.dtype.kind == "f" else type(default)(value)
