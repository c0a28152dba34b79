"""The memory that a run is allowed to count on."""

import sys
import types

import jax
import psutil
import pytest
from conftest import wait_for_process

from reinforce_jax.utils import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        ({"bytes_limit": 100, "bytes_in_use": 30}, (100, 70)),
        ({"bytes_limit": 100}, (100, 100)),
        ({"bytes_in_use": 30}, (2**20, 2**20)),
        (None, (2**20, 2**20)),
    ],
)
def test_an_accelerator_may_report_only_some_statistics(monkeypatch, stats, expected):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    monkeypatch.setattr(memory, "is_cpu_backend", lambda: False)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=lambda: stats)])
    assert (memory.get_total_memory(), memory.get_free_memory()) == expected


@pytest.mark.parametrize(("name", "expected_free"), [("RLIMIT_AS", 400), ("RLIMIT_DATA", 800)])
def test_a_resource_limit_counts_less_what_is_in_use(monkeypatch, name, expected_free):
    limits = {getattr(psutil, name): (1000, 1000)}
    monkeypatch.setattr(memory, "is_cpu_backend", lambda: True)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, resource: limits.get(resource, (psutil.RLIM_INFINITY,) * 2))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(vms=600, data=200))
    assert (memory.get_total_memory(), memory.get_free_memory()) == (1000, expected_free)


@pytest.mark.slow
def test_a_batch_beyond_the_address_space_limit_is_rejected_before_anything_is_written(python, tmp_path):
    script = """
import resource, sys, jax, psutil
from reinforce_jax.cli import commands, main
commands.configure = lambda **_: jax.devices()
jax.devices()
limit = psutil.Process().memory_info().vms + 2 * 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main("train CartPole-v1 --episodes-per-update 300000".split()))
"""
    assert "do not fit in memory" in wait_for_process(python("-c", script), 2)[1]
    assert not list(tmp_path.iterdir())
