"""A batch that overflows a bounded buffer gives the same update as one in an unbounded buffer."""

import jax
import jax.numpy as jnp
import optax
import pytest
import toy_environments
from assertions import assert_close
from helpers import LearnedCarryNetwork, set_size_limits
from toy_environments import KEY, Params, ToyEnvironment

import reinforce_jax as rj
from reinforce_jax.rollouts import memory_budget
from reinforce_jax.utils import memory


def make_chaotic_env(limit=60):
    """The logistic map, in which one rounding error changes everything within 30 steps. A few episodes never end."""

    def transition_fn(key, x, action, time):
        x = 3.99 * x * (1 - x) * (1 - 1e-3 * action)
        return x, x[0] * action, (time < 12) & (jax.random.uniform(key) < 0.15)

    def observe_fn(x, time):
        return jnp.tile(x, 16)

    return ToyEnvironment(
        transition_fn, lambda key: jax.random.uniform(key, (3,)), observe_fn, toy_environments.spaces.Discrete(3)
    ), Params(limit)


@pytest.mark.parametrize(
    ("network", "baseline", "devices"),
    [
        (rj.networks.MLP((4,)), rj.baselines.value_head(scale=True), 1),
        pytest.param(LearnedCarryNetwork(), rj.baselines.leave_one_out(2), 2, marks=pytest.mark.slow),
    ],
)
def test_recomputed_episodes_give_the_same_update(monkeypatch, network, baseline, devices):
    set_size_limits(monkeypatch, num_slots=4, chunk_length=4, microbatch_size=8)

    def run():
        settings = {"optimizer": optax.sgd(0.01), "normalize_observations": True, "devices": jax.devices()[:devices]}
        agent = rj.reinforce(
            *make_chaotic_env(), network=network, baseline=baseline, episodes_per_update=32, **settings
        )
        return agent.estimator.layout, agent.train(agent.init(KEY), 2)

    unbounded, expected = run()
    monkeypatch.setattr(memory_budget, "get_buffer_byte_limit", lambda: 0)
    bounded, actual = run()
    assert (
        unbounded.page_count is None
        and expected[1].env_steps.min() > devices * bounded.page_count * bounded.chunk_length
    )
    assert_close(actual, expected, 1e-4)


def test_a_long_time_limit_allocates_a_bounded_buffer():
    env = (
        ToyEnvironment(lambda key, x, action, time: (x, 1.0, time == 149), lambda key: jnp.zeros(2048)),
        Params(50_000),
    )
    agent = rj.reinforce(*env, network=toy_environments.make_sigmoid_policy(), episodes_per_update=1024)
    assert memory.count_bytes(jax.eval_shape(agent.estimator.allocate_buffer)) < 2.5 * 2**30


@pytest.mark.parametrize(
    ("groups", "files", "variables"),
    [
        ("0::/job/step", {"job/memory.max": 2**20, "job/step/memory.max": "max"}, {}),
        ("0::/", {"memory.max": 2**20}, {}),
        ("3:cpu:/a\n4:memory:/slurm/job", {"memory/slurm/job/memory.limit_in_bytes": 2**20}, {}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 2**20}, {}),
        ("", {}, {"SLURM_MEM_PER_NODE": "1"}),
        ("", {}, {"SLURM_MEM_PER_CPU": "1", "SLURM_CPUS_ON_NODE": "1", "SLURM_MEM_PER_NODE": "0"}),
    ],
)
def test_the_memory_limits_of_the_process_apply(monkeypatch, tmp_path, groups, files, variables):
    for name, text in (files | {"cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert memory.get_free_memory() == memory.get_total_memory() == 2**20
