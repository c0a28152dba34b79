"""Reads the arrays that Orbax wrote through TensorStore."""

import os
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from reinforce_jax.experiment.storage.checkpoint_format import Arrays, CorruptCheckpointError, compute_checksum


def read_arrays(path: Path, manifest: dict[str, Any], checksum: str | None) -> Arrays:
    import tensorstore

    try:
        arrays = {
            name: np.zeros(entry["shape"], jnp.dtype(entry["dtype"])) for name, entry in manifest["arrays"].items()
        }
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptCheckpointError(path, "its manifest is invalid") from error
    # Only the store of the writing process is certain to be complete. Python copies it into memory, so that I/O
    # errors are raised here and any error from TensorStore indicates corrupt bytes.
    context, root = tensorstore.Context(), path / "arrays/ocdbt.process_0"
    store = tensorstore.KvStore.open("memory://", context=context).result()
    if "arrays" in os.listdir(path) and root.name in os.listdir(root.parent):
        for file in filter(Path.is_file, [*root.iterdir(), *root.glob("d/*")]):
            store.write(file.relative_to(root).as_posix(), file.read_bytes()).result()
    for index, (name, zeros) in enumerate(arrays.items()):
        if zeros.size:
            spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": "memory://", "path": f"{index}/"}}
            try:
                arrays[name] = np.asarray(tensorstore.open(spec, context=context).result().read().result())
            except ValueError as error:
                if re.match("RESOURCE_EXHAUSTED|UNAVAILABLE|CANCELLED", str(error)):
                    raise OSError(f"Could not read {path}: {str(error)[:200]}") from error
                raise CorruptCheckpointError(path, f"{name} cannot be decoded") from error
    if checksum != compute_checksum(manifest, *arrays.values()):
        raise CorruptCheckpointError(path, "its checksum is wrong")
    return arrays
