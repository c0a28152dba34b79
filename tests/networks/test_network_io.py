"""Edge cases of observations, masks, action spaces and user-supplied networks."""

import distrax
import equinox as eqx
import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
import toy_environments
from assertions import assert_close, assert_same
from flax import nnx
from gymnax.environments import spaces
from toy_environments import KEY, make_one_step_env

import reinforce_jax as rj
from reinforce_jax.core.distributions import SquashedGaussian
from reinforce_jax.core.spaces import Box, Discrete
from reinforce_jax.networks.inputs import find_counters, has_channels_first

INF = np.inf


def make_constant_env(observation, **options):
    return make_one_step_env(lambda data, action: 0.0, observe_fn=lambda data, time: observation, **options)


def sample_actions(env, count=200, **settings):
    agent = rj.reinforce(*env, **settings)
    state, observation = agent.init(KEY), env[0].reset_env(KEY, env[1])[0]
    return np.asarray(jax.vmap(lambda key: agent.act(state, observation, key))(toy_environments.make_keys(count)))


def get_parameter_shapes(env, **settings):
    state = jax.eval_shape(rj.reinforce(*env, **settings).init, KEY)
    return jax.tree.map(jnp.shape, state.params["params"])


@pytest.mark.slow
def test_the_defaults_find_the_best_action_in_any_box_on_every_seed():
    @jax.jit
    def train_on_box(key, low, high, best):
        env = make_one_step_env(lambda data, action: -jnp.square(action - best), actions=spaces.Box(low, high, ()))
        agent = rj.reinforce(*env)
        state, history = agent.train(agent.init(key), 1000)
        return agent.act(state, 0.0, KEY, greedy=True), history

    for case in [(-1, 1, -0.6), (5, 10, 6), (5, INF, 6), (-INF, -5, -6), (-INF, INF, 1), (2, 2, 2)]:
        for key in toy_environments.make_keys(3):
            action, history = train_on_box(key, *map(float, case))
            assert not history.skipped.any() and np.isfinite(history.entropy).all()
            # Squashing skews the remaining variance, which shifts the optimal mean by about 1% of the box's width.
            assert action == pytest.approx(case[2], abs=0.02 * min(case[1] - case[0], 5))


@pytest.mark.parametrize(("low", "high"), [(-1, 4), (5, INF), (-INF, 5), (-INF, INF)])
def test_a_squashed_density_follows_the_change_of_variables(low, high):
    distribution = SquashedGaussian(jnp.float32(0.3), jnp.float32(-0.2), low, high)
    samples = jnp.linspace(-3, 3, 7)
    derivatives = jax.vmap(jax.grad(distribution.to_action))(samples)
    expected = scipy.stats.norm.logpdf(samples, 0.3, np.exp(-0.2)) - np.log(derivatives)
    assert_close(jax.vmap(distribution.log_prob)(samples), expected, 1e-4)
    assert low <= distribution.to_action(jnp.float32(-50)) < distribution.to_action(jnp.float32(50)) <= high


@pytest.mark.slow
def test_categorical_uint8_observations_are_learned_without_normalization():
    def observe(cell, time):
        return jnp.full((3, 3), 11, jnp.uint8).at[1, cell].set(12)

    options = {
        "reset_fn": lambda key: jax.random.randint(key, (), 0, 3),
        "observe_fn": observe,
        "actions": spaces.Discrete(3),
    }
    agent = rj.reinforce(
        *make_one_step_env(lambda cell, action: 1.0 * (action == cell), **options), network=rj.networks.MLP()
    )
    assert agent.evaluate(agent.train(agent.init(KEY), 1000)[0], KEY, 500).returns.mean() > 0.9


def test_channels_first_and_channels_last_give_the_same_output():
    image = jax.random.normal(KEY, (14, 20, 3))
    outputs = []
    for observation in (image, image.transpose(2, 0, 1)):
        network = rj.networks.Default((4,)).for_env(*make_constant_env(observation))
        outputs.append(network.init_with_output(KEY, observation))
    assert outputs[1][1]["params"]["Conv_0"]["kernel"].shape == (3, 3, 3, 16)
    assert_close(*outputs)


def test_the_channel_axis_is_inferred_from_the_shape():
    assert all(map(has_channels_first, [(3, 84, 84), (1, 28, 28), (4, 10, 10), (12, 84, 84), (3, 210, 160)]))
    assert not any(map(has_channels_first, [(84, 84, 3), (10, 10, 10), (7, 7, 20), (4, 4, 16), (6, 7, 2), (9, 11, 83)]))


def test_counters_are_encoded_as_numbers_and_categories_as_one_hot():
    other = {"x": Box(0, 1, ())}
    assert find_counters(other | {"a.step_count": Discrete(400), "cell": Discrete(500), "turn": Discrete(2)}) == [
        "a.step_count"
    ]
    assert find_counters(other | {"n": Discrete(4000)}) == ["n"] and not find_counters({"": Discrete(4000)})
    observation_space = spaces.Dict({"step_count": spaces.Discrete(4000), "cell": spaces.Discrete(5)})
    env = make_constant_env({"step_count": 7, "cell": 1}, observations=observation_space)
    assert get_parameter_shapes(env)["Dense_0"]["kernel"] == (1 + 5, 64)


@pytest.mark.parametrize(
    "observation",
    [
        {"action_mask": jnp.array([0, 0, -1e9])},
        {"action_mask": jnp.array([0, 0, -INF])},
        {"action_mask": jnp.array([1, 1, -1])},
        {"player": {"action_mask": jnp.array([True, True, False])}},
    ],
)
def test_additive_signed_and_nested_masks_are_applied(observation):
    assert set(sample_actions(make_constant_env(observation, actions=spaces.Discrete(3)))) == {0, 1}


def test_several_masks_are_rejected():
    entry = {"action_mask": jnp.ones(2, bool)}
    with pytest.raises(ValueError, match="several masks: a.action_mask, b.action_mask"):
        rj.reinforce(*make_constant_env({"a": entry, "b": entry}))


@pytest.mark.parametrize(
    ("space", "values"),
    [
        (gymnasium.spaces.Discrete(3, start=-1), [{-1, 0, 1}]),
        (gymnasium.spaces.MultiBinary([2, 2]), [{0, 1}] * 4),
        (gymnasium.spaces.MultiDiscrete([2, 4], start=[5, -1]), [{5, 6}, {-1, 0, 1, 2}]),
    ],
)
def test_gymnasium_discrete_action_spaces(space, values):
    env = make_one_step_env(lambda data, action: action.ravel()[-1], actions=space)
    actions = sample_actions(env)
    assert actions.shape[1:] == space.shape and [set(column) for column in actions.reshape(200, -1).T] == values
    agent = rj.reinforce(*env)
    assert set(agent.evaluate(agent.init(KEY), KEY, 100).returns.tolist()) == values[-1]


class LinenWithConstants(nn.Module):
    @nn.compact
    def __call__(self, x):
        gain = self.variable("constants", "gain", lambda: jax.random.normal(self.make_rng("params"), (2,)))
        order = self.variable("constants", "order", lambda: jnp.array([1, 0]))
        return nn.Dense(2)(x[order.value] * gain.value)


class NNXWithConstants(nnx.Module):
    def __init__(self, rngs):
        self.gain, self.key = nnx.Variable(jax.random.normal(rngs(), (2,))), rngs()
        self.order, self.out = jnp.array([1, 0]), nnx.Linear(2, 2, rngs=rngs)
        self.shifts = nnx.List([nnx.Dict(first=jax.random.normal(rngs(), (2,)))])

    def __call__(self, x):
        return self.out(x[self.order] * self.gain[...] + jax.random.normal(self.key) + self.shifts[0]["first"])


def make_sign_env():
    return make_one_step_env(
        lambda x, action: 1.0 * (action == (x[0] > 0)), reset_fn=lambda key: jax.random.normal(key, (2,))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "get_constants"),
    [
        (LinenWithConstants(), lambda p: p["constants"]["gain"]),
        (NNXWithConstants, lambda p: jnp.concatenate([p["gain"][...], p["key"], p["shifts"][0]["first"]])),
    ],
)
def test_constants_differ_between_seeds_and_are_not_trained(network, get_constants):
    agent = rj.reinforce(*make_sign_env(), network=network, optimizer=optax.adamw(0.1, weight_decay=0.1))
    first, other = map(agent.init, toy_environments.make_keys(2))
    trained, history = agent.train(first, 20)
    assert not history.skipped.any() and np.all(get_constants(first.params) != get_constants(other.params))
    assert_same(get_constants(trained.params), get_constants(first.params))
    assert sum(leaf.size for leaf in jax.tree.leaves(trained.opt_state)) == 1 + 2 * 6  # Adam's state for one Dense


def make_linen_factory(layer):
    return lambda training: nn.Sequential([nn.Dense(2), layer(not training)])


def make_nnx_factory(layer):
    def factory(rngs, training):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), lambda x: x[None], layer(rngs), lambda x: x[0])
        model.train() if training else model.eval()
        return model

    return lambda training: lambda rngs: factory(rngs, training)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (
            make_linen_factory(lambda is_eval: nn.BatchNorm(use_running_average=is_eval)),
            "statistics.*use_running_average=True",
        ),
        (
            make_linen_factory(lambda is_eval: nn.Dropout(0.5, deterministic=is_eval)),
            "random numbers.*deterministic=True",
        ),
        (make_nnx_factory(lambda rngs: nnx.BatchNorm(2, rngs=rngs)), r"statistics.*model.eval\(\)"),
        (
            make_nnx_factory(lambda rngs: nnx.SpectralNorm(nnx.Linear(2, 2, rngs=rngs), update_stats=True, rngs=rngs)),
            r"batch_stats.*model.eval\(\)",
        ),
        (make_nnx_factory(lambda rngs: nnx.Dropout(0.5, rngs=rngs)), r"random numbers.*model.eval\(\)"),
        (lambda training: eqx.nn.Dropout(0.5, inference=not training), "random numbers.*inference_mode"),
    ],
)
def test_layers_in_training_mode_are_rejected(network, message):
    with pytest.raises(ValueError, match=message):
        rj.reinforce(*make_sign_env(), network=network(training=True))
    assert rj.reinforce(*make_sign_env(), network=network(training=False)).estimator.policy.sample.shape == ()


class MutatingNetwork(nnx.Module):
    def __init__(self, variable_type, write, rngs):
        self.variable, self.write, self.out = variable_type(jnp.ones(2)), write, nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x):
        self.variable[...] = self.write(self.variable[...], x)
        return self.out(x) * self.variable[...]


@pytest.mark.parametrize(
    ("variable_type", "write"),
    [
        (nnx.Variable, lambda old, x: old + 1),
        (nnx.Cache, lambda old, x: x),
        (nnx.Variable, lambda old, x: jnp.zeros(2)),
        (nnx.Param, lambda old, x: 0.9 * old + 0.1 * x),
    ],
)
def test_any_write_to_a_variable_is_rejected(variable_type, write):
    with pytest.raises(ValueError, match="writes its variable variable"):
        rj.reinforce(*make_sign_env(), network=lambda rngs: MutatingNetwork(variable_type, write, rngs))


class ScannedNetwork(nnx.Module):
    """NNX's transforms write every variable back, and WeightNorm overwrites its layer's kernel."""

    def __init__(self, rngs):
        self.gains = nnx.Variable(jnp.ones((3, 2)))
        self.out = nnx.WeightNorm(nnx.Linear(2, 2, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        x = nnx.scan(lambda x, gain: x * gain[...], in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.gains)
        return nnx.jit(lambda model, x: model.out(x))(self, x)


def test_stateless_writes_are_accepted():
    for network in (ScannedNetwork, lambda rngs: MutatingNetwork(nnx.Intermediate, lambda old, x: x, rngs)):
        assert rj.reinforce(*make_sign_env(), network=network).estimator.policy.sample.shape == ()


def test_equinox_layers_with_a_state_are_rejected():
    layer = eqx.nn.SpectralNorm(eqx.nn.Linear(2, 2, key=KEY), "weight", key=KEY)
    with pytest.raises(ValueError, match="writes mutable state"):
        rj.reinforce(*make_sign_env(), network=layer)


def test_act_does_not_wrap_an_observation_around():
    env = make_one_step_env(lambda data, action: action, reset_fn=lambda key: jnp.zeros(2))
    agent = rj.reinforce(*env, network=toy_environments.make_fixed_network(1.0, lambda weight, x: weight * x))
    for observation in (np.array([1, 2**32]), [1, 2**32]):
        assert agent.act(agent.init(KEY), observation, KEY, greedy=True) == 1
    with pytest.raises(ValueError, match=r"observation holds 1e\+300"):
        agent.act(agent.init(KEY), np.array([0, 1e300]), KEY)


@pytest.mark.slow
def test_equinox_models_train():
    def factory(key):
        return eqx.nn.MLP(2, 2, 8, 1, activation=lambda x: jnp.tanh(x), key=key)

    agent = rj.reinforce(*make_sign_env(), network=factory)
    first, other = map(agent.init, toy_environments.make_keys(2))
    assert np.all(first.params.layers[0].weight != other.params.layers[0].weight)
    assert agent.evaluate(agent.train(first, 300)[0], KEY, 200, greedy=True).returns.mean() > 0.95
    state = rj.reinforce(*make_sign_env(), network=factory(KEY)).init(KEY)
    assert_same(state.params.layers[0].weight, factory(KEY).layers[0].weight)


def make_mixture(mean):
    return distrax.MixtureSameFamily(distrax.Categorical(jnp.zeros(2)), distrax.Normal(jnp.stack([mean, mean]), 0.2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "distribution",
    [
        lambda mean: distrax.Transformed(distrax.Normal(mean, 0.2), distrax.Tanh()),
        lambda mean: distrax.ClippedNormal(mean, 0.2, -1.0, 1.0),
        make_mixture,
    ],
)
def test_distributions_without_an_entropy_train(distribution):
    env = make_one_step_env(lambda data, action: -jnp.abs(action - 0.5), actions=spaces.Box(-1, 1, ()))
    agent = rj.reinforce(*env, network=toy_environments.make_fixed_network(0.0, lambda mean, _: distribution(mean)))
    assert agent.train(agent.init(KEY), 600)[0].params == pytest.approx(0.53, abs=0.08)


def test_a_greedy_action_without_a_mode_raises():
    env = make_one_step_env(lambda data, action: action, actions=spaces.Box(-1, 1, ()))
    agent = rj.reinforce(*env, network=toy_environments.make_fixed_network(0.0, lambda mean, _: make_mixture(mean)))
    with pytest.raises(ValueError, match=r"mode\(\)"):
        agent.act(agent.init(KEY), 0.0, KEY, greedy=True)
