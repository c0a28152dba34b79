"""The files of one checkpoint. docs/runs.md describes them."""

import hashlib
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.experiment.storage.atomic import replace_atomically

FORMAT = 3
type Arrays = dict[str, np.ndarray]
type Shapes = Mapping[str, jax.ShapeDtypeStruct]


class CorruptCheckpointError(ValueError):
    """The bytes differ from those that were written. An I/O error does not prove that, so it is raised unchanged."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is corrupt: {reason}.")


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade reinforce-jax.")


def write_atomically(path: Path, data: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_files(path: Path, groups: Mapping[str, Arrays], extras: Mapping[str, Any]) -> None:
    """One `.npz` file for each group of arrays, and the manifest."""
    files = {}
    for group, arrays in groups.items():
        buffer = io.BytesIO()
        # The .npy format cannot name dtypes such as bfloat16, so those are stored as raw bytes.
        native_arrays = [
            array if array.dtype.isbuiltin != 2 else array.view(f"V{array.itemsize}") for array in arrays.values()
        ]
        np.savez(buffer, *native_arrays, allow_pickle=False)
        write_atomically(path / f"{group}.npz", data := buffer.getvalue())
        entries = {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in arrays.items()}
        files[group] = {"sha256": hashlib.sha256(data).hexdigest(), "arrays": entries}
    manifest = {"format": FORMAT, "files": files, "extras": extras}
    write_atomically(
        path / "manifest.json", json.dumps(manifest | {"sha256": compute_checksum(manifest)}, indent=1).encode()
    )


def read_manifest(path: Path) -> tuple[dict[str, Any], str | None]:
    """The manifest without its checksum, and the checksum."""
    data = _read_bytes(path, "manifest.json")
    try:
        manifest = json.loads(data)
        version, checksum = int(manifest["format"]), manifest.pop("sha256", None)
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(path, "its manifest is invalid") from error
    check_format(version, path)
    return manifest, checksum


def read_groups(path: Path, manifest: dict[str, Any], checksum: str | None) -> dict[str, Arrays]:
    if checksum != compute_checksum(manifest):
        raise CorruptCheckpointError(path, "the checksum of its manifest is wrong")
    return {group: _read_group(path, group, description) for group, description in manifest["files"].items()}


def _read_bytes(path: Path, name: str) -> bytes:
    if name not in os.listdir(path):
        raise CorruptCheckpointError(path, f"it has no {name}")
    return (path / name).read_bytes()


def _read_group(path: Path, group: str, description: dict[str, Any]) -> Arrays:
    data = _read_bytes(path, f"{group}.npz")
    if hashlib.sha256(data).hexdigest() != description["sha256"]:
        raise CorruptCheckpointError(path, f"the checksum of {group}.npz is wrong")
    with np.load(io.BytesIO(data), allow_pickle=False) as stored:
        return {
            name: stored[f"arr_{index}"].view(jnp.dtype(entry["dtype"]))
            for index, (name, entry) in enumerate(description["arrays"].items())
        }


def compute_checksum(manifest: Mapping[str, Any], *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(json.dumps(manifest).encode())
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()
