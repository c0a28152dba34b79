"""The agent's guarantees: purity, a single compilation, and no non-finite update."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close, assert_same
from conftest import cpu_only
from toy_environments import KEY, make_fixed_network, make_keys

import reinforce_jax as rj


@pytest.fixture(scope="module")
def agent():
    return rj.reinforce(*toy_environments.make_cart_pole(60), baseline=rj.baselines.value())


def test_a_run_is_the_same_when_split_saved_and_restored(agent, tmp_path):
    final_state, history = agent.train(agent.init(KEY), 10)
    rj.save(tmp_path, agent.train(agent.init(KEY), 5)[0])
    state, metrics = agent.update(rj.restore(tmp_path, like=agent.init(jax.random.key(9))))
    assert_same(metrics, rj.select_run(history, 5))
    assert_same(agent.train(state, 4)[0], final_state)
    assert (
        final_state.env_steps == history.env_steps.sum()
        and final_state.observation_stats["observation"].size == final_state.env_steps
    )


def test_calls_do_not_mutate_their_arguments(agent):
    state = agent.train(agent.init(KEY), 3)[0]
    copy = jax.device_get(state)
    first, result = agent.update(state), agent.evaluate(state, KEY, 8)
    agent.train(first[0], 3)
    assert_same((state, agent.update(state), agent.evaluate(state, KEY, 8)), (copy, first, result))
    assert_same(result.returns, result.lengths)


@pytest.mark.slow
def test_updates_work_under_scan(agent):
    scanned = jax.jit(lambda state: jax.lax.scan(lambda s, _: agent.update(s), state, length=2))(agent.init(KEY))
    assert_close(scanned, agent.train(agent.init(KEY), 2), 1e-4)


def test_many_updates_trace_once():
    traces = []
    network = make_fixed_network(0.0, lambda z, observation: traces.append(1) or jnp.stack([0.0, z]))
    agent = rj.reinforce(*toy_environments.make_bandit(), network=network)
    state, _ = agent.update(agent.init(KEY))
    before = len(traces)
    agent.train(agent.update(agent.update(state)[0])[0], 7)
    assert len(traces) == before


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_updates(agent):
    def get_temporary_bytes(updates):
        train = jax.jit(lambda state: agent.train(state, updates))
        return train.lower(agent.init(KEY)).compile().memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes(20_000) < get_temporary_bytes(2000) + 18_000 * 32  # 32 bytes of metrics for each


def test_vmap_over_keys_and_hyperparameters_compiles_once_and_agrees_with_separate_runs():
    env, params = toy_environments.make_cart_pole(60)
    chex.clear_trace_counter()

    @chex.assert_max_traces(1)
    def run_traced_once(*args):
        return run(*args)

    def run(key, rate, gamma, gravity):
        agent = rj.reinforce(
            env, params.replace(gravity=gravity), optimizer=optax.adam(rate), gamma=gamma, entropy_coef=rate
        )
        state, history = agent.train(agent.init(key), 3)
        return state.params, history.env_steps

    hyperparameters = [(0.01, 0.9, 9.8), (0.003, 1.0, 20.0)]
    sweep = jax.jit(jax.vmap(jax.vmap(run_traced_once, (0, None, None, None)), (None, 0, 0, 0)))
    sweep(make_keys(3), *jnp.array(hyperparameters[::-1]).T)
    grid = sweep(make_keys(3), *jnp.array(hyperparameters).T)
    assert_close(rj.select_run(grid, (1, 2)), run(make_keys(3)[2], *hyperparameters[1]), 1e-3)


def test_acting_and_evaluating_use_the_stored_statistics():
    """The observation is always 5, and the policy takes action 1 when its input is above 2."""
    env = toy_environments.make_one_step_env(lambda data, action: action, reset_fn=lambda key: jnp.array(5.0))
    network = make_fixed_network(0.0, lambda _, x: jnp.stack([0.0, 100 * (x - 2)]))
    agent = rj.reinforce(*env, network=network, normalize_observations=True)
    initial = agent.init(KEY)
    trained = agent.update(initial)[0]
    assert [agent.evaluate(state, KEY, 4).returns.mean() for state in (initial, trained)] == [1, 0]
    assert [agent.act(state, 5.0, KEY) for state in (initial, trained)] == [1, 0]


@pytest.mark.parametrize("start", [2**31 - 5, 2**32 - 5, 2**40])
def test_the_step_count_does_not_overflow(agent, start):
    state = agent.init(KEY).replace(step_words=jnp.asarray(np.array([start % 2**32, start >> 32], np.uint32)))
    state, metrics = agent.update(state)
    assert state.env_steps == start + int(metrics.env_steps)


@pytest.mark.parametrize(
    ("make_agent", "reward", "observation", "apply"),
    [
        (rj.reinforce, np.nan, 0.0, lambda z, x: jnp.stack([0.0, z])),
        (rj.per_step_reinforce, np.inf, 0.0, lambda z, x: jnp.stack([0.0, z])),
        (rj.reinforce, 1.0, np.nan, lambda z, x: jnp.stack([0.0, z])),
        (rj.reinforce, 1.0, 0.0, lambda z, x: jnp.stack([0.0, jnp.sqrt(z)])),
    ],
)
def test_a_non_finite_update_is_skipped_and_flagged(make_agent, reward, observation, apply):
    env = toy_environments.make_one_step_env(
        lambda data, action: reward * (1 + action), reset_fn=lambda key: jnp.array(observation)
    )
    agent = make_agent(*env, network=make_fixed_network(0.0, apply), normalize_observations=True)
    before = agent.init(KEY)
    with pytest.warns(RuntimeWarning, match="2 of 2 updates were skipped"):
        after, history = agent.train(before, 2)
    assert history.skipped.all() and after.update == 2
    assert_same((after.weights, after.opt_state), (before.weights, before.opt_state))


def test_optimisers_that_keep_flags_or_infinities_work(tmp_path):
    clip = optax.inject_hyperparams(optax.clip)(jnp.inf)
    optimizer = optax.apply_if_finite(optax.chain(clip, optax.sgd(1.0)), 3)
    agent = rj.reinforce(
        *toy_environments.make_bandit(), network=toy_environments.make_sigmoid_policy(), optimizer=optimizer
    )
    state, history = agent.train(agent.init(KEY), 3)
    rj.save(tmp_path, state)
    assert not history.skipped.any() and rj.restore(tmp_path, state).params > 0.3


@pytest.mark.slow
def test_training_continues_after_a_skipped_update():
    settings = {"network": rj.networks.Recurrent((8,)), "optimizer": optax.adam(1e-2), "episodes_per_update": 16}
    agent = rj.reinforce(*toy_environments.make_nan_bandit(0.02), **settings)
    with pytest.warns(RuntimeWarning, match="non-finite reward"):
        _, history = agent.train(agent.init(KEY), 100)
    assert_same(history.skipped, np.isnan(history.episode_return))
    assert 10 < history.skipped.sum() < 50 and np.nanmean(history.episode_return[-20:]) > 0.95


def test_best_of_k_keeps_the_best_of_the_same_starts():
    env = toy_environments.make_one_step_env(lambda data, action: data + action, reset_fn=jax.random.uniform)
    agent = rj.reinforce(*env, network=toy_environments.make_sigmoid_policy())
    state = agent.init(KEY)
    greedy, best = agent.evaluate(state, KEY, 4000, greedy=True), agent.evaluate(state, KEY, 4000, best_of=3)
    gains = np.round(best.returns - greedy.returns, 5)
    assert set(gains.tolist()) == {0, 1} and gains.mean() == pytest.approx(1 - 0.5**3, abs=0.02)
    assert_same(agent.play(state, KEY, 4000, best_of=3).actions[0], gains)


@cpu_only
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 4, pytest.param(6, marks=pytest.mark.slow)])
def test_a_run_does_not_depend_on_the_other_runs_or_the_devices(agent, count):
    def run(key):
        return agent.train(agent.init(key), 2)

    batched = rj.spread(run)(make_keys(count))
    assert len(batched[0].update) == count
    assert_close(rj.select_run(batched, count - 1), run(make_keys(count)[-1]), 1e-4)


@cpu_only
@pytest.mark.parametrize(
    ("episodes", "baseline", "network"),
    [
        (7, rj.baselines.leave_one_out(scale=True), None),
        pytest.param(2, rj.baselines.standardize(), None, marks=pytest.mark.slow),
        pytest.param(
            8, rj.baselines.leave_one_out(2, whole_episode=True), rj.networks.Recurrent((8,)), marks=pytest.mark.slow
        ),
        pytest.param(10, rj.baselines.value_head(), None, marks=pytest.mark.slow),
    ],
)
def test_a_batch_split_over_devices_gives_the_same_updates(episodes, baseline, network):
    def run(devices):
        settings = {"baseline": baseline, "network": network, "episodes_per_update": episodes, "devices": devices}
        agent = rj.reinforce(
            *toy_environments.make_drifting_env(), optimizer=optax.sgd(0.01), normalize_observations=True, **settings
        )
        return agent.train(agent.update(agent.init(KEY))[0], 2)

    assert_close(run(jax.devices()), run(None), 1e-4)
