"""Each type of action, observation and network, on a toy environment that isolates it."""

import collections

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_environments
from assertions import assert_close
from flax import nnx
from gymnax.environments import spaces
from toy_environments import BIT, KEY, Params, ToyEnvironment, flip_coin, make_one_step_env

import reinforce_jax as rj


def train_policy(env, num_updates=150, **settings):
    agent = rj.reinforce(*env, episodes_per_update=32, **settings)
    state, history = agent.train(agent.init(KEY), num_updates)
    assert not history.skipped.any()
    return agent, state, agent.evaluate(state, KEY, 200, greedy=True).returns.mean()


def make_bit_env(encode_bit, **options):
    """Rewards the action that equals a random bit. The observation is `encode_bit(bit)`."""
    return make_one_step_env(
        lambda bit, action: 1.0 * (action == bit),
        reset_fn=flip_coin,
        observe_fn=lambda bit, time: encode_bit(bit),
        **options,
    )


def mark_slow_except(fast_name, names):
    return [pytest.param(name, marks=() if name == fast_name else pytest.mark.slow) for name in names]


Pair = collections.namedtuple("Pair", "noise signal")
OBSERVATIONS = {
    "boolean": lambda: make_bit_env(lambda bit: bit == 1),
    "integers": lambda: make_bit_env(lambda bit: jnp.array([1000 + bit, 7])),
    "pytree": lambda: make_bit_env(lambda bit: {"a": Pair(jnp.ones((2, 2)), (bit,)), "b": 0.5}),
    "image": lambda: make_bit_env(lambda bit: jnp.zeros((6, 6, 2)).at[2, 2 + bit, 1].set(1)),
    "large image of bytes": lambda: make_bit_env(
        lambda bit: jnp.zeros((28, 20), jnp.uint8).at[9, 6 + 6 * bit].set(255)
    ),
}


@pytest.mark.parametrize("name", mark_slow_except("image", OBSERVATIONS))
def test_each_observation_type_is_learned(name):
    _, state, mean_return = train_policy(OBSERVATIONS[name]())
    assert mean_return == 1 and ("Conv_0" in state.params["params"]) == ("image" in name)


@pytest.mark.slow
def test_discrete_observations_are_one_hot():
    """No linear function of the integer separates even from odd."""
    options = {
        "reset_fn": lambda key: {"cell": jax.random.randint(key, (), 0, 6)},
        "observations": spaces.Dict({"cell": spaces.Discrete(6)}),
    }
    env = make_one_step_env(lambda data, action: 1.0 * (action == data["cell"] % 2), **options)
    assert train_policy(env, network=rj.networks.MLP(()), normalize_observations=True)[2] == 1


@pytest.mark.parametrize("squash", [pytest.param(False, marks=pytest.mark.slow), True])
def test_box_actions(squash):
    box, target = spaces.Box(jnp.array([[0.0, -100]]), jnp.array([[1.0, 300]]), (1, 2)), jnp.array([[0.8, 20]])
    env = make_one_step_env(lambda data, action: -jnp.abs((action - target) / (box.high - box.low)).sum(), actions=box)
    agent, state, mean_return = train_policy(env, 600, network=rj.networks.MLP((8,), squash=squash))
    assert mean_return > -0.05
    actions = jax.vmap(lambda key: agent.act(agent.init(KEY), 0.0, key))(toy_environments.make_keys(500))
    assert actions.shape == (500, 1, 2) and np.all((actions >= box.low) & (actions <= box.high))


@pytest.mark.slow
def test_nested_actions_with_a_mask_on_one_subspace():
    actions = spaces.Dict(
        {"move": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, ())]), "fire": spaces.Discrete(4)}
    )

    def compute_reward(data, action):
        return 1.0 * (action["move"][0] == 2) + action["move"][1] + action["fire"]

    def observe(data, time):
        return {"action_mask": {"fire": jnp.array([1, 1, 1, 0])}}

    agent, state, _ = train_policy(make_one_step_env(compute_reward, actions=actions, observe_fn=observe))
    assert agent.act(state, observe(0, 0), KEY, greedy=True) == {"move": (2, pytest.approx(1, abs=1e-3)), "fire": 2}


@pytest.mark.parametrize(
    ("name", "network"),
    [
        ("action_mask", None),
        pytest.param(
            "legal",
            toy_environments.make_fixed_network(jnp.zeros(4), lambda z, _: distrax.Categorical(z)),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_masked_actions_are_never_taken(name, network):
    def compute_reward(forbidden, action):
        return jnp.where(action == forbidden, jnp.nan, action)

    options = {
        "reset_fn": lambda key: jax.random.randint(key, (), 0, 4),
        "observe_fn": lambda x, time: {name: 1.0 * (jnp.arange(4) != x)},
    }
    mean_return = train_policy(
        make_one_step_env(compute_reward, actions=spaces.Discrete(4), **options), action_mask=name, network=network
    )[2]
    assert mean_return == pytest.approx(2.75, abs=0.1)


def make_recall_env():
    """A random bit is observed at the first step, and the action at the tenth step must equal it."""

    def transition(key, bit, action, time):
        return bit, 1.0 * ((time == 9) & (action == bit)), time == 9

    return ToyEnvironment(transition, flip_coin, lambda bit, time: jnp.array([(time == 0) * (2.0 * bit - 1)])), Params(
        20
    )


class AccumulatingNetwork(nnx.Module):
    def __init__(self, rngs):
        self.out = nnx.Linear(1, 2, rngs=rngs)

    def initial_carry(self, observation):
        return jnp.zeros(1)

    def __call__(self, total, observation):
        return total + observation, self.out(total)


@pytest.mark.parametrize(
    "network",
    [
        rj.networks.Recurrent((16,)),
        pytest.param(rj.networks.Recurrent((8,), cell=nn.LSTMCell(16)), marks=pytest.mark.slow),
        pytest.param(AccumulatingNetwork, marks=pytest.mark.slow),
    ],
)
def test_recurrent_networks_recall_the_first_observation(network):
    agent, state, mean_return = train_policy(make_recall_env(), 300, network=network)
    assert mean_return == 1
    for bit in (0, 1):
        observations = [jnp.array([2.0 * bit - 1])] + [jnp.zeros(1)] * 9
        carry = agent.initial_carry(state, observations[0])
        for observation in observations:
            action, carry = agent.act(state, observation, KEY, greedy=True, carry=carry)
        assert action == bit
    with pytest.raises(ValueError, match="initial_carry"):
        agent.act(state, observations[0], KEY)


@pytest.mark.slow
def test_a_feed_forward_network_fails_the_recall_task():
    assert train_policy(make_recall_env())[2] < 0.65


class FixedFeatures(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x * self.variable("constants", "gain", lambda: jnp.ones(1)).value)


NETWORKS = {
    "linen": FixedFeatures(),
    "nnx": lambda rngs: nnx.Linear(1, 2, rngs=rngs),
    "pair": (lambda key, x: jax.random.normal(key, (1, 2)), lambda w, x: x @ w),
    "distrax": (lambda key, x: jax.random.normal(key, (1, 2)), lambda w, x: distrax.Categorical(x @ w)),
}


@pytest.mark.parametrize("name", mark_slow_except("nnx", NETWORKS))
def test_user_supplied_networks_train(name):
    agent, state, mean_return = train_policy(
        make_bit_env(lambda bit: jnp.array([2.0 * bit - 1])), 300, network=NETWORKS[name]
    )
    assert mean_return == 1
    assert any(
        np.ptp(leaf, 0).any() for leaf in jax.tree.leaves(jax.vmap(agent.init)(toy_environments.make_keys(2)).params)
    )
    assert name != "linen" or state.params["constants"]["gain"] == 1


@pytest.mark.slow
def test_a_distrax_distribution_over_a_box():
    env = make_one_step_env(lambda data, action: -jnp.abs(action - 0.5).sum(), actions=spaces.Box(-1, 1, (2,)))
    network = toy_environments.make_fixed_network(jnp.zeros(2), lambda mean, _: distrax.Normal(mean, 0.2))
    assert train_policy(env, 500, network=network)[2] > -0.1


@pytest.mark.slow
def test_user_supplied_networks_receive_the_raw_observation():
    signatures = []
    network = toy_environments.make_fixed_network(
        0.0, lambda z, x: signatures.append(jax.tree.map(lambda a: (a.dtype.name, a.shape), x)) or jnp.stack([0.0, z])
    )
    train_policy(
        make_bit_env(lambda bit: {"cell": bit, "grid": jnp.ones((2, 3), bool).astype(jnp.float32)}), 1, network=network
    )
    assert signatures and all(x == {"cell": ("int32", ()), "grid": ("float32", (2, 3))} for x in signatures)


@pytest.mark.slow
@pytest.mark.parametrize(("observation_scale", "reward_scale"), [(1e-6, 1e6), (1e6, 1e-5)])
def test_the_default_preset_learns_at_any_scale(cli, tmp_path, observation_scale, reward_scale):
    (tmp_path / "scaled_env.py").write_text("""
import jax, jax.numpy as jnp, toy_environments
def make(observation_scale):
    return toy_environments.make_one_step_env(
        lambda x, action: jnp.array([5.0 + (action == (x[0] > x[1]))]),
        reset_fn=lambda key: jax.random.normal(key, (2,)),
        observe_fn=lambda x, time: observation_scale * (x + 50),
    )
""")
    cli(
        "train",
        "scaled_env:make",
        "--env-kwargs",
        f"observation_scale={observation_scale}",
        "--env-params",
        f"scale={reward_scale}",
        "--out",
        "run",
    )
    assert rj.load_run("run").evaluate(1000)["mean_return"] / reward_scale > 5.95


def test_python_scalars_in_the_state_take_the_dtype_of_the_step():
    env = ToyEnvironment(
        lambda key, total, action, time: (total + 0.25, total, False), lambda key: 0, lambda *_: jnp.zeros(1), BIT
    )
    episodes = rj.rollout(lambda *_: jnp.zeros(2), None, env, Params(3), KEY, 1)
    assert episodes.rewards[:, 0].tolist() == [0, 0.25, 0.5]


def test_attention_is_permutation_equivariant_for_any_item_count():
    network = rj.networks.Attention(items=("xy",), flags=("seen",), pointers=("current",), context=("fuel",), width=16)

    def make_observation(order):
        rng = np.random.default_rng(0)
        items = {"xy": rng.normal(size=(9, 2)), "seen": np.arange(9) < 2, "action_mask": np.arange(9) > 2}
        return {name: x[order] for name, x in items.items()} | {"current": np.argmax(order == 1), "fuel": 0.3}

    @jax.jit
    def compute_logits(observation):
        return network.apply(params, network.apply(params, observation, method="initial_carry"), observation)[1]

    init = jax.jit(lambda x: network.init(KEY, x, method=lambda module, x: module(module.initial_carry(x), x)))
    params = init(make_observation(np.arange(5)))
    rng = np.random.default_rng(2)
    params = jax.tree.map(lambda leaf: np.asarray(leaf) + rng.normal(0, 0.05, leaf.shape), params)
    order = np.random.default_rng(1).permutation(9)
    assert np.ptp(compute_logits(make_observation(order))) > 0.1
    assert_close(compute_logits(make_observation(order)), compute_logits(make_observation(np.arange(9)))[order], 1e-4)
