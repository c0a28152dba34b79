"""Which steps are collected and counted, with which keys, through which wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close, assert_same
from flax import nnx
from gymnax.wrappers import compat, purerl
from helpers import ModifyingWrapper, collect_next_episodes, set_size_limits
from toy_environments import KEY, Params, ToyEnvironment, make_keys

import reinforce_jax as rj


def apply_uniform_policy(params, observation):
    return jnp.zeros(2)


def apply_linear_policy(weights, observation):
    return observation @ weights


@pytest.mark.parametrize("wrapper", [lambda env: env, purerl.LogWrapper, compat.LegacyStepAPIWrapper])
@pytest.mark.parametrize(("episodes", "limit", "max_steps"), [(40, 7, None), (700, 9, 5), (3, 1, None), (40, 5, 70)])
def test_each_step_counts_once_and_none_after_the_end(wrapper, episodes, limit, max_steps):
    env, params = toy_environments.make_timed_env(lambda key: jax.random.randint(key, (), 1, 10), limit)
    batch = rj.rollout(apply_uniform_policy, None, wrapper(env), params, KEY, episodes, max_steps=max_steps)
    time = np.arange(max_steps or limit)[:, None]
    mask = time < np.minimum(batch.observations[0, :, 1], limit)
    assert_same((batch.mask, batch.rewards, batch.observations[..., 0]), (mask, mask, time * mask))


@pytest.mark.parametrize("limit", [None, 0, float("inf")])
def test_max_steps_limits_an_environment_without_a_limit(limit):
    env, params = toy_environments.make_timed_env(lambda key: 99, limit)
    assert rj.rollout(apply_uniform_policy, None, env, params, KEY, 2, max_steps=6).rewards.sum(0).tolist() == [6, 6]


def test_rollout_matches_gymnax_step_by_step():
    env, params = toy_environments.make_cart_pole()
    batch = jax.device_get(rj.rollout(apply_uniform_policy, None, env, params, KEY, 5))
    for i in range(5):
        state = env.reset(KEY, params)[1].replace(
            **dict(zip(("x", "x_dot", "theta", "theta_dot"), batch.observations[0, i], strict=True))
        )
        length = batch.mask[:, i].sum()
        for t in range(length):
            observation, state, reward, terminated, _, _ = env.step(KEY, state, batch.actions[t, i], params)
            assert (reward, terminated) == (batch.rewards[t, i], t == length - 1)
            assert terminated or np.allclose(observation, batch.observations[t + 1, i], atol=1e-5)


@pytest.mark.parametrize(
    "sizes",
    [
        {"num_slots": 1, "chunk_length": 1, "microbatch_size": 1},
        {"num_slots": 5, "chunk_length": 4, "microbatch_size": 7, "unroll": 2},
    ],
)
def test_sizes_and_batch_do_not_change_an_episode(monkeypatch, sizes):
    weights = jax.random.normal(KEY, (3, 3))
    expected = rj.rollout(apply_linear_policy, weights, *toy_environments.make_drifting_env(), KEY, 30)
    set_size_limits(monkeypatch, **sizes)
    assert_close(
        rj.rollout(apply_linear_policy, weights, *toy_environments.make_drifting_env(), KEY, 13),
        jax.tree.map(lambda x: x[:, :13], expected),
    )


class KeySampleDistribution:
    """A distribution whose sample is a number drawn from its key."""

    def sample(self, seed):
        return draw_uniform(seed)[None]

    def log_prob(self, action):
        return 0.0

    def entropy(self):
        return 0.0


def draw_uniform(key):
    return jax.random.uniform(key)


def test_no_key_is_used_twice():
    env = ToyEnvironment(
        lambda key, data, action, time: (data, draw_uniform(key), False),
        draw_uniform,
        actions=rj.spaces.Box(0, 1, (1,)),
    )
    network = toy_environments.make_fixed_network(0.0, lambda *_: KeySampleDistribution())
    agent = rj.reinforce(env, Params(5), network=network, baseline=rj.baselines.leave_one_out(3), episodes_per_update=6)
    samples = []
    for state in [agent.init(KEY), agent.update(agent.init(KEY))[0], agent.init(jax.random.key(1))]:
        episodes = collect_next_episodes(agent, state)
        starts = [observations[0] for observations, *_ in episodes]
        assert starts == [starts[0]] * 3 + [starts[3]] * 3
        samples += [*starts[::3], *np.ravel([[actions[:, 0], rewards] for _, actions, rewards in episodes])]
    assert len(set(samples)) == len(samples) == 3 * (2 + 6 * 5 * 2)


class StepOverridingEnvironment(ToyEnvironment):
    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = super().step(key, state, action, params)
        return observation, state, -reward, *rest


def make_action_reward_env(env_class=ToyEnvironment):
    return env_class(lambda key, data, action, time: (data, action, False))


def test_wrappers_and_overrides_take_effect():
    batch = rj.rollout(apply_uniform_policy, None, ModifyingWrapper(make_action_reward_env()), Params(4), KEY, 8)
    assert_same((batch.rewards, batch.observations), (3 * (1 - batch.actions), np.full((4, 8), 100)))
    batch = rj.rollout(apply_uniform_policy, None, make_action_reward_env(StepOverridingEnvironment), Params(4), KEY, 8)
    assert_same(batch.rewards, -batch.actions)


def test_the_environment_gets_the_clipped_action_and_the_result_holds_the_sample():
    env = toy_environments.make_one_step_env(
        lambda data, action: action[0], actions=toy_environments.spaces.Box(-2, 2, (1,))
    )
    batch = rj.rollout(lambda *_: rj.Gaussian(jnp.array([3.0]), -30.0), None, *env, KEY, 1)
    assert (batch.actions.item(), batch.rewards.item()) == (3, 2)


@pytest.mark.parametrize(("length", "limit"), [(7, 50), (50, 10)])
def test_repeated_actions_stop_at_the_end_and_count_environment_steps(length, limit):
    env, params = toy_environments.make_timed_env(lambda key: length, 100)
    agent = rj.reinforce(env, params, network=toy_environments.make_sigmoid_policy(), action_repeat=3, max_steps=limit)
    state, steps = agent.init(KEY), min(length, limit)
    assert agent.play(state, KEY, 1).rewards[: steps // 3 + 1, 0].tolist() == [3] * (steps // 3) + [1]
    assert agent.update(state)[1].env_steps == rj.Config().episodes_per_update * steps


def test_only_observations_that_are_provably_binary_are_stored_as_booleans():
    def observe_fn(data, time):
        flags = (data > 0).astype(jnp.float32)
        return {"flags": flags, "later": jnp.where(time > 0, data, flags), "scaled": 0.5 * flags}

    env = ToyEnvironment(
        lambda key, data, action, time: (data, 0.0, False), lambda key: jnp.array([-2.0, 3.0]), observe_fn
    )
    agent = rj.reinforce(env, Params(2))
    assert [space.dtype == bool for space in agent.estimator.policy.environment.observation_spaces] == [
        True,
        False,
        False,
    ]
    observations = jax.tree.map(lambda x: x[1, 0].tolist(), agent.play(agent.init(KEY), KEY, 1).observations)
    assert observations == {"flags": [0, 1], "later": [-2, 3], "scaled": [0, 0.5]}


def test_rollout_under_vmap_and_with_traced_parameters():
    env, params = toy_environments.make_drifting_env()
    weights, scales = jax.random.normal(KEY, (3, 3, 3)), jnp.array([1.0, 2, 3])

    def run_rollout(weights, key, scale):
        return rj.rollout(apply_linear_policy, weights, env, params.replace(scale=scale), key, 300)

    batched = jax.jit(jax.vmap(run_rollout))(weights, make_keys(3), scales)
    assert_close(rj.select_run(batched, 2), run_rollout(weights[2], make_keys(3)[2], scales[2]))


def test_no_gradient_flows_through_a_rollout():
    """The reward is the action, which depends on the mean that the policy closes over."""
    env = toy_environments.make_one_step_env(lambda data, action: action[0], actions=rj.spaces.Box(-9, 9, (1,)))

    def compute_total(mean):
        return mean * rj.rollout(lambda *_: rj.Gaussian(mean[None], -30.0), None, *env, KEY, 1).rewards.sum()

    assert jax.grad(compute_total)(jnp.array(2.0)) == 2


@pytest.mark.slow
def test_core_functions_in_a_users_strict_nnx_loop(strict):
    env, env_params = toy_environments.make_cart_pole(200)
    model = nnx.Sequential(nnx.Linear(4, 32, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(32, 2, rngs=nnx.Rngs(1)))
    graph, params = nnx.split(model)

    def apply_policy(params, observation):
        return nnx.merge(graph, params)(observation)

    def compute_loss(params, key):
        episodes = rj.rollout(apply_policy, params, env, env_params, key, 32)
        advantages = rj.baselines.leave_one_out(scale=True)(
            rj.discounted_returns(episodes.rewards, 0.99, episodes.mask), episodes.mask
        )
        log_probs = rj.Categorical(apply_policy(params, episodes.observations)).log_prob(episodes.actions)
        return rj.policy_gradient_loss(log_probs, advantages, episodes.mask), episodes.rewards.sum(0).mean()

    def update(params, key):
        gradient, score = jax.grad(compute_loss, has_aux=True)(params, key)
        return optax.tree.add_scale(params, -0.1 / (optax.tree.norm(gradient) + 1e-8), gradient), score

    _, scores = jax.jit(lambda params: jax.lax.scan(update, params, make_keys(150)))(params)
    assert scores[0] < 75 and scores[-10:].mean() > 150
