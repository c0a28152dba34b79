"""How defaults, presets and overrides combine, as pure functions of dicts of settings.

A setting is inactive if one of its requirements is unmet. An inactive override is an error, while an inactive value
from a preset or an earlier config is reset to its default.
"""

from collections.abc import Mapping
from typing import Any

from reinforce_jax.agents.defaults import SCHEDULE_UPDATES
from reinforce_jax.experiment.config.preset_tables import get_preset_key, get_preset_settings, get_swept_presets
from reinforce_jax.experiment.config.requirements import (
    REQUIREMENTS,
    TIME_LIMIT_FIELD,
    find_unmet_requirements,
    make_no_effect_error,
)
from reinforce_jax.experiment.config.settings import DEFAULTS, validate_settings
from reinforce_jax.experiment.config.validation import TABLES

type Values = dict[str, Any]  # every setting, by name
type Overrides = Mapping[str, Any]  # some settings, by name

_UNLIMITED_UPDATES = 2**31 - 1
_PRESET_SELECTORS = ("env", "algorithm")
# A baseline that makes gamma inactive compares undiscounted returns, and the stored config should show that.
_INACTIVE_VALUES = DEFAULTS | {"gamma": 1.0}


def complete_settings(values: Values) -> Values:
    """Validate `values`, and fill in those that depend on others."""
    derives_num_updates = values["num_updates"] is None
    values = validate_settings(values | {"num_updates": SCHEDULE_UPDATES} if derives_num_updates else values)
    if derives_num_updates and _has_step_budget(values):
        values["num_updates"] = _UNLIMITED_UPDATES
    if values["sweep_presets"] or _sweeps_presets(values):
        values["sweep_presets"] = _complete_sweep_presets(values)
    unmet = find_unmet_requirements(values)
    reject_inactive_settings(unmet, values)
    return values | {name: _INACTIVE_VALUES[name] for name in unmet.keys() & {"gamma"}}


def make_preset_values(env: str, algorithm: str, env_kwargs: Mapping[str, Any]) -> Values:
    preset = validate_settings(get_preset_settings(env, algorithm, env_kwargs))
    return complete_settings(reset_inactive_settings(_merge(_make_default_values(env, algorithm), preset)))


def replace_settings(values: Values, overrides: Overrides) -> Values:
    if overrides.get("algorithm", values["algorithm"]) != values["algorithm"]:
        requirement = "to be chosen first, with rj.preset(env, algorithm)"
        raise make_no_effect_error("algorithm", overrides["algorithm"], requirement)
    if _sweeps_presets(overrides):
        values = _switch_to_swept_presets(values, values["sweep"] | overrides["sweep"])
    elif not values["sweep_presets"]:
        values = values | _find_inactive_preset_values(values, values["env_kwargs"] | overrides.get("env_kwargs", {}))
    merged = _merge(values, overrides)
    unmet = find_unmet_requirements(merged)
    for name, requirement in unmet.items():
        if name in overrides and overrides[name] != _INACTIVE_VALUES[name]:
            raise make_no_effect_error(name, overrides[name], requirement)
    reject_inactive_axes(unmet, overrides.get("sweep", {}))
    return reset_inactive_settings(merged)


def select_point(values: Values, point: Mapping[str, Any]) -> Values:
    values = values | {"sweep": _omit_keys(values["sweep"], point)}
    if values["sweep_presets"] and not _sweeps_presets(values):
        preset = values["sweep_presets"][get_preset_key(values | dict(point))]
        values = _update_tables(values, preset) | {"sweep_presets": {}}
    for name, value in point.items():
        table, _, key = name.partition(".")
        values[table] = values[table] | {key: value} if key else value
    return reset_inactive_settings(values)


def combine_overrides(first: Overrides, second: Overrides) -> dict[str, Any]:
    """One set of overrides, in which `second` also takes precedence over the sweep axes of `first`."""
    combined = {**first, "sweep": _omit_fixed_axes(first.get("sweep", {}), second)}
    if "network" in first and second.get("network", first["network"]) != first["network"]:
        combined.pop("network_kwargs", None)
    return _update_tables(combined, second)


def reset_inactive_settings(values: Values) -> Values:
    return values | {name: DEFAULTS[name] for name in find_unmet_requirements(values)}


def reject_inactive_settings(unmet: Mapping[str, str], values: Values) -> None:
    for name, requirement in unmet.items():
        if values[name] != DEFAULTS[name]:
            raise make_no_effect_error(name, values[name], requirement)


def reject_inactive_axes(unmet: Mapping[str, str], sweep: Mapping[str, list]) -> None:
    for name, requirement in unmet.items():
        if name in sweep:
            raise make_no_effect_error(f"sweep.{name}", sweep[name], requirement)


def _merge(values: Values, overrides: Overrides) -> Values:
    """Apply `overrides`, after resetting the values that they supersede."""
    base = dict(values)
    if overrides.get("network", values["network"]) != values["network"] or "network" in overrides.get("sweep", {}):
        base["network_kwargs"] = {}
    if overrides.get("baseline") == "standardize" != values["baseline"]:
        base["group_size"] = 0  # with groups it is a different estimator, which must be requested explicitly
    if TIME_LIMIT_FIELD in overrides.get("env_params", {}):
        base["max_steps"] = 0
    if _has_step_budget(overrides) or ("total_steps" in overrides and values["num_updates"] == _UNLIMITED_UPDATES):
        base["num_updates"] = None
    base["sweep_presets"] = _remove_overridden(values["sweep_presets"], overrides)
    base["sweep"] = _omit_fixed_axes(values["sweep"], overrides)
    return _update_tables(base, overrides)


def _find_inactive_preset_values(values: Values, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the config's preset that it lacks because they would be inactive."""
    preset = validate_settings(get_preset_settings(values["env"], values["algorithm"], env_kwargs))
    preset.setdefault("gamma", DEFAULTS["gamma"])  # its inactive value is not its default
    return {
        name: preset[name]
        for name in preset.keys() & REQUIREMENTS.keys()
        if values[name] == _INACTIVE_VALUES[name] and name in find_unmet_requirements(values | {name: preset[name]})
    }


def _complete_sweep_presets(values: Values) -> dict[str, dict[str, Any]]:
    for key, preset in values["sweep_presets"].items():
        if not isinstance(preset, dict):
            raise ValueError(f"sweep_presets.{key} is {preset!r}. Omit sweep_presets: it is derived from sweep.")
        validate_settings(preset)
    defaults = _make_default_values(DEFAULTS["env"], DEFAULTS["algorithm"])
    overrides = {name: value for name, value in values.items() if value != defaults[name]}
    return _remove_overridden(get_swept_presets(values), overrides) | values["sweep_presets"]


def _switch_to_swept_presets(values: Values, sweep: dict[str, list]) -> Values:
    """Replace the config's preset by one for each point of `sweep`, keeping the user's overrides."""
    for name in sweep.keys() & _PRESET_SELECTORS:
        if values[name] not in (*sweep[name], DEFAULTS[name]):
            raise make_no_effect_error(name, values[name], f"to be one of sweep.{name}")
    env, algorithm = values["env"], values["algorithm"]
    defaults = _make_default_values(env, algorithm)
    base = defaults if values["sweep_presets"] else make_preset_values(env, algorithm, values["env_kwargs"])
    overrides = {name: value for name, value in values.items() if value != base[name]}
    for name in overrides.keys() & TABLES:
        overrides[name] = {key: value for key, value in overrides[name].items() if base[name].get(key) != value}
    presets = _remove_overridden(get_swept_presets(values | {"sweep": sweep}), overrides)
    return _merge(defaults, overrides | {"sweep": sweep, "sweep_presets": presets})


def _remove_overridden(presets: Mapping[str, Overrides], overrides: Overrides) -> dict[str, dict[str, Any]]:
    """Each of `presets` without the settings that `overrides` supersede."""

    def filter_preset(preset: Overrides) -> dict[str, Any]:
        kept = {name: value for name, value in preset.items() if name not in overrides or isinstance(value, Mapping)}
        for name in kept.keys() & overrides.keys():
            kept[name] = _omit_keys(kept[name], overrides[name])
        if "network" in overrides and overrides["network"] != preset.get("network", "auto"):
            kept.pop("network_kwargs", None)
        if "total_steps" in overrides or "total_steps" in overrides.get("sweep", {}):
            kept.pop("num_updates", None)
        return kept

    return {key: filter_preset(preset) for key, preset in presets.items()}


def _make_default_values(env: str, algorithm: str) -> Values:
    return DEFAULTS | {"env": env, "algorithm": algorithm, "num_updates": SCHEDULE_UPDATES}


def _has_step_budget(settings: Overrides) -> bool:
    return settings.get("total_steps") is not None or "total_steps" in settings.get("sweep", {})


def _sweeps_presets(settings: Overrides) -> bool:
    return any(name in settings.get("sweep", {}) for name in _PRESET_SELECTORS)


def _update_tables(base: Overrides, overrides: Overrides) -> dict[str, Any]:
    tables = {name: base.get(name, {}) | value for name, value in overrides.items() if isinstance(value, dict)}
    return {**base, **overrides, **tables}


def _omit_fixed_axes(sweep: Mapping[str, list], overrides: Overrides) -> dict[str, list]:
    entries = {f"{table}.{key}": value for table in TABLES for key, value in overrides.get(table, {}).items()}
    return _omit_keys(sweep, {**overrides, **entries})


def _omit_keys(table: Mapping[str, Any], omitted: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in omitted}
