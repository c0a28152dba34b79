"""Reads the entries of a host environment's `info`.

Compiled code needs their names and shapes in advance, but trial episodes may miss some entries. Every step is
therefore validated against the assumptions under which `track` and the reward hook were compiled.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from reinforce_jax.environments.info_tracking import is_numeric, resolve_track_modes
from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.tree_paths import is_subpath

type InfoPath = tuple[str, ...]
type InfoShapes = dict[InfoPath, tuple[int, ...]]

_DECLARATION_HINT = "Return it in the info of every reset or of every step, with zeros where it does not apply."


class InfoEntry(NamedTuple):
    """A scalar or array to read at every step. An entry with `known_paths` is a guard, which only validates."""

    path: InfoPath
    shape: tuple[int, ...] = ()
    default: Any = 0.0  # the value at a step that lacks the entry; None if the entry is required
    known_paths: frozenset[InfoPath] | None = None  # the only numeric entries allowed at or below `path`

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def template(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.float32)

    def find_value(self, info: Any) -> Any:
        for key in self.path:
            info = info.get(key) if isinstance(info, Mapping) else None
        return info

    def read_value(self, info: Mapping[str, Any]) -> Any:
        value = self.find_value(info)
        if value is None and self.default is None:
            raise ValueError(
                f"A step's info lacks {self.name!r}, but the reward hook was compiled for steps that have it. "
                "Read it with info.get(name, constant), and use the same constant everywhere."
            )
        if self.known_paths is not None:
            if unknown_paths := find_shapes(value, self.path).keys() - self.known_paths:
                raise ValueError(
                    f"info has the entry {'.'.join(min(unknown_paths))!r}, which track or the reward hook would "
                    f"ignore, because no trial episode had it. {_DECLARATION_HINT} Or name it in full: in track, or "
                    "with info.get(name, 0) in the hook."
                )
            return 0.0
        if value is None:
            return np.full(self.shape, self.default) if self.shape else self.default
        if isinstance(value, float) and not self.shape:
            return value
        array = np.array(value)
        if not is_numeric(array) or array.shape != self.shape and not array.size == np.prod(self.shape) == 1:
            raise ValueError(
                f"The entry {self.name!r} of info is {value!r}, but numbers of shape {list(self.shape)} were "
                f"expected. Use a constant shape. {_DECLARATION_HINT}"
            )
        return array.reshape(self.shape)

    def convert_batch(self, values: Any) -> np.ndarray:
        return convert_value(f"The entry {self.name!r} of info", values, np.float32)


def find_shapes(value: Any, path: InfoPath = ()) -> InfoShapes:
    """Return the shape of each numeric leaf of the nested mapping `value`."""
    if not isinstance(value, Mapping):
        return {path: np.shape(value)} if is_numeric(value) else {}
    children = [find_shapes(child, (*path, key)) for key, child in value.items() if isinstance(key, str)]
    return {leaf_path: shape for child in children for leaf_path, shape in child.items()}


def build_info_template(shapes: InfoShapes) -> dict:
    """Every leaf is float32, because an entry that is an integer at one step may be a float at another."""
    return unflatten_dict({path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()})


def select_tracked_entries(shapes: InfoShapes, track: Mapping[str, str]) -> tuple[dict[str, str], list[InfoEntry]]:
    """Return the mode of each tracked leaf, and their entries followed by a guard for each tracked dict."""
    names = list(map(str, track)) if isinstance(track, Mapping) else []
    known_names = [".".join(path) for path in shapes]
    dict_names = [name for name in names if any(known.startswith(f"{name}.") for known in known_names)]
    # `track` may name a scalar inside a tracked dict that no trial episode had.
    shapes = shapes | {
        tuple(name.split(".")): ()
        for name in names
        if any(is_subpath(name, parent) for parent in dict_names)
        and not any(is_subpath(known, name) for known in known_names)
    }
    modes = resolve_track_modes(track, build_info_template(shapes))
    entries = [InfoEntry(path, shape) for path, shape in shapes.items() if ".".join(path) in modes]
    return modes, entries + [InfoEntry(tuple(name.split(".")), known_paths=frozenset(shapes)) for name in dict_names]


def find_hook_entries(hook: Callable[..., Any], info: dict, *arguments: Any) -> list[InfoEntry]:
    """Return the entries that `hook(info, *arguments)` reads, then guards for those that it assumes are absent."""
    log = _AccessLog()

    def call_with_recorder(info: dict, *arguments: Any) -> None:
        with jax.ensure_compile_time_eval():  # so that a constant default is not a tracer
            hook(_InfoRecorder(log, (), info), *arguments)

    jax.eval_shape(call_with_recorder, info, *arguments)
    known_paths = frozenset([*flatten_dict(info), *log.entries])
    return [*log.entries.values(), *(guard._replace(known_paths=known_paths) for guard in log.guards)]


@dataclasses.dataclass(eq=False)
class _AccessLog:
    entries: dict[InfoPath, InfoEntry] = dataclasses.field(default_factory=dict)
    guards: set[InfoEntry] = dataclasses.field(default_factory=set)

    def add_entry(self, path: InfoPath, shape: tuple[int, ...], default: Any) -> None:
        is_consistent = path not in self.entries or np.array_equal(self.entries[path].default, default)
        self.entries[path] = InfoEntry(path, shape, default if is_consistent else None)


@jax.tree_util.register_pytree_node_class
class _InfoRecorder(Mapping):
    """A view of a dict in `info` that logs which entries a hook accesses."""

    def __init__(self, log: _AccessLog, path: InfoPath, items: dict[str, Any]) -> None:
        self._log, self._path, self._items = log, path, items

    def _record_access(self, key: str, default: Any) -> Any:
        if isinstance(value := self._items[key], dict):
            return _InfoRecorder(self._log, (*self._path, key), value)
        self._log.add_entry((*self._path, key), np.shape(value), default)
        return value

    def __getitem__(self, key: str) -> Any:
        return self._record_access(key, 0.0)

    def get(self, key: str, default: Any = None) -> Any:
        path, is_empty_dict = (*self._path, key), isinstance(default, Mapping) and not default
        constant = default if is_numeric(default) and not isinstance(default, jax.core.Tracer) else None
        if key in self._items:
            if isinstance(self._items[key], dict) and not is_empty_dict:
                self._log.guards.add(InfoEntry(path, default=None))
            return self._record_access(key, constant)
        if is_empty_dict:
            return _InfoRecorder(self._log, path, {})
        if constant is None:
            self._log.guards.add(InfoEntry(path))
            return default
        self._log.add_entry(path, np.shape(constant), constant)
        return jnp.asarray(constant, jnp.float32)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        self._log.guards.add(InfoEntry(self._path))
        return iter(self._items)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def tree_flatten(self) -> tuple[list, tuple]:
        if self._path:  # flattening the root, as `jax.jit` does, is not an access; flattening a nested dict is
            jax.tree.leaves(list(self.values()))
        return [self._items], (self._log, self._path)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: list) -> _InfoRecorder:
        return cls(*static, *children)
