"""An agent inside the caller's JAX context: `jit`, and a mesh with explicit axes."""

import jax
import jax.numpy as jnp
import optax
import pytest
import toy_environments
from assertions import assert_close
from conftest import cpu_only
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.agents.state import to_step_words


def make_agent(**arguments):
    return rj.reinforce(
        *toy_environments.make_bandit(),
        network=toy_environments.make_sigmoid_policy(),
        episodes_per_update=6,
        **arguments,
    )


def test_env_steps_under_jit_and_vmap():
    words = jnp.stack([to_step_words(count) for count in (7, 2**31 + 256, 5_000_000_000)])
    states = rj.State(None, None, {}, None, None, None, words)
    for read in (jax.jit(lambda state: state.env_steps), jax.vmap(lambda state: state.env_steps)):
        assert read(states).tolist() == [7, 2**31 + 256, 5_000_000_000]


def test_lookahead_is_rejected_by_the_name_of_its_argument():
    lookahead = optax.lookahead(optax.adam(1e-2), 5, 0.5)
    for arguments, name in [
        ({"optimizer": optax.chain(optax.clip(1), lookahead)}, "^optimizer"),
        ({"baseline": rj.baselines.value(optimizer=lookahead)}, "baseline's optimizer"),
    ]:
        with pytest.raises(ValueError, match=f"{name} uses optax.lookahead"):
            agent = make_agent(**arguments)
            jax.eval_shape(lambda key, agent=agent: agent.update(agent.init(key)), KEY)


def test_rollout_explains_how_to_drop_a_value_output():
    with pytest.raises(ValueError, match=r"apply\(params, x\)\[0\]"):
        rj.rollout(lambda *_: (jnp.zeros(2), 0.0), None, *toy_environments.make_bandit(), KEY, 2)


def train_and_evaluate(agent, key):
    state, _ = agent.train(agent.init(key), 3)
    return state.params, agent.evaluate(state, key, 4).returns


def test_training_inside_a_mesh_gives_the_same_run():
    agent = make_agent()
    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])):
        actual = train_and_evaluate(agent, jax.random.key(0))
    assert_close(actual, train_and_evaluate(agent, KEY))


@pytest.mark.slow
def test_rollout_and_diagnostics_inside_a_mesh():
    def run(key):
        agent = make_agent()
        episodes = rj.rollout(lambda *_: jnp.zeros(2), None, *toy_environments.make_bandit(), key, 8)
        return episodes, rj.gradient_diagnostics(agent, agent.init(key), key, 2).mean

    with jax.set_mesh(jax.make_mesh((1,), ("x",), devices=jax.devices()[:1])):
        actual = run(jax.random.key(0))
    assert_close(actual, run(KEY))


@cpu_only
@pytest.mark.slow
def test_several_devices_inside_a_mesh_give_the_same_runs():
    agent, sharded_agent = make_agent(), make_agent(devices=jax.devices())
    expected = jax.vmap(lambda key: train_and_evaluate(agent, key))(toy_environments.make_keys(3))
    with jax.set_mesh(jax.make_mesh((3,), ("x",))):
        keys = jax.device_put(toy_environments.make_keys(3), jax.P("x"))
        for transform in (rj.spread, lambda function: jax.jit(jax.vmap(function))):
            assert_close(transform(lambda key: train_and_evaluate(agent, key))(keys), expected)
        for run in (
            lambda key: train_and_evaluate(sharded_agent, key),
            jax.jit(lambda key: train_and_evaluate(sharded_agent, key)),
        ):
            assert_close(run(toy_environments.make_keys(3)[0]), rj.select_run(expected, 0))
        state = jax.jit(agent.init)(toy_environments.make_keys(3)[0])
    assert_close(agent.train(state, 3)[0].params, expected[0][0])


@cpu_only
@pytest.mark.slow
def test_core_functions_on_sharded_arrays():
    def compute_loss(rewards):
        mask = rewards > 0
        advantages = rj.baselines.leave_one_out(2)(rj.discounted_returns(rewards, 0.9, mask), mask)
        log_probs = rj.SquashedGaussian(rewards[..., None], 0.0).log_prob(rewards[..., None] / 2)
        return (rj.policy_gradient_loss(log_probs, advantages, mask) + rj.sum_over_steps(jnp.sin, mask, rewards))[None]

    rewards = jnp.arange(12.0).reshape(2, 6) % 5
    expected = jax.jit(compute_loss)(rewards)
    with jax.set_mesh(jax.make_mesh((3,), ("x",))):
        assert_close(jax.jit(compute_loss)(jax.device_put(rewards, jax.P(None, "x"))), expected)
