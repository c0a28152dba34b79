"""Look-ups in `presets.toml`."""

import functools
import itertools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from reinforce_jax.agents import defaults
from reinforce_jax.environments.registry import check_name
from reinforce_jax.utils.validation import make_unknown_name_error


@functools.cache
def load_preset_tables() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text("utf-8"))


def list_algorithms() -> list[str]:
    return ["default", *load_preset_tables()["algorithms"]]


def check_preset_names(env: str, algorithm: str) -> None:
    if algorithm not in list_algorithms():
        raise make_unknown_name_error("algorithm", algorithm, list_algorithms())
    if ":" not in env and env not in load_preset_tables()["environments"]:
        check_name(env, load_preset_tables()["environments"])


def get_preset_settings(env: str, algorithm: str, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in which a preset differs from the defaults, for the problem size in `env_kwargs`."""
    settings = load_preset_tables()["environments"].get(env, {})
    for name, settings_by_size in load_preset_tables()["sizes"].get(env, {}).items():
        for min_size, overrides in settings_by_size.items():
            if isinstance(size := env_kwargs.get(name), int) and size >= int(min_size):
                settings = settings | overrides
    if algorithm_settings := load_preset_tables()["algorithms"].get(algorithm):
        settings = {"max_steps": settings.get("max_steps", 0), **load_preset_tables()["textbook"], **algorithm_settings}
    return {"schedule_updates": settings.get("num_updates", defaults.SCHEDULE_UPDATES), **settings}


def get_preset_key(settings: Mapping[str, Any]) -> str:
    """The key in `sweep_presets`."""
    return f"{settings['env']} {settings['algorithm']}"


def get_swept_presets(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The preset of each point of a sweep over `env` or `algorithm`, by key."""
    presets = {}
    axes = (settings["sweep"].get(name, [settings[name]]) for name in ("env", "algorithm"))
    for env, algorithm in itertools.product(*axes):
        check_preset_names(env, algorithm)
        key = get_preset_key({"env": env, "algorithm": algorithm})
        presets[key] = get_preset_settings(env, algorithm, settings["env_kwargs"])
    return presets
