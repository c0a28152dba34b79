"""User-supplied initial states, forced initial actions, and the other options of `rollout`."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_same
from gymnax.environments import spaces
from helpers import collect_next_episodes
from toy_environments import KEY, Params, ToyEnvironment, make_fixed_network, make_keys

import reinforce_jax as rj
from reinforce_jax.rollouts.state_recording import record_states

IDENTITY_ENV = toy_environments.make_one_step_env(lambda data, action: data, reset_fn=jax.random.uniform)
STARTS = jax.vmap(IDENTITY_ENV[0].reset, (0, None))(make_keys(4), IDENTITY_ENV[1])


def apply_uniform_policy(params, observation):
    return jnp.zeros(2)


def test_episode_i_begins_at_start_i():
    agent = rj.reinforce(*IDENTITY_ENV, network=toy_environments.make_sigmoid_policy(), action_repeat=2)
    state = agent.init(KEY)
    assert_same(agent.evaluate(state, KEY, 4, best_of=3, starts=STARTS).returns, STARTS[0])
    assert_same(agent.play(state, KEY, 4, starts=STARTS).observations[0], STARTS[0])
    episodes = rj.rollout(apply_uniform_policy, None, *IDENTITY_ENV, KEY, 8, group_size=2, starts=STARTS)
    assert_same(episodes.rewards[0], STARTS[0].repeat(2))


def test_each_group_draws_a_start_uniformly():
    settings = {"baseline": rj.baselines.leave_one_out(2), "episodes_per_update": 2000, "starts": STARTS}
    agent = rj.reinforce(*IDENTITY_ENV, network=toy_environments.make_sigmoid_policy(), **settings)
    samples = np.array([rewards[0] for *_, rewards in collect_next_episodes(agent, agent.init(KEY))]).reshape(-1, 2)
    values, counts = np.unique(samples[:, 0], return_counts=True)
    assert_same((values, samples[:, 1]), (np.sort(STARTS[0]), samples[:, 0]))
    assert np.all(np.abs(counts - 250) < 4 * np.sqrt(1000 * 3 / 16))


def make_masked_env():
    """Two steps whose reward is the action. One of the five actions is masked, depending on the initial state."""

    def observe_fn(masked_action, time):
        return {"action_mask": jnp.arange(5) != masked_action, "time": jnp.asarray(time)}

    def reset_fn(key):
        return jax.random.randint(key, (), 0, 5)

    return ToyEnvironment(
        lambda key, masked_action, action, time: (masked_action, action, False),
        reset_fn,
        observe_fn,
        spaces.Discrete(5),
    ), Params(2)


def get_logits_by_time(table, observation):
    return table[observation["time"]]


@pytest.mark.parametrize("group_size", [3, 4, 9])
def test_a_group_takes_different_allowed_first_actions_as_far_as_there_are_enough(group_size):
    table = jnp.zeros((2, 5)).at[:, 0].set(20)
    episodes = rj.rollout(
        get_logits_by_time, table, *make_masked_env(), KEY, 20 * group_size, group_size=group_size, multistart=True
    )
    allowed, initial_actions = (
        np.asarray(episodes.observations["action_mask"][0, ::group_size]),
        episodes.actions[0].reshape(-1, group_size),
    )
    counts = np.array([np.bincount(actions, minlength=5) for actions in initial_actions])
    assert not counts[~allowed].any() and np.all(np.ptp(counts[allowed].reshape(-1, 4), axis=1) <= 1)
    assert counts.sum(0).all() and not episodes.actions[1][episodes.observations["action_mask"][1, :, 0]].any()


def test_the_forced_step_gets_no_gradient_and_the_best_start_wins():
    settings = {"baseline": rj.baselines.leave_one_out(4), "optimizer": optax.sgd(1.0), "entropy_coef": 0.1}
    table = jnp.zeros((2, 5)).at[:, 0].set(1)
    agent = rj.reinforce(
        *make_masked_env(), network=make_fixed_network(table, get_logits_by_time), multistart=True, **settings
    )
    state = agent.init(KEY)
    change = agent.update(state)[0].params - table
    assert not change[0].any() and change[1].all()
    best = agent.play(state, KEY, 30, greedy=True, best_of=4, multistart=True)
    assert_same(best.actions[0], np.where(best.observations["action_mask"][0, :, 4], 4, 3))


def test_invalid_starts():
    agent = rj.reinforce(*IDENTITY_ENV, network=toy_environments.make_sigmoid_policy())
    state, (observations, states) = agent.init(KEY), STARTS
    for starts, message in [
        (states, "not a pair"),
        ((states, observations), "has the fields"),
        ((observations[0], states), r"observation has shape \[\]"),
        ((observations[:3], states), r"\[3, 4\] rows"),
        (STARTS, "holds 4 starts, but 5 are needed"),
    ]:
        with pytest.raises(ValueError, match=message):
            agent.evaluate(state, KEY, 5, starts=starts)
    with pytest.raises(ValueError, match="Pass best_of"):
        agent.evaluate(state, KEY, 5, multistart=True)
    with pytest.raises(ValueError, match="Give the baseline a group_size"):
        rj.reinforce(*IDENTITY_ENV, multistart=True)
    with pytest.raises(ValueError, match="not continuous"):
        rj.reinforce(*gymnax.make("Pendulum-v1"), baseline=rj.baselines.leave_one_out(4), multistart=True)


def test_a_recurrent_rollout():
    """The carry counts up from a parameter, and the policy takes action 1 when it is odd."""

    def apply_policy(params, count, observation):
        return count + 1, 50.0 * jax.nn.one_hot(count % 2, 2)

    env = toy_environments.make_timed_env(lambda key: 70, 70)
    episodes = rj.rollout(apply_policy, jnp.int32(1), *env, KEY, 3, initial_carry=lambda first, observation: first)
    assert_same(episodes.actions, np.tile([[1], [0]], (35, 3)))


def test_a_reused_rollout_keeps_nothing_of_the_old_one():
    env = toy_environments.make_timed_env(lambda key: jax.random.randint(key, (), 1, 12), 75)
    new = rj.rollout(apply_uniform_policy, None, *env, KEY, 3)
    old = jax.tree.map(jnp.ones_like, new)
    assert_same(rj.rollout(apply_uniform_policy, None, *env, KEY, 3, reuse=old), new)
    with pytest.raises(ValueError, match="Pass an earlier result"):
        rj.rollout(apply_uniform_policy, None, *env, KEY, 4, reuse=old)


@pytest.mark.parametrize("repeat", [1, 3])
def test_recorded_states_show_every_step_of_the_environment(repeat):
    agent = rj.reinforce(
        *toy_environments.make_timed_env(lambda key: 7, 50),
        network=toy_environments.make_sigmoid_policy(),
        action_repeat=repeat,
    )
    states, rewards = record_states(agent.estimator.policy, agent.init(KEY).weights, KEY, False, 20)
    assert [state.time for state in states] == list(range(8)) and rewards.tolist() == [1] * 7
