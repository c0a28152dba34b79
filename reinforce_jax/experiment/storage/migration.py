"""Converts the settings and arrays of earlier formats to the current one."""

from pathlib import Path
from typing import Any

import numpy as np

from reinforce_jax.environments.registry import get_version_1_kwargs
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.settings import validate_settings
from reinforce_jax.experiment.storage import format_1
from reinforce_jax.experiment.storage.checkpoint_format import Arrays, Shapes


def migrate_config(settings: dict[str, Any], format: int) -> Config:
    """The config that is equivalent to a `config.toml` of `format`."""
    if format < 3:
        settings = _pin_adapter_versions(validate_settings(settings))
    return Config.from_dict(format_1.migrate_settings(settings) if format == 1 else settings)


def migrate_arrays(arrays: Arrays, expected: Shapes, format: int, path: Path) -> Arrays:
    """The arrays of the checkpoint at `path` under their current names, with the leading axes of `expected`."""
    # Earlier versions stored half-precision parameters and optimiser state, which now have float32 master copies.
    arrays = arrays | {
        name: arrays[name].astype(np.float32)
        for name in arrays.keys() & expected.keys()
        if expected[name].dtype == np.float32 and arrays[name].dtype.name in ("float16", "bfloat16")
    }
    return format_1.migrate_arrays(arrays, expected, path) if format == 1 else arrays


def _pin_adapter_versions(settings: dict[str, Any]) -> dict[str, Any]:
    """Before format 3, some suites' adapters had other observations or random streams, which the weights depend on."""

    def pin_version(table: dict[str, Any], env: str) -> dict[str, Any]:
        kwargs = get_version_1_kwargs(env)
        return table | {"env_kwargs": table.get("env_kwargs", {}) | kwargs} if kwargs else table

    if "env" not in settings.get("sweep", {}):
        return pin_version(settings, settings.get("env", ""))
    presets = Config.from_dict(settings).sweep_presets
    return settings | {"sweep_presets": {key: pin_version(preset, key.split()[0]) for key, preset in presets.items()}}
