"""Checks that a run's `config.toml` is the one that its checkpoints were trained with."""

import json
import tomllib

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.storage import format_1
from reinforce_jax.experiment.storage.checkpoints import Checkpoint
from reinforce_jax.experiment.storage.migration import migrate_config
from reinforce_jax.experiment.storage.run_directory import RunDirectory

# These control a run's length, placement and monitoring, but not what an update computes.
_EDITABLE_SETTINGS = {
    "num_updates", "split_episodes", "implementation", "eval_every", "eval_episodes", "eval_greedy", "log_every",
    "checkpoint_seconds", "checkpoint_every", "tensorboard",
}  # fmt: skip


def check_config_matches_checkpoint(directory: RunDirectory, config: Config, checkpoint: Checkpoint) -> None:
    if checkpoint.format == 1:
        keys, rows = checkpoint.groups["state"]["key"], directory.read_log("metrics")
        differences = format_1.find_config_differences(config, keys, checkpoint.number, rows)
    else:
        stored, current = _flatten_settings(read_stored_config(checkpoint)), _flatten_settings(config)
        differences = [
            f"{name} is {current.get(name, 'absent')}, but was {stored.get(name, 'absent')}"
            for name in stored | current
            if stored.get(name) != current.get(name)
        ]
    if differences:
        raise ValueError(
            f"{directory.config_path} differs from the config of its checkpoints: {'; '.join(differences)}. "
            "Revert the change. To continue from these weights with other settings, train with init_from."
        )


def read_stored_config(checkpoint: Checkpoint) -> Config:
    """The config at the time of `checkpoint`, which must have format 2 or later."""
    return migrate_config(tomllib.loads(checkpoint.extras["config"]), checkpoint.format)


def _flatten_settings(config: Config) -> dict[str, str]:
    """The JSON of each setting that must not change, by dotted name."""
    flat: dict[str, object] = {}
    for name, value in config.to_dict().items():
        if name not in _EDITABLE_SETTINGS:
            flat |= (
                {f"{name}.{key}": entry for key, entry in value.items()} if isinstance(value, dict) else {name: value}
            )
    flat["the order of sweep"] = list(config.sweep)  # it determines the order of the runs
    return {name: json.dumps(value, sort_keys=True, default=str) for name, value in flat.items() if value is not None}
