"""One update, against plain loops over the same episodes."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close, assert_same
from helpers import LearnedCarryNetwork, collect_next_episodes, compute_reference_returns, set_size_limits
from toy_environments import KEY, make_fixed_network

import reinforce_jax as rj
from reinforce_jax import compiler

baselines = rj.baselines


def to_numpy(variables):
    return variables and jax.tree.map(lambda x: np.array(x, float), variables["params"])


def apply_head(params, name, x):
    """The output of a head on the hidden ReLU layer, and a function that adds its VJP to a tree."""
    hidden = np.maximum(x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"], 0)
    kernel = params[name]["kernel"].copy()

    def add_gradient(tree, cotangent):
        for layer, inputs, layer_cotangent in (
            (name, hidden, cotangent),
            ("Dense_0", x, (kernel @ cotangent) * (hidden > 0)),
        ):
            tree[layer]["kernel"] += np.outer(inputs, layer_cotangent)
            tree[layer]["bias"] += layer_cotangent

    return hidden @ kernel + params[name]["bias"], add_gradient


def compute_score(logits, action):
    return np.eye(len(logits))[action] - np.exp(logits) / np.exp(logits).sum()


def run_first_update(algorithm):
    agent = rj.preset("CartPole-v1", algorithm).agent()
    state = agent.init(KEY)
    rng = np.random.default_rng(0)  # heads start near zero, where an error in them would not show
    params, value_params = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape), (state.params, state.value_params))
    state = state.replace(params=params, value_params=value_params)
    assert params["params"]["Dense_0"]["kernel"].shape == (4, 128)
    (episode,) = collect_next_episodes(agent, state)
    return state, episode, *agent.update(state)


@pytest.mark.parametrize(
    ("algorithm", "rate", "gamma"),
    [("vanilla", 1e-3, 0.98), ("standardized", 5e-3, 0.99), ("actor-critic", 5e-3, 0.99)],
)
def test_one_step_algorithms(algorithm, rate, gamma):
    state, (observations, actions, rewards), after, metrics = run_first_update(algorithm)
    params, returns = to_numpy(state.params), compute_reference_returns(rewards, gamma)
    if algorithm == "standardized":
        returns = (returns - returns.mean()) / (returns.std(ddof=1) + 1e-8)
    gradient, loss = jax.tree.map(np.zeros_like, params), 0
    for x, action, advantage in zip(observations, actions, returns, strict=True):
        if algorithm == "actor-critic":
            value, add_gradient = apply_head(params, "value", x)
            advantage = advantage - value[0]
            add_gradient(gradient, np.array([-2 * advantage / len(returns)]))
            loss += advantage**2 / len(returns)
        logits, add_gradient = apply_head(params, "action_0", x)
        add_gradient(gradient, -advantage * compute_score(logits, action))
        loss -= advantage * (logits[action] - np.logaddexp(*logits))
    # Adam's first step shows only signs, so its first moment is checked too.
    assert_close(to_numpy(optax.tree.get(after.opt_state, "mu")), jax.tree.map(lambda g: 0.1 * g, gradient), 1e-4)
    assert_close(to_numpy(after.params), jax.tree.map(lambda p, g: p - rate * g / (abs(g) + 1e-8), params, gradient))
    assert metrics.loss == pytest.approx(loss, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("algorithm", ["per-step", "per-step-baseline"])
def test_per_step_algorithms(algorithm):
    state, (observations, actions, rewards), after, _ = run_first_update(algorithm)
    theta, w = to_numpy(state.params), to_numpy(state.value_params)
    for t, (x, action, delta) in enumerate(
        zip(observations, actions, compute_reference_returns(rewards, 0.99), strict=True)
    ):
        if algorithm == "per-step-baseline":
            value, add_gradient = apply_head(w, "value", x)
            delta = delta - value[0]
            add_gradient(w, np.array([1e-4 * delta]))
        logits, add_gradient = apply_head(theta, "action_0", x)
        add_gradient(theta, 1e-4 * 0.99**t * delta * compute_score(logits, action))
    assert_close((to_numpy(after.params), to_numpy(after.value_params)), (theta, w), 1e-6)


def test_gamma_to_the_t_weighs_each_step():
    """With a logit for each time, the gradient shows each step's weight: half of 1.75, 0.75 and 0.25."""
    network = make_fixed_network(jnp.zeros(3), lambda z, observation: jnp.stack([0.0, z[observation[0].astype(int)]]))
    settings = {"optimizer": optax.sgd(2.0), "baseline": None, "episodes_per_update": 1, "discount_gradient": True}
    agent = rj.reinforce(*toy_environments.make_timed_env(lambda key: 3, 10), network=network, gamma=0.5, **settings)
    assert_close(abs(agent.update(agent.init(KEY))[0].params), jnp.array([1.75, 0.75, 0.25]))


@pytest.mark.parametrize("has_recurrent_state", [True, False])
@pytest.mark.parametrize("num_slots", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_gradient_flows_through_the_entire_episode(monkeypatch, has_recurrent_state, num_slots):
    set_size_limits(monkeypatch, num_slots=num_slots, chunk_length=2, microbatch_size=8)
    network, settings = (
        LearnedCarryNetwork(has_recurrent_state),
        {"optimizer": optax.sgd(1.0), "episodes_per_update": 10, "gamma": 0.9},
    )
    baseline = baselines.Baseline(group_size=2)
    agent = rj.reinforce(
        *toy_environments.make_drifting_env(), network=network, baseline=baseline, entropy_coef=0.3, **settings
    )
    state = agent.init(KEY)
    episodes = collect_next_episodes(agent, state)
    assert len({len(rewards) for *_, rewards in episodes}) > 2

    def compute_objective(params):
        total, step = 0, jax.jit(network.apply)
        for observations, actions, rewards in episodes:
            carry = network.apply(params, observations[0], method="initial_carry")
            for x, action, step_return in zip(
                observations, actions, compute_reference_returns(rewards, 0.9), strict=True
            ):
                carry, logits = step(params, carry, x)
                log_probs = jax.nn.log_softmax(logits)
                total += log_probs[action] * step_return - 0.3 * jnp.exp(log_probs) @ log_probs
        return total / 10

    expected = jax.tree.map(jnp.add, state.params, jax.grad(compute_objective)(state.params))
    assert_close(agent.update(state)[0].params, expected, 1e-4)


@pytest.mark.parametrize(
    "sizes",
    [
        {"num_slots": 3, "chunk_length": 2, "microbatch_size": 5},
        pytest.param({"num_slots": 64, "chunk_length": 4, "microbatch_size": 512}, marks=pytest.mark.slow),
    ],
)
def test_batch_with_every_option(monkeypatch, sizes, strict):
    """A value network, scaling, entropy, normalisation and every metric, at the second update."""
    set_size_limits(monkeypatch, **sizes)
    rng = np.random.default_rng(1)
    policy, value = (
        make_fixed_network(rng.normal(size=shape).astype("f"), lambda w, x: x @ w) for shape in [(3, 3), 3]
    )
    baseline = baselines.value(value, optax.sgd(0.1), scale=True)
    settings = {
        "episodes_per_update": 11,
        "gamma": 0.9,
        "entropy_coef": lambda update: jnp.where(update == 1, 0.2, 0.0),
    }
    agent = rj.reinforce(
        *toy_environments.make_drifting_env(),
        network=policy,
        optimizer=optax.sgd(0.1),
        baseline=baseline,
        normalize_observations=True,
        **settings,
    )
    first_observations = np.concatenate(
        [observations for observations, *_ in collect_next_episodes(agent, agent.init(KEY))]
    )
    state, _ = agent.update(agent.init(KEY))
    episodes = collect_next_episodes(agent, state)
    observations, actions, rewards = map(np.concatenate, zip(*episodes, strict=True))
    returns = np.concatenate([compute_reference_returns(episode[2], 0.9) for episode in episodes]).astype("f")
    inputs = (observations - first_observations.mean(0)) / first_observations.std(0, ddof=1)
    errors = returns - inputs @ np.asarray(state.value_params)

    def compute_losses(weights):
        log_probs = jax.nn.log_softmax(inputs @ weights[0])
        entropies = -(jnp.exp(log_probs) * log_probs).sum(1)
        reward = log_probs[np.arange(len(actions)), actions] @ (errors / errors.std(ddof=1)) + 0.2 * entropies.sum()
        return -reward / 11 + jnp.square(inputs @ weights[1] - returns).mean(), entropies.mean()

    (loss, entropy), gradient = jax.value_and_grad(compute_losses, has_aux=True)((state.params, state.value_params))
    after, metrics = agent.update(state)
    assert_close(
        (after.params, after.value_params), (state.params - 0.1 * gradient[0], state.value_params - 0.1 * gradient[1])
    )
    explained, steps = 1 - errors.var() / returns.var(), len(rewards)
    assert_close(
        metrics,
        rj.Metrics(rewards.sum() / 11, steps / 11, steps, loss, entropy, optax.tree.norm(gradient), explained, False),
        1e-4,
    )
    stats, all_observations = after.observation_stats["observation"], np.concatenate([first_observations, observations])
    assert_close((stats.mean, stats.std), (all_observations.mean(0), all_observations.std(0, ddof=1)))


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("length", "limit", "bootstrap_value"), [(9, 3, 30), (9, 4, 40), (3, 4, 0), (4, 4, 0)])
def test_bootstrapping_uses_the_last_observation_of_truncated_episodes_only(
    monkeypatch, wrapped, length, limit, bootstrap_value
):
    """V is 10·time plus a bias. One step of rate 1/2 moves that bias to the mean of G − 10·time."""
    from gymnax.wrappers.purerl import LogWrapper

    set_size_limits(monkeypatch, num_slots=4, chunk_length=2, microbatch_size=4)
    env, params = toy_environments.make_timed_env(lambda key: length, limit)
    baseline = baselines.value(make_fixed_network(0.0, lambda bias, x: bias + 10 * x[0]), optax.sgd(0.5))
    agent = rj.reinforce(
        LogWrapper(env) if wrapped else env,
        params,
        network=toy_environments.make_sigmoid_policy(),
        baseline=baseline,
        gamma=0.5,
        bootstrap=True,
    )
    state, metrics = agent.update(agent.init(KEY))
    steps = min(length, limit)
    assert state.value_params == pytest.approx(
        (compute_reference_returns(np.ones(steps), 0.5, bootstrap_value) - 10 * np.arange(steps)).mean()
    )
    assert metrics.episode_return == steps


@pytest.mark.parametrize("network", [None, LearnedCarryNetwork()])
@pytest.mark.slow
def test_the_path_of_other_backends_gives_the_same_updates(monkeypatch, network):
    """There `vmap` really vectorises, and the sizes and the rewriting differ."""

    def run():
        agent = rj.reinforce(
            *toy_environments.make_drifting_env(40), network=network, optimizer=optax.sgd(0.01), episodes_per_update=6
        )
        return jax.vmap(lambda key, count: agent.trainer.advance(agent.init(key), count, 2)[0])(
            toy_environments.make_keys(3), jnp.array([2, 0, 1])
        )

    on_cpu = run()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_gpu = run()
    assert on_cpu.update.tolist() == [2, 0, 1]
    assert_same(on_gpu.step_words, on_cpu.step_words)
    assert_close(on_gpu, on_cpu, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2), "strides": (2, 1), "padding": "SAME"},
        {"kernel_size": (2, 3), "kernel_dilation": (2, 1), "padding": ((1, 0), (0, 2))},
        {"kernel_size": (3,), "padding": "CIRCULAR"},
        {"kernel_size": (3, 3), "feature_group_count": 2},
    ],
)
def test_rewritten_convolutions_and_matmuls_keep_values_and_gradients(options):
    from reinforce_jax.compiler import optimize_before_autodiff, optimize_function

    network = nn.Sequential([nn.Conv(4, **options), nn.tanh, nn.Conv(2, **options), nn.Dense(5)])
    images = jax.random.normal(KEY, (3, 7, 6, 2))
    params = network.init(KEY, images)

    def gradient(apply):
        return jax.value_and_grad(lambda params: jnp.sin(jax.vmap(apply, (None, 0))(params, images)).mean())

    assert_close(
        jax.jit(optimize_function(gradient(optimize_before_autodiff(network.apply))))(params),
        jax.jit(gradient(network.apply))(params),
    )


def test_a_user_defined_baseline():
    baseline = dataclasses.replace(baselines.Baseline(), predict=lambda step: jnp.ones_like(step.returns))
    env = toy_environments.make_one_step_env(lambda data, action: 1.0)
    agent = rj.reinforce(*env, network=toy_environments.make_sigmoid_policy(), baseline=baseline, episodes_per_update=5)
    assert agent.update(agent.init(KEY))[1].grad_norm == 0  # five fair coins cannot cancel by chance


@pytest.mark.slow
def test_a_sparse_integer_observation_gives_the_dense_update(monkeypatch):
    def observe_fn(position, time):
        return jnp.zeros((12, 12), jnp.int32).at[position, time].set(time - 2).at[0, 11].set(3).astype(jnp.float32)

    def transition_fn(key, position, action, time):
        return (position + action) % 12, position * action / 9, jax.random.uniform(key) < 0.2

    def update(kernels_flag):
        monkeypatch.setenv("REINFORCE_JAX_KERNELS", kernels_flag)
        env = (
            toy_environments.ToyEnvironment(transition_fn, lambda key: jax.random.randint(key, (), 0, 12), observe_fn),
            toy_environments.Params(8),
        )
        agent = rj.reinforce(*env, network=rj.networks.MLP((16,)), optimizer=optax.sgd(1.0))
        state = agent.init(KEY)
        compiled = jax.jit(agent.update).lower(state)
        assert ("popcnt" in compiled.as_text()) == compiler.has_cpu_kernels()
        return compiled.compile()(state)

    assert_close(update("1"), update("0"), 1e-4)
