"""Aliases for the values whose structure each environment defines."""

from typing import Any

type Env = Any  # has gymnax's `reset`, `step` and `action_space`, or is a `HostEnv`
type EnvParams = Any
type EnvState = Any
type Observation = Any
type Action = Any
type SpaceTree = Any  # a pytree of `Discrete` and `Box`
