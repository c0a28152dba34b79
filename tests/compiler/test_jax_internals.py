"""All private JAX use goes through `utils/jax_internals.py`, and none of it happens on import."""

import re
from pathlib import Path

import pytest
from conftest import wait_for_process
from jax.interpreters import partial_eval

import reinforce_jax as rj
from reinforce_jax.utils import jax_internals

PRIVATE_IMPORT = re.compile(r"\bjax\.(_src|interpreters)\b|from jax import .*\b(_src|interpreters)\b")
IMPORT_WITHOUT_INTERNALS = """
import sys, types

class Unavailable(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        raise SystemExit(f"importing reinforce_jax accessed jax_internals.{name}")

sys.modules["reinforce_jax.utils.jax_internals"] = Unavailable("jax_internals")
import reinforce_jax
"""


def test_no_other_source_file_uses_private_jax_modules():
    package = Path(rj.__file__).parent
    files = [path for path in package.rglob("*.py") if PRIVATE_IMPORT.search(path.read_text("utf-8"))]
    assert [path.relative_to(package).as_posix() for path in files] == ["utils/jax_internals.py"]


@pytest.mark.slow
def test_importing_the_library_accesses_no_private_name(python):
    wait_for_process(python("-c", IMPORT_WITHOUT_INTERNALS))


def test_every_listed_name_exists_in_this_jax():
    assert all(getattr(jax_internals, name) is not None for name in jax_internals._MODULE_BY_NAME)


def test_a_name_that_has_moved_raises_import_error_on_use(monkeypatch):
    monkeypatch.delattr(partial_eval, "dce_jaxpr")
    with pytest.raises(ImportError, match=r"needs jax\.interpreters\.partial_eval\.dce_jaxpr, which JAX"):
        jax_internals.dce_jaxpr(None, True)
    assert not hasattr(jax_internals, "unlisted_name")
