"""Converts the arrays of a format 1 checkpoint to the current `State`."""

import re
import tomllib
from pathlib import Path

import flax.linen as nn
import numpy as np

from reinforce_jax.experiment.config.imports import call_factory
from reinforce_jax.experiment.storage.checkpoint_format import Arrays, Shapes
from reinforce_jax.networks.adapters import get_nnx_arrays
from reinforce_jax.utils.tree_paths import get_leaves_by_name

# Format 1 divided bytes by 255. These statistics do the same, with a sample count so large that they never change.
_BYTE_STATISTICS = {"size": 2.0**60, "mean": 0.0, "std": 255.0, "squares": 255.0**2 * 2.0**60}


def migrate_arrays(arrays: Arrays, expected: Shapes, path: Path) -> Arrays:
    arrays = _drop_optimizer_state_of_constants(_convert_squares_to_std(arrays, expected), expected)
    missing = {name: template for name, template in expected.items() if name not in arrays}
    unprefixed = {name: re.sub(r"^\d+\.", "", name) for name in missing}  # without the index of a sweep's program
    constants = _recreate_nnx_constants(path) if any(key.startswith("params.") for key in unprefixed.values()) else {}
    for name, template in missing.items():
        if (value := constants.get(unprefixed[name], _get_implied_value(name, arrays))) is not None:
            arrays[name] = np.broadcast_to(value, template.shape).astype(template.dtype)
    return arrays


def _convert_squares_to_std(arrays: Arrays, expected: Shapes) -> Arrays:
    """Running statistics stored the sum of squared deviations instead of the standard deviation."""
    arrays = dict(arrays)
    for name in list(arrays):
        prefix = name.removesuffix("squares")
        if prefix != name and f"{prefix}std" in expected and f"{prefix}size" in arrays:
            squares, size = arrays.pop(name), arrays[f"{prefix}size"]
            size = size.reshape(size.shape + (1,) * (squares.ndim - size.ndim))
            arrays[f"{prefix}std"] = np.sqrt(squares / np.maximum(size - 1, 1), dtype=np.float32)
    return arrays


def _drop_optimizer_state_of_constants(arrays: Arrays, expected: Shapes) -> Arrays:
    """The optimiser state had entries for a Linen module's constants, in addition to those for its "params"."""
    constants = {
        match[1] for name in expected if (match := re.search(r"(?:^|\.)(?:value_)?params(\.(?!params\.).+)", name))
    }

    def is_for_constant(name: str) -> bool:
        trees = [name.removesuffix(constant) for constant in constants if name.endswith(constant)]
        return "opt_state." in name and any(other.startswith(f"{tree}.params.") for tree in trees for other in expected)

    return {name: array for name, array in arrays.items() if name in expected or not is_for_constant(name)}


def _get_implied_value(name: str, arrays: Arrays) -> np.ndarray | float | None:
    """The value that reproduces the behaviour of format 1, for an array that it did not store."""
    if match := re.search(r"(?:^|\.)observation_stats\.bytes\.(?:.*\.)?(\w+)$", name):
        return _BYTE_STATISTICS[match[1]]
    if re.search(r"(?:^|\.)params\.squashed\.action_\d+$", name):
        return 0.0  # a Box head clipped its actions by default
    if match := re.fullmatch(r"(.*opt_state\.\d)\.1\.count", name):
        return arrays.get(
            f"{match[1]}.0.count"
        )  # the default Adam had no schedule, whose count would have equalled Adam's
    return None


def _recreate_nnx_constants(checkpoint: Path) -> dict[str, np.ndarray]:
    """NNX constants were not stored. Every run had those that the factory creates from seed 0."""
    config = checkpoint.parent.parent / "config.toml"
    if checkpoint.parent.name != "checkpoints" or not config.is_file():
        return {}
    settings = tomllib.loads(config.read_text("utf-8-sig"))
    if ":" not in settings["network"]:
        return {}
    from flax import nnx

    factory = call_factory(settings["network"], settings["network_kwargs"])
    if isinstance(factory, nn.Module) or not callable(factory):
        return {}
    constants = nnx.filter_state(get_nnx_arrays(factory(nnx.Rngs(0))), nnx.Not(nnx.Param))
    return {f"params.{name}": np.asarray(leaf) for name, leaf in get_leaves_by_name(constants).items()}
