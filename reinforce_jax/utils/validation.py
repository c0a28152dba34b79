"""Validation of user-supplied arguments. Each error names the argument, its value and the fix."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def check_range(name: str, value: Any, low: float, high: float = np.inf) -> None:
    """Require finite numbers in `[low, high]`. A tracer has no value, and is accepted."""
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":  # objects and strings are always invalid
        invalid = array[~(np.isfinite(array) & (array >= low) & (array <= high))]
        if not invalid.size:
            return
        value = invalid[0]
    expected = f"between {low:g} and {high:g}" if np.isfinite(high) else f"of at least {low:g}"
    raise ValueError(f"{name} {'holds' if array.ndim else 'is'} {value!s}. Pass a finite number {expected}.")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Require a static integer of at least `minimum`."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced. Pass a Python int (static in jit).")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}. Pass an integer of at least {minimum}.")


def check_same_shape(**arrays: Any) -> None:
    """Require equal shapes, so that nothing is broadcast. Arguments that are None are ignored."""
    shapes = {name: np.shape(array) for name, array in arrays.items() if array is not None}
    if len(set(shapes.values())) > 1:
        actual = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise ValueError(
            f"Shapes differ: {actual}. Broadcasting them would give a wrong result. "
            "Make them equal, for example by squeezing a trailing axis of size 1."
        )


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str], hint: str = "") -> ValueError:
    """The error for a `name` that is not in `valid_names`. It suggests the closest one; `hint` replaces their list."""
    by_lowercase = {candidate.lower(): candidate for candidate in valid_names}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
    suggestion = f" Did you mean {by_lowercase[matches[0]]!r}?" if matches else ""
    choices = (
        f"Choose from: {', '.join(by_lowercase.values())}" if any(by_lowercase) else "There are none to choose from"
    )
    return ValueError(f"Unknown {kind} {name!r}.{suggestion} {hint or choices}.")


def check_complete_groups(num_episodes: int, group_size: int) -> None:
    if remainder := num_episodes % group_size:
        raise ValueError(
            f"{num_episodes} episodes do not split into groups of {group_size}. "
            f"Make the number of episodes a multiple of group_size, such as {num_episodes + group_size - remainder}."
        )
