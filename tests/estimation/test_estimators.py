"""The mean of many gradient estimates, against the exact gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from toy_environments import KEY, make_fixed_network, make_keys, make_sigmoid_policy

import reinforce_jax as rj

baselines = rj.baselines
UNBIASED = ["none", "leave_one_out", "groups", "whole_episode", "value", "value_head"]
MOSTLY_SLOW = [
    name if name in ("leave_one_out", "value") else pytest.param(name, marks=pytest.mark.slow) for name in UNBIASED
]


def make_agent(env, name, params, logits, episodes=4, **settings):
    """The value functions are fixed and wrong, which an unbiased baseline may be."""

    def value(observation):
        return 1.5 - 2.0 * observation.astype(jnp.float32)

    baseline = {
        "none": None,
        "leave_one_out": baselines.leave_one_out(),
        "groups": baselines.leave_one_out(2),
        "whole_episode": baselines.leave_one_out(2, whole_episode=True),
        "value": baselines.value(make_fixed_network(1.0, lambda weight, observation: weight * value(observation))),
        "value_head": baselines.value_head(),
    }[name]
    apply = (lambda p, observation: (logits(p, observation), value(observation))) if name == "value_head" else logits
    settings = {"optimizer": optax.sgd(1.0), "episodes_per_update": episodes, "gamma": 1.0} | settings
    return rj.reinforce(*env, network=make_fixed_network(params, apply), baseline=baseline, **settings)


def assert_unbiased(agent, exact, count, precision):
    """With plain SGD at rate 1, what one update adds to the parameters is the estimate."""

    def estimate(key):
        state = agent.init(key)
        return agent.update(state)[0].params - state.params

    estimates = np.asarray(jax.jit(jax.vmap(estimate))(make_keys(count)), float)
    error = estimates.std(0, ddof=1) / np.sqrt(count)
    assert np.all(error < precision), "too noisy to show a bias"
    assert np.all(np.abs(estimates.mean(0) - exact) < 4 * error)


@pytest.mark.parametrize("name", UNBIASED)
def test_bandit(name):
    # A batch mean that included the episode itself would give 0.125.
    assert_unbiased(
        make_agent(toy_environments.make_bandit(), name, 0.0, make_sigmoid_policy()[1], episodes=2), 0.25, 8000, 0.01
    )


def compute_corridor_value(z):
    p = jax.nn.sigmoid(z)
    return (2 * p - 4) / (p * (1 - p))


@pytest.mark.parametrize("name", UNBIASED)
@pytest.mark.slow
def test_short_corridor(name):
    assert jax.grad(compute_corridor_value)(0.0) == 2
    assert_unbiased(
        make_agent(toy_environments.make_corridor(), name, 0.0, make_sigmoid_policy()[1], episodes=32), 2, 4000, 0.12
    )


@pytest.mark.parametrize("name", MOSTLY_SLOW)
def test_tabular_problem(name):
    problem = toy_environments.TabularProblem(seed=UNBIASED.index(name))
    agent = make_agent(
        problem.env(),
        name,
        problem.logits,
        lambda table, state_index: table[state_index],
        16,
        gamma=0.6,
        discount_gradient=True,
    )
    assert_unbiased(agent, jax.grad(problem.value)(problem.logits, 0.6), 16_000, 0.005)


def test_clipped_gaussian():
    """The reward is the clipped action, so the gradient is the probability of falling inside the box."""
    from scipy.stats import norm

    env = toy_environments.make_one_step_env(lambda data, action: action[0], actions=rj.spaces.Box(-1, 1, (1,)))
    agent = make_agent(env, "leave_one_out", 0.5, lambda mean, _: rj.Gaussian(mean[None], 0.0), 16)
    assert_unbiased(agent, norm.cdf(0.5) - norm.cdf(-1.5), 4000, 0.005)


def test_corridor_converges_to_the_optimal_probability():
    optimizer = optax.sgd(optax.linear_schedule(0.05, 0, 400))
    agent = make_agent(
        toy_environments.make_corridor(), "leave_one_out", -1.0, make_sigmoid_policy()[1], 128, optimizer=optimizer
    )
    state, _ = agent.train(agent.init(KEY), 400)
    assert jax.nn.sigmoid(state.params) == pytest.approx(2 - np.sqrt(2), abs=0.02)
    assert agent.evaluate(state, KEY, 40_000).returns.mean() == pytest.approx(-11.656854, abs=0.2)


def test_long_episodes_count_as_much_as_short_ones():
    env = toy_environments.make_timed_env(lambda key: 1 + 99 * toy_environments.flip_coin(key), 100)
    agent = rj.reinforce(*env, network=make_sigmoid_policy(), episodes_per_update=600)
    _, history = agent.train(agent.init(KEY), 50)
    assert history.episode_return.mean() == pytest.approx(50.5, abs=4 * 49.5 / np.sqrt(30_000))
    np.testing.assert_allclose(history.env_steps, 600 * history.episode_return, rtol=1e-6)


@pytest.mark.parametrize(("name", "variance"), [("none", 1 / 16 / 8), ("leave_one_out", 1 / 8 / (8 * 7))])
def test_diagnostics_match_the_bandits_closed_form(name, variance):
    """Alone an episode gives a/2, of variance 1/16. Leave-one-out gives the sample variance of N fair coins."""
    agent = make_agent(toy_environments.make_bandit(), name, 0.0, make_sigmoid_policy()[1], episodes=8)
    report = rj.gradient_diagnostics(agent, agent.init(KEY), KEY, 20_000)
    assert report.mean == pytest.approx(-0.25, rel=0.01)
    assert (report.variance, report.noise) == pytest.approx((variance, variance), rel=0.08)
    assert report.signal_to_noise == pytest.approx(0.25**2 / variance, rel=0.08)
    assert report.critical_episodes == pytest.approx(8 * variance / 0.25**2, rel=0.08)


def test_diagnostics_do_not_mistake_noise_for_signal():
    env = toy_environments.make_one_step_env(lambda data, action: 1.0)
    agent = make_agent(env, "none", jnp.zeros((2, 400)), lambda table, _: table.sum(1), episodes=1)
    signals = [rj.gradient_diagnostics(agent, agent.init(KEY), key, 100).signal for key in make_keys(20)]
    assert np.median(signals) == 0  # the squared mean alone would give about noise / 100
