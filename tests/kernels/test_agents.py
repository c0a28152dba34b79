"""Agents on the kernels beside the same agents on XLA, and how an implementation is chosen."""

import equinox as eqx
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from assertions import assert_close
from conftest import cpu_only
from flax import nnx
from helpers import LearnedCarryNetwork, read_metrics, set_size_limits
from toy_environments import KEY, Params, ToyEnvironment, make_cart_pole, spaces

import reinforce_jax as rj
from reinforce_jax.compiler.passes import iterate_equations
from reinforce_jax.compiler.triton import elementwise, launch
from reinforce_jax.estimation.triton import backend, verification
from reinforce_jax.rollouts import memory_budget

pytestmark = pytest.mark.kernels
UNCOVERED = {"Snake-misc", "Pong-misc", "MNISTBandit-bsuite"}  # large observations, as in all of MinAtar
COVERED = [name for name in gymnax.registered_envs if name not in UNCOVERED and "MinAtar" not in name]


class Warehouse(ToyEnvironment):
    """Shelves that empty at random. The action restocks one, unless it is full, and a full shelf is masked."""

    def __init__(self):
        super().__init__(None, lambda key: jax.random.randint(key, (6,), 0, 4), self.observe, spaces.Discrete(6))

    def observe(self, stock, time):
        return {"stock": stock / 3, "action_mask": (stock < 3).at[0].set(True)}

    def step_env(self, key, state, action, params):
        shelf_key, demand_key, end_key = jax.random.split(key, 3)
        stock, shelf = state.data.at[action].add(1), jax.random.permutation(shelf_key, 6)[0]
        sold = jnp.minimum(stock[shelf], jax.random.poisson(demand_key, 1.5))
        stock = jax.lax.cond(sold > 0, lambda: stock.at[shelf].add(-sold), lambda: jnp.roll(stock, 1))
        info = {"cost": 0.1 * stock.sum(), "stock": stock}
        state, reward = toy_environments.State(state.time + 1, stock), params.scale * sold
        return self.observe(stock, 0), state, reward, jax.random.bernoulli(end_key, 0.15), info


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width, activation in ((40, nn.gelu), (9, nn.silu), (100, nn.elu)):
            x = activation(nn.LayerNorm()(nn.Dense(width)(x)))
        return nn.Dense(2)(x), nn.Dense(1)(x)[0]


def make_nnx_network(rngs):
    return nnx.Sequential(nnx.Linear(4, 20, rngs=rngs), nnx.softplus, nnx.Linear(20, 2, rngs=rngs))


def make_warehouse(**settings):
    return Warehouse(), Params(5), settings


def make_cart_pole_case(limit=14, **settings):
    env, params = make_cart_pole(limit)
    return env, params.replace(theta_threshold_radians=0.1), settings


def sample_starts():
    env, params = make_cart_pole()
    return jax.vmap(env.reset, (0, None))(toy_environments.make_keys(5), params)


def penalize_cost(step):
    return step.reward - step.info["cost"] - 0.1 * step.log_prob


def add_logit_penalty(step):
    return -step.log_prob * step.advantage + 0.01 * step.time * jnp.sum(step.distribution.probs**2)


FEATURES = {
    "defaults": lambda: make_cart_pole_case(),
    "masks, hooks and tracking": lambda: make_warehouse(
        reward=penalize_cost, loss=add_logit_penalty, track={"cost": "sum", "stock": "last"}, entropy_coef=0.1
    ),
    "groups and multistart": lambda: make_warehouse(
        baseline=rj.baselines.leave_one_out(3, whole_episode=True), multistart=True
    ),
    "repeats and starts": lambda: make_cart_pole_case(action_repeat=3, starts=sample_starts(), discount_gradient=True),
    "many repeats": lambda: (*gymnax.make("Pendulum-v1"), {"max_steps": 30, "action_repeat": 12}),
    "greedy baseline": lambda: make_cart_pole_case(
        baseline=rj.baselines.greedy(2), network=rj.networks.MLP((5,), nn.relu)
    ),
    "value network": lambda: make_cart_pole_case(6, baseline=rj.baselines.value(scale=True), bootstrap=True),
    "layer norm": lambda: make_cart_pole_case(network=Normalized(), baseline=rj.baselines.value_head()),
    "wide": lambda: make_cart_pole_case(5, network=rj.networks.MLP((256, 200), nn.leaky_relu), baseline=None),
    "clipped actions": lambda: (
        *gymnax.make("Reacher-misc"),
        {"max_steps": 5, "network": rj.networks.MLP(squash=False)},
    ),
    "nnx": lambda: make_cart_pole_case(network=make_nnx_network),
    "equinox": lambda: make_cart_pole_case(network=lambda key: eqx.nn.MLP(4, 2, 24, 2, key=key)),
    "gru": lambda: make_cart_pole_case(
        network=rj.networks.Recurrent(), baseline=rj.baselines.value_head(), bootstrap=True
    ),
    "lstm": lambda: make_cart_pole_case(network=rj.networks.Recurrent((12,), cell=nn.OptimizedLSTMCell(12))),
    "shared carry": lambda: (
        *toy_environments.make_drifting_env(),
        {"network": LearnedCarryNetwork(), "baseline": rj.baselines.leave_one_out(2)},
    ),
    "devices": lambda: make_cart_pole_case(devices=jax.devices(), episodes_per_update=4),
}


def compare_updates(env, env_params, settings):
    settings = {"optimizer": optax.sgd(0.01), "episodes_per_update": 6} | settings
    kernels, xla = (rj.reinforce(env, env_params, implementation=name, **settings) for name in ("triton", "xla"))
    assert (kernels.implementation, kernels.fallback_reason, xla.implementation) == ("triton", None, "xla")
    state = xla.init(KEY)
    # The built-in heads start near 0, which would hide most of the network.
    noise = optax.tree.random_like(KEY, trainable := xla.estimator.policy.get_trainable(state.weights))
    state = state.replace(
        **xla.estimator.policy.replace_trainable(state.weights, optax.tree.add_scale(trainable, 0.1, noise))._asdict()
    )
    actual, expected = kernels.train(state, 2), xla.train(state, 2)
    assert_close(actual, expected, 5e-4)
    names = {eqn.primitive.name for eqn in iterate_equations(jax.make_jaxpr(kernels.update)(state))}
    assert names & {"pure_callback", "triton_kernel_call"}
    assert kernels.estimator.backend.has_gradient_kernel != xla.estimator.policy.is_recurrent
    return kernels, xla, expected[0]


@pytest.mark.parametrize("name", FEATURES)
def test_updates_are_those_of_xla(monkeypatch, name):
    set_size_limits(monkeypatch, num_slots=4, chunk_length=4, microbatch_size=16)
    kernels, _, state = compare_updates(*FEATURES[name]())
    assert not np.allclose(*(optax.tree.norm(x.params) for x in (state, kernels.init(KEY))), 1e-6)


@pytest.mark.parametrize("name", COVERED)
def test_episodes_and_updates_are_those_of_xla_on_gymnax(name):
    kernels, xla, state = compare_updates(*gymnax.make(name), {"max_steps": 8 if "DeepSea" in name else 11})
    assert_close(kernels.play(state, KEY, 5), xla.play(state, KEY, 5), 2e-4)


@pytest.mark.parametrize("options", [{"greedy": True}, {"best_of": 3, "multistart": True}])
def test_evaluations_are_those_of_xla(options):
    env, params, _ = make_warehouse()
    agents = [rj.reinforce(env, params, implementation=name, track={"cost": "sum"}) for name in ("triton", "xla")]
    state = agents[1].init(KEY)
    assert_close(*(agent.evaluate(state, KEY, 7, **options) for agent in agents))


def test_rollouts_under_vmap_and_grad_are_those_of_xla():
    env, params = make_cart_pole(12)

    def compute_loss(implementation, weights, gravity, key):
        episodes = rj.rollout(
            lambda _, x: x @ weights, None, env, params.replace(gravity=gravity), key, 3, max_steps=12,
            implementation=implementation,
        )  # fmt: skip
        return jnp.sum(episodes.observations @ weights), episodes

    arguments = jax.random.normal(KEY, (4, 2)), jnp.array([1.0, 60.0]), toy_environments.make_keys(2)
    mapped = jax.vmap(jax.grad(compute_loss, 1, has_aux=True), (None, None, 0, 0))
    assert_close(mapped("triton", *arguments), mapped("xla", *arguments), 1e-4)


def test_a_sweep_of_traced_settings_is_a_grid_axis(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # on a CPU, runs would go one after another
    env, params, _ = make_cart_pole_case(8)

    def train(implementation, key, gamma, force, rate):
        settings = {"optimizer": optax.sgd(rate), "gamma": gamma, "episodes_per_update": 3, "max_steps": 8}
        agent = rj.reinforce(env, params.replace(force_mag=force), implementation=implementation, **settings)
        return agent.train(agent.init(key), 2)

    mapped = jax.jit(jax.vmap(train, (None, 0, 0, 0, 0)), static_argnums=0)
    arguments = (
        toy_environments.make_keys(3),
        jnp.array([0.5, 0.9, 1]),
        jnp.array([5.0, 10, 30]),
        jnp.array([0.01, 0.02, 0.03]),
    )
    assert_close(mapped("triton", *arguments), mapped("xla", *arguments), 2e-4)
    assert "scan" not in {equation.primitive.name for equation in mapped.trace("triton", *arguments).jaxpr.eqns}


def make_spectral_env():
    return ToyEnvironment(
        lambda key, x, action, time: (jnp.linalg.cholesky(jnp.diag(x + action))[0], 1.0, False), lambda key: jnp.ones(2)
    )


UNSUPPORTED = {
    "primitive cholesky": lambda: (make_spectral_env(), Params(3), {}),
    "observation has 400 elements.* 64": lambda: (*gymnax.make("Breakout-MinAtar"), {}),
    "state has 129 elements.* 128": lambda: (
        *toy_environments.make_one_step_env(
            lambda *_: 1.0, reset_fn=lambda key: jnp.ones(128), observe_fn=lambda x, _: x[0]
        ),
        {},
    ),
    "layer of width 257.* 256": lambda: make_cart_pole_case(network=rj.networks.MLP((257,))),
    "runs in Python": lambda: (*rj.from_gymnasium("CartPole-v1"), {}),
}


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(backend, "find_missing_requirement", lambda _: None)
    monkeypatch.setattr(verification, "_failures", {})


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_an_unsupported_program_is_rejected_if_requested_and_else_runs_on_xla(simulated_gpu, cause):
    env, params, settings = UNSUPPORTED[cause]()
    with pytest.raises(ValueError, match=cause):
        rj.reinforce(env, params, implementation="triton", **settings)
    agent = rj.reinforce(env, params, **settings)
    assert agent.implementation == "xla" and cause.partition(".*")[0] in agent.fallback_reason


def test_a_batch_that_needs_the_bounded_buffer_runs_on_xla(simulated_gpu, monkeypatch):
    monkeypatch.setattr(memory_budget, "get_buffer_byte_limit", lambda: 0)
    assert "bounded buffer" in rj.reinforce(*gymnax.make("Catch-bsuite")).fallback_reason


def test_a_loss_that_no_kernel_expresses_leaves_only_the_gradient_to_xla():
    def compute_loss(step):
        return -step.advantage * step.log_prob * jnp.linalg.cholesky(jnp.diag(step.distribution.probs))[0, 0]

    agents = [rj.reinforce(*make_cart_pole(12), loss=compute_loss, implementation=name) for name in ("triton", "xla")]
    assert agents[0].implementation == "triton" and not agents[0].estimator.backend.has_gradient_kernel
    assert_close(*(agent.update(agent.init(KEY))[1] for agent in agents), 1e-4)


def test_the_default_on_a_gpu_is_the_rollout_kernel(simulated_gpu):
    agent = rj.reinforce(*toy_environments.make_bandit())
    assert agent.implementation == "triton" and not agent.estimator.backend.has_gradient_kernel


@pytest.mark.parametrize(
    ("template", "cause"),
    [("libdevice.sinh({0}) + 9.0", "other results than XLA"), ("tl.missing({0})", "failed to compile")],
)
def test_a_faulty_kernel_gives_one_warning_and_xla(simulated_gpu, monkeypatch, template, cause):
    monkeypatch.setitem(elementwise._TEMPLATES, "sin", template)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        agents = [rj.reinforce(*make_cart_pole(5), network=nn.Dense(2)) for _ in range(2)]
    assert len(caught) == 1 and all(
        agent.implementation == "xla" and cause in agent.fallback_reason for agent in agents
    )


def test_a_faulty_gradient_kernel_leaves_the_rollout_kernel_in_use(simulated_gpu, monkeypatch):
    monkeypatch.setitem(elementwise._TEMPLATES, "one_minus_square", "{0}")  # only tanh's derivative has it
    with pytest.warns(RuntimeWarning, match="gradient kernel gave other results"):
        agent = rj.reinforce(*make_cart_pole(5), implementation="triton")
    assert agent.implementation == "triton" and not agent.estimator.backend.has_gradient_kernel


def test_generated_source_holds_no_names_of_the_user(monkeypatch):
    sources, load_kernel, name = [], launch._load_kernel, "secret'); import os #"
    monkeypatch.setattr(launch, "_load_kernel", lambda *args: sources.append(args[0]) or load_kernel(*args))
    env = toy_environments.make_one_step_env(
        lambda data, action: jax.ad_checkpoint.checkpoint_name(action, name), observe_fn=lambda x, _: {name: x}
    )
    agent = rj.reinforce(*env, implementation="triton")
    jax.eval_shape(agent.update, agent.trainer.shapes)
    assert len(set(sources)) >= 3 and not any("secret" in source for source in sources)


@cpu_only
def test_the_command_line_trains_through_the_kernels(cli):
    for name in ("triton", "xla"):
        output = cli(
            "train", "CartPole-v1", "--implementation", name, "--num-updates", 2, "--max-steps", 25, "--out", name
        )
        assert name in (output + cli.err).lower().partition("implementation")[2].splitlines()[0]
    assert_close(*([row["episode_return"] for row in read_metrics(name)] for name in ("triton", "xla")))
