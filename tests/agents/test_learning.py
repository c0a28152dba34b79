"""The presets learn, on seeds that no tuning used, and every environment trains."""

from dataclasses import replace

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_environments import KEY, make_keys

import reinforce_jax as rj
from reinforce_jax import Agent


@pytest.mark.slow
def test_the_cart_pole_preset_learns_quickly_on_every_seed():
    config = rj.preset("CartPole-v1")
    agent = config.agent()
    scores, steps_to_475 = [], []
    for seed in range(20):
        state, steps_at_threshold = agent.init(jax.random.key(seed)), np.inf
        while steps_at_threshold == np.inf and state.env_steps < 20_000:
            state, _ = agent.update(state)
            steps_at_threshold = (
                state.env_steps if agent.evaluate(state, KEY, 100).returns.mean() >= 475 else steps_at_threshold
            )
        state, _ = agent.train(state, config.num_updates - int(state.update))
        scores.append(agent.evaluate(state, KEY, 100).returns.mean())
        steps_to_475.append(steps_at_threshold)
    assert np.sum(np.array(scores) >= 495) >= 19
    assert np.median(steps_to_475) <= 20_000


@pytest.mark.parametrize(
    ("algorithm", "episodes"),
    [
        ("vanilla", 1000),
        ("standardized", 1000),
        ("actor-critic", 1000),
        ("per-step", 3000),
        ("per-step-baseline", 3000),
    ],
)
@pytest.mark.slow
def test_each_named_algorithm_learns_cart_pole(algorithm, episodes):
    agent = rj.preset("CartPole-v1", algorithm, max_steps=200).agent()
    train = jax.vmap(lambda key: agent.train(agent.init(key), episodes)[1].episode_return)
    returns = jax.jit(train, compiler_options={"xla_backend_optimization_level": 1})(make_keys(5))  # a long run
    best = [np.convolve(run_returns, np.ones(50) / 50, "valid").max() for run_returns in np.asarray(returns)]
    assert np.median(best) >= 195


def add_action_bonus(step):
    return step.reward + jnp.sum(step.action)


@pytest.mark.parametrize("name", [name for name in gymnax.registered_envs if "MNIST" not in name])
@pytest.mark.slow
def test_every_gymnax_environment_trains(name):
    config = rj.preset(name)
    # Few policies get a reward in so short an episode, so a bonus for the action ensures a gradient.
    limit = min(30, int(config.environment()[1].max_steps_in_episode))
    agent = config.replace(episodes_per_update=max(config.group_size, 4), max_steps=limit).agent()
    agent = Agent(replace(agent.learner, estimator=replace(agent.estimator, reward=add_action_bonus)), agent.network)
    before = agent.init(KEY)
    after, history = agent.train(before, 3)
    assert not history.skipped.any() and np.isfinite(history.loss).all() and after.env_steps >= 12
    has_changed = any(
        (old != new).any() for old, new in zip(*map(jax.tree.leaves, (before.params, after.params)), strict=True)
    )
    assert has_changed and history.grad_norm.any()


@pytest.mark.slow
def test_double_precision_mode_trains_where_step_narrows_a_float():
    """Pendulum's `last_u` is then float64 after reset, and takes the action's float32 after a step."""
    with jax.enable_x64():
        agent = rj.reinforce(*gymnax.make("Pendulum-v1"), episodes_per_update=2)
        _, metrics = agent.update(agent.init(KEY))
        assert metrics.env_steps == 400 and metrics.grad_norm > 0 and not metrics.skipped
