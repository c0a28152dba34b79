"""Inputs that could give a plausible wrong result. Each gives the correct result, or an error that names the cause."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close, assert_same
from conftest import cpu_only, wait_for_process
from helpers import collect_next_episodes, set_size_limits
from jax.experimental import checkify
from toy_environments import KEY, Params, ToyEnvironment, make_fixed_network, make_keys, make_sigmoid_policy

import reinforce_jax as rj


@pytest.mark.parametrize("has_carry", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_half_precision_weights_get_the_single_precision_gradient(has_carry):
    """Without a baseline the bandit's gradient is half the mean reward, summed here over hundreds of microbatches."""
    network = make_fixed_network(jnp.bfloat16(0), lambda z, _: jnp.stack([0, z]))
    if has_carry:
        network = (network[0], lambda z, carry, _: (carry + 1, jnp.stack([0, z])), lambda *_: 0)
    agent = rj.reinforce(*toy_environments.make_bandit(), network=network, baseline=None, episodes_per_update=2**17)
    metrics = agent.update(agent.init(KEY))[1]
    assert metrics.grad_norm == pytest.approx(float(metrics.episode_return) / 2, rel=0.01)


@pytest.mark.parametrize("chunk_length", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_a_recurrent_network_is_never_stepped_past_the_end(monkeypatch, chunk_length):
    """It divides by the number of remaining steps, which would reach 0. Episodes last 1 or 3 steps."""
    set_size_limits(monkeypatch, num_slots=8, chunk_length=chunk_length, microbatch_size=8)
    network = (
        lambda key, _: jnp.array(0.5),
        lambda z, remaining, x: (remaining - 1, jnp.stack([0.0, z / remaining + z / (x[1] + remaining - 3)])),
        lambda z, first: jnp.array(3.0),
    )
    env, _ = toy_environments.make_timed_env(lambda key: 1 + 2 * toy_environments.flip_coin(key), 0)
    agent = rj.reinforce(env, Params(10), network=network, optimizer=optax.sgd(1.0), baseline=None, gamma=1.0)
    state, metrics = agent.update(agent.init(KEY))
    gradients = []
    for x, actions, _ in collect_next_episodes(agent, agent.init(KEY)):
        gain = 1 / (3 - x[:, 0]) + 1 / (x[:, 1] - x[:, 0])
        gradients.append(((actions - jax.nn.sigmoid(0.5 * gain)) * gain * (x[:, 1] - x[:, 0])).sum())
    assert not metrics.skipped and state.params == pytest.approx(0.5 + np.mean(gradients), abs=1e-5)


def test_permuting_the_same_rewards_gives_no_gradient():
    rewards = jnp.array([0.1, 2.3, -7.7, 0.9, 13.1, 5.3])

    def transition_fn(key, remaining, action, time):
        return remaining.at[action].set(False), rewards[action], False

    env = ToyEnvironment(
        transition_fn,
        lambda key: jnp.ones(6, bool),
        lambda remaining, time: {"action_mask": remaining},
        toy_environments.spaces.Discrete(6),
    )
    baseline = rj.baselines.leave_one_out(whole_episode=True, scale=True)
    agent = rj.reinforce(
        env, Params(6), network=make_fixed_network(jnp.zeros(6), lambda z, _: z), baseline=baseline, gamma=1.0
    )
    assert not agent.train(agent.init(KEY), 20)[1].grad_norm.any()


def test_huge_observations_never_overflow_the_statistics():
    env = toy_environments.make_one_step_env(
        lambda x, action: 1.0 * (action == (x > 0)),
        reset_fn=lambda key: 1e25 * (2.0 * toy_environments.flip_coin(key) - 1),
    )
    agent = rj.reinforce(
        *env, network=make_fixed_network(0.0, lambda z, x: jnp.stack([0.0, z * x])), normalize_observations=True
    )
    state, history = agent.train(agent.init(KEY), 1000)
    assert not history.skipped.any() and state.observation_stats["observation"].std == pytest.approx(1e25, rel=0.01)


@pytest.fixture(scope="module")
def agent():
    return rj.reinforce(*toy_environments.make_cart_pole(20))


def test_a_state_of_another_agent_is_rejected(agent):
    state, env = agent.init(KEY), toy_environments.make_cart_pole(20)
    for settings, message in [
        ({"network": agent.network}, r"observation_stats.observation.size is \[\] in the state and absent.*normalize_"),
        ({"baseline": rj.baselines.value()}, "value_params.* is absent in the state.*baseline"),
        ({"network": nn.Dense(2)}, "params.params.*network"),
    ]:
        other = rj.reinforce(*env, **settings)
        for call, arguments in [
            ("update", ()),
            ("evaluate", (KEY, 2)),
            ("play", (KEY, 2)),
            ("act", (np.zeros(4), KEY)),
        ]:
            with pytest.raises(ValueError, match=message):
                getattr(other, call)(state, *arguments)
    with pytest.raises(ValueError, match="opt_state.*optimizer"):
        rj.reinforce(*env, optimizer=optax.sgd(0.1)).train(state, 1)


def test_nan_never_gives_a_valid_action(agent):
    state = agent.init(KEY)
    nan_state = state.replace(params=jax.tree.map(lambda x: x * np.nan, state.params))
    assert (
        np.isnan(agent.evaluate(nan_state, KEY, 3).returns).all()
        and np.isfinite(agent.evaluate(state, KEY, 3).returns).all()
    )
    with pytest.raises(ValueError, match="observation is not finite"):
        agent.act(state, np.array([0, np.nan, 0, 0]), KEY)
    with pytest.raises(ValueError, match="weights"):
        agent.act(nan_state, np.zeros(4), KEY)


def test_skipped_updates_give_a_warning_and_evaluations_nan():
    env = toy_environments.make_one_step_env(lambda data, action: action, reset_fn=lambda key: jnp.array(jnp.inf))
    agent = rj.reinforce(*env, network=make_fixed_network(0.0, lambda z, x: jnp.stack([0.0, z * x])))
    with pytest.warns(RuntimeWarning, match="3 of 3 updates were skipped.*update 1, with a non-finite observation"):
        state, _ = agent.train(agent.init(KEY), 3)
    assert np.isnan(agent.evaluate(state, KEY, 2).returns).all()


def test_a_step_budget_ends_a_run_exactly(agent):
    state = agent.init(KEY)
    steps = np.cumsum(agent.train(state, 5)[1].env_steps)
    update_counts = [
        agent.trainer.advance(state, 9, step_budget=budget)[0].update for budget in (steps[2], steps[2] + 1, 0, 2**32)
    ]
    assert update_counts == [3, 4, 0, 9]


def test_no_key_is_consumed_twice():
    with jax.debug_key_reuse(True):
        agent = rj.reinforce(*gymnax.make("BernoulliBandit-misc"), network=make_sigmoid_policy(), max_steps=4)
        assert agent.update(agent.init(KEY))[1].episode_length == 4


@pytest.mark.parametrize(
    ("reward_fn", "errors", "message"),
    [
        (lambda action: jnp.arange(2.0)[action + 5], checkify.index_checks, "out-of-bounds"),
        (lambda action: jnp.log(action - 5.0), checkify.nan_checks, "nan generated by primitive: log"),
    ],
)
def test_checkify_finds_an_environment_error(reward_fn, errors, message):
    agent = rj.reinforce(
        *toy_environments.make_one_step_env(lambda data, action: reward_fn(action)), network=make_sigmoid_policy()
    )
    error, _ = checkify.checkify(lambda state: agent.evaluate(state, KEY, 2), errors)(agent.init(KEY))
    assert message in error.get()


def test_gradients_may_be_accumulated_over_updates():
    agent = rj.reinforce(
        *toy_environments.make_bandit(), network=make_sigmoid_policy(), optimizer=optax.MultiSteps(optax.sgd(1.0), 4)
    )
    assert agent.train(agent.init(KEY), 3)[0].params == 0
    state, history = agent.train(agent.init(KEY), 4)
    assert state.params == pytest.approx(history.grad_norm.mean())


@pytest.mark.parametrize("optimizer", [optax.lbfgs(), optax.polyak_sgd(), optax.contrib.reduce_on_plateau()])
def test_an_optimiser_that_needs_the_loss_value_is_rejected(optimizer):
    agent = rj.reinforce(*toy_environments.make_bandit(), network=make_sigmoid_policy(), optimizer=optimizer)
    with pytest.raises(ValueError, match="does not measure the return"):
        agent.update(agent.init(KEY))


def test_runs_under_vmap_may_share_their_gradients():
    optimizer = optax.stateless(lambda gradient, _: -jax.lax.pmean(gradient, "runs"))
    agent = rj.reinforce(*toy_environments.make_bandit(), network=make_sigmoid_policy(), optimizer=optimizer)
    states, metrics = jax.vmap(agent.update, axis_name="runs")(jax.vmap(agent.init)(make_keys(3)))
    assert np.ptp(metrics.grad_norm) > 0
    assert_close(states.params, np.full(3, metrics.grad_norm.mean()))


@cpu_only
@pytest.mark.slow
def test_an_agent_inside_a_users_shard_map():
    optimizer = optax.stateless(lambda gradient, _: -jax.lax.pmean(gradient, "runs"))
    agent = rj.reinforce(*toy_environments.make_bandit(), network=make_sigmoid_policy(), optimizer=optimizer)

    def run(key):
        state, metrics = agent.update(agent.init(key[0]))
        return state.params[None], metrics.grad_norm[None]

    mesh, spec = jax.sharding.Mesh(jax.devices(), ("runs",)), jax.P("runs")
    params, norms = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))(make_keys(3))
    assert np.ptp(norms) > 0
    assert_close(params, np.full(3, norms.mean()))


def test_a_setting_may_be_mapped_with_a_state_that_is_not():
    def run_first_update(rate):
        agent = rj.reinforce(*toy_environments.make_bandit(), network=make_sigmoid_policy(), optimizer=optax.sgd(rate))
        return agent.update(agent.init(KEY))[0].params

    steps = jax.vmap(run_first_update)(jnp.array([1.0, 2.0]))
    assert steps[0] > 0
    assert_same(steps[1], 2 * steps[0])


@cpu_only
@pytest.mark.slow
def test_spread_waits_for_a_run_that_exceeds_xlas_collective_timeout(python):
    script = """
import jax, numpy as np, reinforce_jax as rj, time
jax.config.update("jax_num_cpu_devices", 2)
def run(x):
    return jax.pure_callback(lambda x: time.sleep(float(x)) or x + 1, x, x, vmap_method="sequential")
print(rj.spread(run)(np.float32([0, 0, 2.5])).tolist(), jax.jit(rj.spread(run))(np.float32([0, 2.5])).tolist())
"""
    flags = {"XLA_FLAGS": "--xla_cpu_collective_call_terminate_timeout_seconds=1"}
    assert wait_for_process(python("-c", script, env=flags))[0].strip() == "[1.0, 1.0, 3.5] [1.0, 3.5]"
