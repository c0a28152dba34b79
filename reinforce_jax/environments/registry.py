"""Creates environments by name: `SUITE/ID` with `suites/SUITE.py`, and an id without a prefix with gymnax."""

import contextlib
import importlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from reinforce_jax.environments import suites
from reinforce_jax.environments.types import Env, EnvParams
from reinforce_jax.utils.validation import make_unknown_name_error

_DEFAULT_SUITE = "gymnax"
# The environments whose observations or random streams differ under `adapter_version=1`.
_VERSIONED_NAMES = re.compile(r"(envpool|navix|playground)/|jumanji/(Game2048|PacMan|Snake|Tetris)-")


def list_prefixes() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(suites.__path__) if module.name != _DEFAULT_SUITE)


def has_prefix(name: str) -> bool:
    return name.startswith(tuple(f"{suite}/" for suite in list_prefixes()))


def import_adapter(suite: str) -> ModuleType:
    return importlib.import_module(f"{suites.__name__}.{suite}")


def is_installed(suite: str) -> bool:
    return importlib.util.find_spec(import_adapter(suite).PACKAGE) is not None


def get_install_command(suite: str) -> str:
    command = f'pip install "reinforce-jax[{suite}]"'
    post_install_command = getattr(import_adapter(suite), "POST_INSTALL_COMMAND", None)
    return f"{command} && {post_install_command}" if post_install_command else command


def check_name(name: str, extra_names: Iterable[str] = ()) -> None:
    """Reject a name that is not a gymnax id and has no suite's prefix. The error may suggest one of `extra_names`."""
    if has_prefix(name):
        return
    if "/" in name:
        raise make_unknown_name_error("suite", name.partition("/")[0], list_prefixes())
    if name not in (env_ids := list_environments(_DEFAULT_SUITE)):
        hint = "`reinforce-jax list` shows the names; for a custom environment, pass module:factory"
        raise make_unknown_name_error("environment", name, [*env_ids, *extra_names], hint)


def list_environments(suite: str) -> list[str]:
    if suite not in (_DEFAULT_SUITE, *list_prefixes()):
        raise make_unknown_name_error("suite", suite, list_prefixes())
    if not is_installed(suite):
        raise ValueError(f"The suite {suite} is not installed. Run: {get_install_command(suite)}")
    with contextlib.redirect_stdout(sys.stderr):  # some suites print while loading, and stdout may be JSON
        return import_adapter(suite).list_ids()


def make_by_name(name: str, kwargs: Mapping[str, Any]) -> tuple[Env, EnvParams]:
    """Create the environment `name`, passing `kwargs` to the suite's constructor."""
    check_name(name)
    suite, env_id = name.split("/", 1) if "/" in name else (_DEFAULT_SUITE, name)
    env_ids = list_environments(suite)
    if env_id not in env_ids and ":" not in env_id:  # for Gymnasium's module:ID, importing the module registers ID
        hint = f"`reinforce-jax list {suite}` shows the names" if len(env_ids) > 20 else ""
        raise make_unknown_name_error(f"{suite} environment", env_id, env_ids, hint)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return import_adapter(suite).make_environment(env_id, **kwargs)
    except TypeError as error:
        if not kwargs:
            raise
        raise ValueError(f"{name} does not take env_kwargs {dict(kwargs)}: {error}. Correct or remove them.") from error


def get_version_1_kwargs(name: str) -> dict[str, Any]:
    """Return the `env_kwargs` under which `name` behaves as it did for runs of formats 1 and 2."""
    return {"adapter_version": 1} if _VERSIONED_NAMES.match(name) else {}
