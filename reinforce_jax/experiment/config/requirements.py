"""The conditions under which each setting takes effect. A setting without an entry here always does."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from reinforce_jax.core.spaces import Box, read_space
from reinforce_jax.environments.host import HostEnv
from reinforce_jax.environments.suites.jumanji import JumanjiEnv
from reinforce_jax.experiment.config.preset_tables import get_preset_key
from reinforce_jax.utils.tree_paths import get_entry

TIME_LIMIT_FIELD = "max_steps_in_episode"
LAYERED_NETWORKS = ("auto", "mlp", "cnn", "gru")  # these take hidden, activation, squash and log_std
_GROUP_BASELINES = ("leave_one_out", "standardize", "greedy", "best_of")


class Requirement(NamedTuple):
    description: str
    is_met: Callable[[SimpleNamespace], bool]  # of the settings at one sweep point


def _require_one_of(name: str, *values: str) -> Requirement:
    return Requirement(f"{name} = {' or '.join(values)}", lambda point: getattr(point, name) in values)


def _require_policy_argument(name: str) -> Requirement:
    return Requirement(
        f"network = {' or '.join(LAYERED_NETWORKS)}, with no {name} in network_kwargs",
        lambda point: point.network in LAYERED_NETWORKS and name not in point.network_kwargs,
    )


def _require_network_argument(name: str) -> Requirement:
    policy = _require_policy_argument(name)
    return Requirement(
        f"{policy.description}, or else baseline = value",
        lambda point: policy.is_met(point) or (point.baseline == "value" and name not in point.value_network_kwargs),
    )


def _has_hidden_layers(point: SimpleNamespace) -> bool:
    return bool(point.hidden or point.network_kwargs.get("hidden") or point.value_network_kwargs.get("hidden"))


def _supports_gamma(point: SimpleNamespace) -> bool:
    is_undiscounted = point.baseline == "best_of" or (point.baseline == "standardize" and point.group_size)
    return point.gamma == 1 or not is_undiscounted


def _has_groups(point: SimpleNamespace) -> bool:
    return point.group_size > 1 and point.baseline in _GROUP_BASELINES


def _has_schedule(point: SimpleNamespace) -> bool:
    return point.final_rate_fraction != 1 or (point.entropy_coef != 0 and point.final_entropy_fraction != 1)


def _is_within_time_limit(point: SimpleNamespace) -> bool:
    return point.max_steps <= point.env_params.get(TIME_LIMIT_FIELD, np.inf)


_SQUASH = _require_policy_argument("squash")

REQUIREMENTS: dict[str, list[Requirement]] = {
    "max_steps": [Requirement(f"an env_params.{TIME_LIMIT_FIELD} at least as high", _is_within_time_limit)],
    "split_episodes": [Requirement("batches, which per_step does not have", lambda point: not point.per_step)],
    "gamma": [Requirement("a baseline that discounts, unlike best_of and standardize in groups", _supports_gamma)],
    "group_size": [_require_one_of("baseline", *_GROUP_BASELINES)],
    "multistart": [Requirement("a group_size of at least 2", _has_groups)],
    "whole_episode": [_require_one_of("baseline", "leave_one_out")],
    "scale_advantages": [
        Requirement("a baseline other than standardize", lambda point: point.baseline != "standardize")
    ],
    "value_coef": [_require_one_of("baseline", "value_head")],
    "value_learning_rate": [_require_one_of("baseline", "value")],
    "value_network_kwargs": [_require_one_of("baseline", "value")],
    "final_entropy_fraction": [Requirement("an entropy_coef above 0", lambda point: point.entropy_coef != 0)],
    "schedule_updates": [
        Requirement("a final_rate_fraction or final_entropy_fraction other than 1", _has_schedule),
        Requirement("no total_steps, since the schedules then run over steps", lambda point: point.total_steps is None),
    ],
    "target_return": [Requirement("evaluations, from eval_every", lambda point: point.eval_every is not None)],
    "adam_b1": [_require_one_of("optimizer", "adam", "muon")],
    "adam_b2": [_require_one_of("optimizer", "adam", "muon")],
    "hidden": [_require_network_argument("hidden")],
    "activation": [_require_network_argument("activation"), Requirement("a width in hidden", _has_hidden_layers)],
    # Every network satisfies squash = false.
    "squash": [Requirement(_SQUASH.description, lambda point: point.squash is False or _SQUASH.is_met(point))],
    "log_std": [_require_policy_argument("log_std")],
}


def find_unmet_requirements(settings: Mapping[str, Any]) -> dict[str, str]:
    """For each setting that has no effect at any sweep point, the description of its first unmet requirement."""
    unmet: dict[str, str] = {}
    for name, requirements in REQUIREMENTS.items():
        for requirement in requirements:
            if not any(map(requirement.is_met, _iterate_points(settings))):
                unmet.setdefault(name, requirement.description)
    return unmet


def _iterate_points(settings: Mapping[str, Any]) -> Iterator[SimpleNamespace]:
    sweep = settings["sweep"]
    for values in itertools.product(*sweep.values()):
        point = {**settings, **dict(zip(sweep, values, strict=True))}
        yield SimpleNamespace(**point | point["sweep_presets"].get(get_preset_key(point), {}))


def find_unmet_environment_requirements(settings: Mapping[str, Any], env: Any, env_params: Any) -> dict[str, str]:
    """Like `find_unmet_requirements`, for the requirements that depend on the environment."""
    unmet = {}
    if not any(isinstance(space, Box) for space in jax.tree.leaves(read_space(env.action_space(env_params)))):
        unmet["log_std"] = "continuous actions"
        if settings["squash"] or "squash" in settings["sweep"]:
            unmet["squash"] = "continuous actions"
    if isinstance(env, HostEnv):
        unmet["split_episodes"] = "an environment written in JAX, and this one runs in Python"
    if isinstance(env, JumanjiEnv):
        time_limit, limit_setting = getattr(env.jumanji, "time_limit", None), "env_kwargs.time_limit"
    else:
        time_limit = get_entry(env_params, TIME_LIMIT_FIELD) if hasattr(env, "is_truncated") else None
        limit_setting = f"env_params.{TIME_LIMIT_FIELD}"
    if time_limit is not None and time_limit >= 1:
        requirement = f"a higher {limit_setting}, since the environment itself stops after {time_limit} steps"
        if settings["max_steps"] > time_limit:
            unmet["max_steps"] = requirement
        if settings["env_params"].get(TIME_LIMIT_FIELD, 0) > time_limit:
            unmet["env_params"] = requirement
    return unmet


def make_no_effect_error(name: str, value: Any, requirement: str) -> ValueError:
    return ValueError(f"{name} = {value!r} would have no effect: it needs {requirement}. Omit it, or change that too.")
