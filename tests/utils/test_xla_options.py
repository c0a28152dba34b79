import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import cpu_only

import reinforce_jax as rj
from reinforce_jax.rollouts.size_heuristics import select_compiler_options
from reinforce_jax.utils import xla_options

pytestmark = cpu_only
OPTIMIZATION_LEVEL, VECTOR_WIDTH = "xla_backend_optimization_level", "xla_cpu_prefer_vector_width"


@pytest.mark.parametrize(("env", "options"), [("CartPole-v1", {OPTIMIZATION_LEVEL: 1}), ("Breakout-MinAtar", {})])
def test_the_optimization_level_depends_on_the_observation_size_unless_set_in_xla_flags(monkeypatch, env, options):
    policy = rj.reinforce(*rj.make(env)).estimator.policy
    monkeypatch.setenv("XLA_FLAGS", "")
    assert select_compiler_options(policy) == options | {VECTOR_WIDTH: 512}
    monkeypatch.setenv("XLA_FLAGS", f"--{OPTIMIZATION_LEVEL}=2 --{VECTOR_WIDTH}=256")
    assert select_compiler_options(policy) == xla_options.get_o0_options() == {}


@pytest.mark.slow
def test_an_agent_with_compiler_options_runs_inside_transformations(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    env, params = rj.make("CartPole-v1")

    def update_and_evaluate(gamma):
        agent = rj.reinforce(env, params, gamma=gamma, max_steps=8, episodes_per_update=2)
        state, metrics = agent.update(agent.init(jax.random.key(0)))
        return metrics.loss, agent.evaluate(state, jax.random.key(1), 2).returns

    expected = update_and_evaluate(0.9)
    mapped = rj.select_run(jax.vmap(update_and_evaluate)(jnp.array([0.9])), 0)
    for actual in (mapped, rj.select_run(rj.spread(update_and_evaluate)(jnp.array([0.9])), 0)):
        np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"num_seeds": 2}, {"split_episodes": True}])
def test_a_new_run_compiles_each_program_once_and_off_the_main_thread(tmp_path, settings):
    was_on_main_thread = []

    def record_compilation(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and fun_name in ("jit(mapped)", "jit(_map_shards)"):
            was_on_main_thread.append(threading.current_thread() is threading.main_thread())

    config = rj.preset("toy_environments:make_bandit", num_updates=2, episodes_per_update=16, hidden=[], **settings)
    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        rj.train(config, tmp_path / "run", will_evaluate=True).evaluate()
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert was_on_main_thread == [False] * 3  # initialisation, training and evaluation
