"""The configuration of an experiment."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reinforce_jax.agents.agent import Agent
from reinforce_jax.experiment.config import merging
from reinforce_jax.experiment.config.agent_factory import build_agent
from reinforce_jax.experiment.config.imports import load_environment
from reinforce_jax.experiment.config.requirements import find_unmet_environment_requirements, find_unmet_requirements
from reinforce_jax.experiment.config.settings import SETTINGS, Settings, validate_settings


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    """The settings of an experiment. `reinforce-jax train --help` describes each field.

    The defaults suit an unknown environment, at any scale of rewards and observations. A setting that differs from
    its default either takes effect or raises a `ValueError`.
    """

    def __post_init__(self) -> None:
        for name, value in merging.complete_settings(self.get_values()).items():
            object.__setattr__(self, name, value)

    @staticmethod
    def from_dict(settings: Mapping[str, Any]) -> Config:
        """Like `Config(**settings)`, but an unknown name raises a `ValueError` that suggests the nearest."""
        return Config(**validate_settings(settings))

    def to_dict(self) -> dict[str, Any]:
        """The contents of a config file. TOML has no None, so unset values are omitted."""
        return {name: value for name, value in self.get_values().items() if value is not None}

    def get_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def replace(self, **settings: Any) -> Config:
        """Copy this config with some settings changed. Equal configs give equal results.

        An existing setting that the change makes inactive is reset to its default. One that the change makes active
        takes its value from the preset of `env` and `algorithm`.

        Args:
            **settings: the new values, each of which must take effect. Tables such as `env_params` are merged by key.

        Returns:
            The new `Config`.
        """
        return Config(**merging.replace_settings(self.get_values(), validate_settings(settings)))

    def select_point(self, point: Mapping[str, Any]) -> Config:
        """This config with the swept settings in `point`, by dotted name, fixed. The others stay swept."""
        return Config(**merging.select_point(self.get_values(), point))

    def environment(self) -> tuple[Any, Any]:
        """Create the environment.

        Returns:
            `(env, env_params)`, with `env_kwargs` and `env_params` applied.
        """
        return load_environment(self.env, self.env_kwargs, self.env_params)

    def check_effects(self, env: Any, env_params: Any) -> None:
        """Reject the settings and sweep axes that would have no effect in `env`."""
        values = self.get_values()
        unmet = find_unmet_requirements(values) | find_unmet_environment_requirements(values, env, env_params)
        merging.reject_inactive_settings(unmet, values)
        merging.reject_inactive_axes(unmet, self.sweep)

    def agent(self) -> Agent:
        """Build the agent that these settings describe, ignoring `sweep`.

        Returns:
            An `Agent` in a new instance of the environment.
        """
        values, (env, env_params) = self.get_values(), self.environment()
        merging.reject_inactive_settings(find_unmet_environment_requirements(values, env, env_params), values)
        return build_agent(values, env, env_params)
