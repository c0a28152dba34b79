"""MuJoCo Playground: the DeepMind Control Suite, and robots. It has Brax's interface."""

from typing import Any

from reinforce_jax.environments.adapter import TimeLimitParams
from reinforce_jax.environments.suites.brax import BraxEnv
from reinforce_jax.utils.validation import make_unknown_name_error

PACKAGE = "mujoco_playground"


def list_ids() -> list[str]:
    from mujoco_playground import registry

    return sorted(registry.ALL_ENVS)


def make_environment(name: str, /, adapter_version: int = 2, **kwargs: Any) -> tuple[BraxEnv, TimeLimitParams]:
    """`kwargs` override entries of the task's config."""
    from mujoco_playground import dm_control_suite, registry
    from mujoco_playground._src.mjx_env import MENAGERIE_PATH

    if name not in dm_control_suite.ALL_ENVS and not MENAGERIE_PATH.exists():
        raise ValueError(
            f"playground/{name} needs the robots of MuJoCo Menagerie, which Playground clones from GitHub. To fetch "
            f"""them once, run: python -c "import mujoco_playground as p; p.registry.load('{name}')" """.rstrip()
        )
    config = registry.get_default_config(name)
    for field in kwargs:
        if field.partition(".")[0] not in config:
            raise make_unknown_name_error(f"entry of {name}'s config", field, config)
    # The default implementation, Warp, needs buffers sized for the full batch and is fast only on a GPU.
    env = registry.load(name, config, {"impl": "jax", **kwargs})
    action_repeat = 1 if adapter_version == 1 else kwargs.get("action_repeat", config.action_repeat)
    return BraxEnv(env, adapter_version, action_repeat), TimeLimitParams(config.episode_length)
