"""Hooks, tracked entries and the baselines of groups, against exact gradients and plain loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close, assert_same
from conftest import cpu_only
from helpers import LearnedCarryNetwork, collect_next_episodes, compute_reference_returns, set_size_limits
from toy_environments import KEY, Params, ToyEnvironment, make_fixed_network, make_sigmoid_policy

import reinforce_jax as rj

baselines = rj.baselines
PLAIN_SGD = {"optimizer": optax.sgd(1.0), "gamma": 1.0}


def assert_mean_gradient(agent, exact, batches=4000, precision=0.01):
    report = rj.gradient_diagnostics(agent, agent.init(KEY), KEY, batches)
    error = np.sqrt(report.variance / batches)
    assert np.all(error < precision), "too noisy to show a bias"
    assert np.all(np.abs(-report.mean - exact) <= 4 * error + 1e-6)


@pytest.mark.parametrize(("size", "exact"), [(2, 0.25), (4, 0.125)])
def test_best_of_gives_the_gradient_of_the_expected_best(size, exact):
    agent = rj.reinforce(
        *toy_environments.make_bandit(), network=make_sigmoid_policy(), baseline=baselines.best_of(size)
    )
    assert_mean_gradient(agent, exact, precision=0.003)


@pytest.mark.parametrize(("group", "gamma"), [(1, 1.0), (2, 0.6)])
def test_greedy_keeps_the_mean_gradient(group, gamma):
    problem = toy_environments.TabularProblem(seed=3)
    settings = {"baseline": baselines.greedy(group), "gamma": gamma, "discount_gradient": True}
    agent = rj.reinforce(
        *problem.env(),
        network=make_fixed_network(problem.logits, lambda table, state_index: table[state_index]),
        **settings,
    )
    assert_mean_gradient(agent, jax.grad(problem.value)(problem.logits, gamma), 6000)


@cpu_only
def test_greedy_subtracts_the_greedy_total_from_the_same_start():
    """Each of three steps has the reward start·action, and the greedy action is 1."""
    env = ToyEnvironment(lambda key, data, action, time: (data, data * action, False), jax.random.uniform), Params(3)
    settings = {"baseline": baselines.greedy(2), "episodes_per_update": 10, **PLAIN_SGD}
    unsharded, sharded = (
        rj.reinforce(*env, network=make_sigmoid_policy(0.5), devices=d, **settings) for d in (None, jax.devices())
    )
    episodes = collect_next_episodes(unsharded, unsharded.init(KEY))
    gradients = [(a - jax.nn.sigmoid(0.5)).sum() * (r.sum() - 3 * x[0]) for x, a, r in episodes]
    assert sharded.update(sharded.init(KEY))[0].params == pytest.approx(0.5 + np.mean(gradients), abs=1e-5)


REWARDS = jnp.array([[1.0, 0.0], [0.0, 2.0], [3.0, -1.0]])
REFERENCE = jax.nn.log_softmax(jnp.array([[0.0, 1.0], [2.0, 0.0], [0.0, -1.0]]))
LOGITS = jnp.array([[0.3, 0.0], [-1.0, 0.5], [0.0, 0.2]])


def compute_log_ratio(step):
    return step.log_prob - REFERENCE[step.observation, step.action]


def test_a_kl_penalty_is_exact_in_the_reward_and_not_in_the_loss():
    """Two steps: the first action leads to state 1 or 2."""
    env = ToyEnvironment(
        lambda key, state_index, action, time: (1 + action, REWARDS[state_index, action], False),
        lambda key: jnp.int32(0),
    )

    def compute_objective(logits, through_visits=True):
        log_probs = jax.nn.log_softmax(logits)
        probs, total = jnp.exp(log_probs), 0
        for a, b in itertools.product(range(2), repeat=2):
            probability = probs[0, a] * probs[1 + a, b]
            total += probability * (REWARDS[0, a] + REWARDS[1 + a, b])
        divergences = (probs * (log_probs - REFERENCE)).sum(1)
        visits = probs[0] if through_visits else jax.lax.stop_gradient(probs[0])
        return total - 0.5 * (divergences[0] + visits @ divergences[1:])

    def loss(step):
        probs = step.distribution.probs
        return -step.log_prob * step.advantage + 0.5 * probs @ (jnp.log(probs) - REFERENCE[step.observation])

    settings = {"network": make_fixed_network(LOGITS, lambda table, state_index: table[state_index]), **PLAIN_SGD}
    exact, other = jax.grad(compute_objective)(LOGITS), jax.grad(compute_objective)(LOGITS, False)
    assert np.abs(exact - other).max() > 0.1
    assert_mean_gradient(
        rj.reinforce(env, Params(2), reward=lambda s: s.reward - 0.5 * compute_log_ratio(s), **settings), exact
    )
    assert_mean_gradient(rj.reinforce(env, Params(2), loss=loss, **settings), other)


@pytest.mark.slow
def test_a_kl_penalty_ends_at_the_tilted_reference_and_metrics_stay_the_environments():
    env = toy_environments.make_one_step_env(
        lambda state_index, action: REWARDS[state_index, action], reset_fn=lambda key: jnp.int32(0)
    )
    network = make_fixed_network(LOGITS, lambda table, state_index: table[state_index])
    agent = rj.reinforce(*env, network=network, reward=lambda s: s.reward - 0.5 * compute_log_ratio(s), **PLAIN_SGD)
    state, history = agent.train(agent.init(KEY), 400)
    best = jax.nn.softmax(REFERENCE[0] + REWARDS[0] / 0.5)
    assert_close(jax.nn.softmax(state.params[0]), best, 1e-3)
    assert history.episode_return[-200:].mean() == pytest.approx(float(best[0]), abs=0.03)


@cpu_only
@pytest.mark.slow
def test_both_hooks_see_every_field_with_a_carry_and_on_several_devices(monkeypatch):
    set_size_limits(monkeypatch, num_slots=2, chunk_length=2, microbatch_size=8)
    network = LearnedCarryNetwork()

    def reward(step):
        return step.reward + step.observation[0] * step.action - 0.1 * step.log_prob * step.time

    def loss(step):
        shape = step.distribution.probs[step.action] * step.observation[1]
        return -step.log_prob * step.advantage + 0.1 * step.returns * shape

    settings = {"network": network, "optimizer": optax.sgd(1.0), "baseline": None, "episodes_per_update": 7}
    settings |= {"gamma": 0.9, "discount_gradient": True}
    plain = rj.reinforce(*toy_environments.make_drifting_env(5), **settings)
    agent = rj.reinforce(
        *toy_environments.make_drifting_env(5), loss=loss, reward=reward, devices=jax.devices(), **settings
    )
    state = plain.init(KEY)
    episodes, step = collect_next_episodes(plain, state), jax.jit(network.apply)

    def compute_log_probs(params, observations):
        carry, rows = network.apply(params, observations[0], method="initial_carry"), []
        for x in observations:
            carry, logits = step(params, carry, x)
            rows.append(jax.nn.log_softmax(logits))
        return rows

    def compute_total_loss(params):
        total = 0
        for x, actions, rewards in episodes:
            times = np.arange(len(x))
            before = np.array(compute_log_probs(state.params, x))[times, actions]
            returns = compute_reference_returns(rewards + x[:, 0] * actions - 0.1 * before * times, 0.9)
            for t, row in enumerate(compute_log_probs(params, x)):
                total += returns[t] * (0.1 * jnp.exp(row[actions[t]]) * x[t, 1] - row[actions[t]] * 0.9**t)
        return total / 7

    after, metrics = agent.update(state)
    assert_close(
        after.params, jax.tree.map(jnp.subtract, state.params, jax.grad(compute_total_loss)(state.params)), 1e-4
    )
    assert metrics.episode_return == pytest.approx(np.mean([rewards.sum() for *_, rewards in episodes]), rel=1e-5)


def test_the_per_step_loop_takes_the_hooks():
    hooks = {"reward": lambda step: 3.0, "loss": lambda step: step.advantage * step.distribution.logits[1]}
    agent = rj.per_step_reinforce(
        *toy_environments.make_bandit(), network=make_sigmoid_policy(), step_size=0.5, **hooks
    )
    assert agent.update(agent.init(KEY))[0].params == -1.5


def test_the_value_loss_has_its_weight():
    """V is one number, at 0, and every return is 2."""
    env, network = (
        toy_environments.make_one_step_env(lambda *_: 2.0),
        make_fixed_network(0.0, lambda value, _: (jnp.zeros(2), value)),
    )
    agent = rj.reinforce(*env, network=network, baseline=baselines.value_head(0.3), **PLAIN_SGD)
    assert agent.update(agent.init(KEY))[0].params == pytest.approx(0.3 * 2 * 2)


class InfoEnvironment(ToyEnvironment):
    def step_env(self, key, state, action, params):
        *result, _ = super().step_env(key, state, action, params)
        cost = jnp.where(state.time < state.data, 2.0, jnp.nan)
        return *result, {"cost": cost, "goal": {"at": jnp.array([state.time, 7]), "met": result[3]}, "other": cost}


def make_info_env():
    """Episodes of 1 to 8 steps, with a limit of 6."""
    plain, params = toy_environments.make_timed_env(lambda key: jax.random.randint(key, (), 1, 9), 6)
    return InfoEnvironment(plain.transition_fn, plain.reset_fn, plain.observe_fn), params


@pytest.mark.parametrize("repeat", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_tracked_entries_and_truncation(monkeypatch, repeat):
    set_size_limits(monkeypatch, num_slots=8, chunk_length=4, microbatch_size=8)
    settings = {"network": make_sigmoid_policy(), "action_repeat": repeat, "reward": lambda step: step.info["cost"]}
    agent = rj.reinforce(*make_info_env(), track={"cost": "sum", "goal": "last"}, **settings)
    state = agent.init(KEY)
    untruncated_lengths = np.asarray(agent.play(state, KEY, 30).observations[0, :, 1])
    result, lengths = agent.evaluate(state, KEY, 30), np.minimum(untruncated_lengths, 6)
    info = {
        "cost": 2 * lengths,
        "goal.at": np.stack([lengths - 1, 7 + 0 * lengths], 1),
        "goal.met": untruncated_lengths <= 6,
    }
    assert_same((result.info, result.truncated), (info, untruncated_lengths > 6))
    history = agent.train(state, 3)[1]
    assert_close(
        (history.info["cost"], history.info["goal.at"][:, 0]), (2 * history.episode_length, history.episode_length - 1)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda step: step.observation}, r"loss hook returns shape \[2\], not one number.*scalar"),
        ({"reward": lambda step: None}, "reward hook returns a NoneType"),
        ({"reward": lambda step: (step.reward, 1)}, "reward hook returns a tuple"),
        ({"loss": lambda step: step.advantages}, "Did you mean 'advantage'"),
        ({"loss": 3}, "Pass a function"),
        ({"track": {"cots": "sum"}}, "Did you mean 'cost'"),
        ({"baseline": baselines.best_of(2), "gamma": 0.9}, "discount would have no effect"),
    ],
)
def test_invalid_options(settings, message):
    with pytest.raises(ValueError, match=message):
        rj.reinforce(*make_info_env(), network=make_sigmoid_policy(), **settings)
