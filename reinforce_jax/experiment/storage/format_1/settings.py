"""Converts a `config.toml` of format 1 to equivalent current settings."""

import contextlib
from collections.abc import Mapping
from typing import Any

from reinforce_jax.core.spaces import Box
from reinforce_jax.environments.gymnax_binding import infer_observation_spaces
from reinforce_jax.environments.suites.jumanji import JumanjiEnv
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.imports import load_environment
from reinforce_jax.experiment.config.merging import reset_inactive_settings
from reinforce_jax.experiment.config.requirements import (
    LAYERED_NETWORKS,
    TIME_LIMIT_FIELD,
    find_unmet_environment_requirements,
)
from reinforce_jax.experiment.config.settings import DEFAULTS, validate_settings
from reinforce_jax.networks.inputs import find_counters, has_channels_first
from reinforce_jax.utils.tree_paths import get_entry

_STORED_KEYS = frozenset(
    """env algorithm env_params env_kwargs max_steps action_repeat action_mask seed num_seeds sweep num_updates
    episodes_per_update split_episodes per_step gamma discount_gradient baseline group_size whole_episode
    scale_advantages bootstrap value_coef entropy_coef final_entropy_fraction optimizer learning_rate
    value_learning_rate final_rate_fraction schedule_updates adam_b1 adam_b2 max_grad_norm network network_kwargs
    hidden activation normalize_observations squash log_std eval_episodes eval_greedy log_every checkpoint_seconds
    checkpoint_every tensorboard""".split()  # noqa: SIM905
)


def is_stored_config(settings: Mapping[str, Any]) -> bool:
    """Recognise a config of format 1 by its keys, since it may have been copied out of its run directory."""
    return settings.keys() - {"implementation"} == _STORED_KEYS  # `resume` can add that key


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that had no effect in format 1, and make its defaults explicit."""
    settings = DEFAULTS | validate_settings({"squash": False, **stored})
    if settings["baseline"] != "leave_one_out":
        settings["group_size"] = 0
    settings["network_kwargs"] = {
        name: value
        for name, value in settings["network_kwargs"].items()
        if ":" in settings["network"] or name not in _get_ignored_arguments(settings["network"])
    }
    # A run whose environment is unavailable can still be plotted.
    with contextlib.suppress(ValueError):
        settings |= _migrate_environment_settings(settings)
    return Config.from_dict(reset_inactive_settings(settings)).to_dict()


def _get_ignored_arguments(network: str) -> tuple[str, ...]:
    return ("outputs", "simulator") if network in LAYERED_NETWORKS else ("outputs", "simulator", "squash", "log_std")


def _migrate_environment_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    env, env_params = load_environment(settings["env"], settings["env_kwargs"], settings["env_params"])
    changes = {name: DEFAULTS[name] for name in find_unmet_environment_requirements(settings, env, env_params)}
    if isinstance(env, JumanjiEnv) and settings["max_steps"]:
        changes["env_params"] = {
            name: value for name, value in settings["env_params"].items() if name != TIME_LIMIT_FIELD
        }

    observation, spaces = infer_observation_spaces(env, env_params)
    if settings["action_mask"] == "action_mask" and get_entry(observation, "action_mask") is None:
        has_nested_mask = any("action_mask" in name.split(".") for name in spaces)
        changes |= {"action_mask": ""} if has_nested_mask else {}

    input_kwargs: dict[str, Any] = {"counters": []} if find_counters(spaces) else {}
    has_transposed_image = any(isinstance(space, Box) and has_channels_first(space.shape) for space in spaces.values())
    if has_transposed_image and settings["network"] != "mlp":
        input_kwargs["channels"] = "last"
    if settings["network"] in LAYERED_NETWORKS:
        changes["network_kwargs"] = settings["network_kwargs"] | input_kwargs
    if settings["baseline"] == "value":
        changes["value_network_kwargs"] = input_kwargs
    return changes
