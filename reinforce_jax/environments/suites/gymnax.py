"""gymnax: classic control, MinAtar and bsuite. Its interface needs no adapter."""

from typing import Any

from reinforce_jax.environments.types import Env, EnvParams

PACKAGE = "gymnax"


def list_ids() -> list[str]:
    import gymnax

    return sorted(gymnax.registered_envs)


def make_environment(name: str, /, **kwargs: Any) -> tuple[Env, EnvParams]:
    import gymnax

    return gymnax.make(name, **kwargs)
