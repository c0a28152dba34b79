"""States on disk. A checkpoint is a numbered directory, which appears only once it is complete and verified."""

import dataclasses
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.experiment.storage import format_1
from reinforce_jax.experiment.storage.checkpoint_format import (
    Arrays,
    CorruptCheckpointError,
    Shapes,
    read_groups,
    read_manifest,
    write_files,
)
from reinforce_jax.experiment.storage.migration import migrate_arrays
from reinforce_jax.utils.conversion import convert_value
from reinforce_jax.utils.shapes import find_shape_differences
from reinforce_jax.utils.tree_paths import format_path

_TEMPORARY_PREFIX = ".unfinished-"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: int
    groups: dict[str, Arrays]  # "state", and "best" for a run that evaluates
    extras: dict[str, Any]

    @property
    def number(self) -> int:
        return int(self.path.name)

    def to_tree[Tree](self, template: Tree, group: str = "state") -> Tree:
        arrays, expected = self.groups[group], get_shapes_by_name(template)
        common_names = expected.keys() & arrays.keys()
        if all(array.shape[:1] == (1,) for array in arrays.values()) and all(
            arrays[name].ndim == expected[name].ndim + 1 for name in common_names
        ):
            arrays = {name: array[0] for name, array in arrays.items()}  # an experiment of one run
        arrays = migrate_arrays(arrays, expected, self.format, self.path)
        if differences := describe_differences(arrays, expected):
            raise ValueError(
                f"The checkpoint {self.path} belongs to another agent: {differences}. "
                "Use the network, optimiser and number of runs that it was saved with."
            )
        return unflatten_arrays(arrays, template)

    def split_runs(self, group: str = "state") -> list[Arrays]:
        """The arrays of each run, in the order of the runs' labels."""
        arrays = self.groups[group]
        runs: dict[int, Arrays] = {}
        programs = self.extras.get("programs") or [range(len(arrays["update"]))]
        for prefix, indices in zip(_get_prefixes(programs), programs, strict=True):
            batch = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
            runs |= {index: {name: array[row] for name, array in batch.items()} for row, index in enumerate(indices)}
        return [runs[index] for index in sorted(runs)]

    def regroup_runs(self, programs: list[list[int]]) -> Checkpoint:
        """This checkpoint with its runs divided among `programs`. Another version may have grouped them otherwise."""
        if self.extras.get("programs") == (programs if len(programs) > 1 else None):
            return self
        groups = {
            group: {
                prefix + name: np.stack([runs[index][name] for index in indices])
                for prefix, indices in zip(_get_prefixes(programs), programs, strict=True)
                for name in runs[indices[0]]
            }
            for group, runs in zip(self.groups, map(self.split_runs, self.groups), strict=True)
        }
        return dataclasses.replace(self, groups=groups, extras=self.extras | {"programs": programs})


def _get_prefixes(programs: Sequence[Any]) -> list[str]:
    return [f"{index}." for index in range(len(programs))] if len(programs) > 1 else [""]


def save(directory: str | os.PathLike, state: Any) -> Path:
    """Add a checkpoint to a directory. Nothing is overwritten.

    Args:
        directory: created if absent. It must not be the directory of a run.
        state: any pytree of finite arrays.

    Returns:
        The path of the new checkpoint.
    """
    directory = Path(directory)
    if (directory / "config.toml").exists() and (directory / "checkpoints").exists():
        raise ValueError(f"{directory} holds a run, which only train and resume may write. Use another directory.")
    return write_checkpoint(directory, max(list_numbers(directory), default=-1) + 1, {"state": state}, {})


def restore[Tree](directory: str | os.PathLike, like: Tree) -> Tree:
    """Read the newest valid checkpoint.

    Args:
        directory: written by `save` or `train`.
        like: a pytree with the expected structure, shapes and dtypes.

    Returns:
        A pytree with the structure and dtypes of `like`. A leaf that JAX would narrow to 32 bits is a NumPy value.
    """
    directory = Path(directory)
    checkpoint = read_newest(directory / "checkpoints" if (directory / "checkpoints").is_dir() else directory)
    if checkpoint is None:
        raise ValueError(f"{directory} holds no valid checkpoint. Pass a directory that save or train wrote.")

    def move_to_device(leaf: Any) -> Any:
        return (
            jnp.asarray(leaf) if _is_key(leaf) or jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype else leaf[()]
        )

    return jax.tree.map(move_to_device, checkpoint.to_tree(like))


def list_numbers(directory: Path) -> list[int]:
    names = os.listdir(directory) if directory.is_dir() else []  # unlike glob, this raises on an I/O error
    return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))


def write_checkpoint(directory: Path, number: int, trees: Mapping[str, Any], extras: Mapping[str, Any]) -> Path:
    groups = {group: get_arrays_by_name(tree) for group, tree in trees.items()}
    for name, array in groups["state"].items():
        if array.dtype.kind in "OSUMm":
            raise ValueError(f"{name} has dtype {array.dtype}. A checkpoint holds only numbers of up to 64 bits.")
        # Some optimisers keep an infinity on purpose, such as the best loss so far.
        is_invalid = np.isnan(array) if "opt_state" in name.split(".")[:2] else ~np.isfinite(array)
        if is_invalid.any():
            raise ValueError(f"{name} is not finite, so the state was not saved. Save an earlier state.")
    directory.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir=directory))
    try:
        write_files(temporary_directory, groups, extras)
        try:
            read_checkpoint(temporary_directory)
        except CorruptCheckpointError as error:
            raise OSError(f"The checkpoint written to {directory} did not read back correctly") from error
        temporary_directory.chmod(directory.stat().st_mode)  # mkdtemp makes it private
        return temporary_directory.rename(directory / str(number))
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def prune(directory: Path, keep: int) -> None:
    """Remove all but the newest `keep` checkpoints, and the temporary directories of interrupted saves."""
    for number in list_numbers(directory)[:-keep]:
        (directory / str(number)).rename(directory / f"{_TEMPORARY_PREFIX}{number}")
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        shutil.rmtree(path)


def read_checkpoint(path: Path) -> Checkpoint:
    manifest, checksum = read_manifest(path)
    if (version := int(manifest["format"])) == 1:
        groups = {"state": format_1.read_arrays(path, manifest, checksum)}
    else:
        groups = read_groups(path, manifest, checksum)
    return Checkpoint(path, version, groups, manifest["extras"])


def read_newest(directory: Path) -> Checkpoint | None:
    """The newest valid checkpoint. Each corrupt one causes a warning, and any other failure is raised."""
    for number in reversed(list_numbers(directory)):
        try:
            return read_checkpoint(directory / str(number))
        except CorruptCheckpointError as error:
            warnings.warn(f"{error} Falling back to the previous one.", stacklevel=2)
    return None


def describe_differences(arrays: Arrays, expected: Shapes) -> str:
    """The first few differences in shape or dtype, or "". Dtypes are compared as JAX would narrow them."""

    def canonicalize_leaf(leaf: np.ndarray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    differences = find_shape_differences(*jax.tree.map(canonicalize_leaf, (arrays, dict(expected))))
    text = "; ".join(f"{leaf.name} is {leaf.actual}, expected {leaf.expected}" for leaf in differences[:3])
    return f"{text} ({len(differences)} differences)" if len(differences) > 3 else text


def get_arrays_by_name(tree: Any) -> Arrays:
    arrays = {name: np.asarray(_unwrap_key(leaf)) for name, leaf in _get_named_leaves(tree).items()}
    # The manifest records no byte order.
    return {name: array if array.dtype.isnative else array.astype(array.dtype.name) for name, array in arrays.items()}


def get_shapes_by_name(tree: Any) -> dict[str, jax.ShapeDtypeStruct]:
    def get_shape(leaf: Any) -> jax.ShapeDtypeStruct:
        if _is_key(leaf):
            return jax.eval_shape(_unwrap_key, leaf)
        return jax.ShapeDtypeStruct(np.shape(leaf), (leaf if hasattr(leaf, "dtype") else np.asarray(leaf)).dtype.name)

    return {name: get_shape(leaf) for name, leaf in _get_named_leaves(tree).items()}


def unflatten_arrays[Tree](arrays: Arrays, template: Tree) -> Tree:
    leaves = [
        jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else convert_value(name, arrays[name], getattr(leaf, "dtype", arrays[name].dtype).name)
        for name, leaf in _get_named_leaves(template).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def _get_named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {format_path(path): leaf for path, leaf in leaves}
    return named if len(named) == len(leaves) else {jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
