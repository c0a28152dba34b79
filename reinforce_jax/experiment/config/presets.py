"""Configs from a preset, a config file and command-line flags."""

import tomllib
from pathlib import Path
from typing import Any

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.merging import combine_overrides, make_preset_values
from reinforce_jax.experiment.config.preset_tables import check_preset_names
from reinforce_jax.experiment.config.settings import validate_settings
from reinforce_jax.experiment.storage import format_1


def preset(env: str, algorithm: str = "default", **settings: Any) -> Config:
    """Create a config from the tuned settings of an environment, or from those of a named algorithm.

    >>> preset("CartPole-v1", algorithm="vanilla", num_updates=500).gamma
    0.98

    Args:
        env: a gymnax id, `SUITE/ID` or `module:factory`.
        algorithm: "default" for the tuned settings, or a name that `reinforce-jax list` shows.
        **settings: overrides, as in `Config.replace`.

    Returns:
        The `Config`.
    """
    env_kwargs = validate_settings(settings).get("env_kwargs", {})
    check_preset_names(env, algorithm)
    return Config(**make_preset_values(env, algorithm, env_kwargs)).replace(**settings)


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Write each setting as name = value, with strings in quotes."
        ) from error


def resolve_config(flags: dict[str, Any], path: Path | None) -> Config:
    """Apply the preset, then the file, then the flags. A run's stored config is complete and replaces the preset."""
    file_settings, flags = read_settings(path) if path else {}, dict(flags)
    if format_1.is_stored_config(file_settings):
        file_settings = format_1.migrate_settings(file_settings)
    is_complete = file_settings.keys() >= Config().to_dict().keys()
    preset_names = {}
    for name in ("env", "algorithm"):
        flag_value, file_value = flags.pop(name, None), file_settings.pop(name, None)
        if None not in (flag_value, file_value) and flag_value != file_value:
            raise ValueError(
                f"{path} sets {name} = {file_value!r}, but the command line has {flag_value!r}. Change one of them."
            )
        if (value := file_value if flag_value is None else flag_value) is not None:
            preset_names[name] = value
    for settings in (file_settings, flags):
        if swept_envs := validate_settings({"sweep": settings.get("sweep", {})})["sweep"].get("env"):
            preset_names.setdefault("env", swept_envs[0])
    if "env" not in preset_names:
        raise ValueError("No environment is specified. Pass one, as in `reinforce-jax train CartPole-v1`.")
    check_preset_names(preset_names["env"], preset_names.get("algorithm", "default"))
    try:
        file_settings = validate_settings(file_settings)
        stored_config = Config.from_dict(preset_names | file_settings) if is_complete else None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if stored_config:
        return stored_config.replace(**flags)
    return preset(**preset_names, **combine_overrides(file_settings, validate_settings(flags)))
