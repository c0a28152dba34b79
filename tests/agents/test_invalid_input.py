"""Every invalid input raises a `ValueError` that names its cause."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import pytest
import toy_environments
from flax import nnx
from gymnax.wrappers.purerl import GymnaxWrapper
from helpers import ModifyingWrapper
from toy_environments import KEY, Params, ToyEnvironment, make_fixed_network

import reinforce_jax as rj

baselines = rj.baselines


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 1.5}, "gamma is 1.5.*between 0 and 1"),
        ({"gamma": -0.1}, "gamma"),
        ({"episodes_per_update": 0}, "episodes_per_update.*at least 1"),
        ({"episodes_per_update": 1}, "leave_one_out.*at least 2"),
        ({"episodes_per_update": 10**9}, "do not fit in memory.*At most [0-9,]+ episodes"),
        ({"baseline": baselines.leave_one_out(5)}, "multiple of group_size, such as [23][05]"),
        ({"baseline": baselines.leave_one_out}, "Pass None or a Baseline"),
        ({"baseline": baselines.Baseline(lambda step: step.returns.mean())}, "Shapes differ"),
        ({"bootstrap": True}, "needs a value function"),
        ({"optimizer": 0.01}, "optax.adam"),
        ({"network": nn.Dense(3)}, r"shape \[3\].*2 actions"),
        ({"network": nn.Dense}, "instance of a Linen module"),
        ({"network": nnx.Linear(4, 2, rngs=nnx.Rngs(0))}, "factory"),
        ({"network": nn.Dense(2), "baseline": baselines.value_head()}, r"\(policy, value\)"),
        ({"network": make_fixed_network(0.0, lambda z, x: (x[:2], z))}, "value_head"),
        ({"network": make_fixed_network(0.0, lambda z, x: rj.Gaussian(x[:1], z))}, "does not fit the action space"),
        ({"baseline": baselines.value(nn.Dense(2))}, "one number per observation"),
        ({"action_mask": "legal"}, "Unknown observation entry 'legal'"),
        ({"max_steps": 2.5}, "max_steps"),
    ],
)
def test_invalid_arguments(settings, message):
    with pytest.raises(ValueError, match=message):
        rj.reinforce(*toy_environments.make_cart_pole(), **settings)


@pytest.mark.parametrize(
    ("apply", "message"),
    [(lambda z, x: x[:1], "Return Gaussian"), (lambda z, x: rj.Gaussian(x, z), r"float32\[3\].*\[1\]")],
)
def test_a_network_that_does_not_fit_a_box(apply, message):
    with pytest.raises(ValueError, match=message):
        rj.reinforce(*gymnax.make("Pendulum-v1"), network=make_fixed_network(0.0, apply))


class ResultSelectingWrapper(GymnaxWrapper):
    def __init__(self, env, *indices):
        super().__init__(env)
        self.indices = indices

    def step(self, *args):
        result = [*self._env.step(*args), {}]
        return tuple(result[index] for index in self.indices)


def make_changing_env(update_fn, reward=0.0):
    return ToyEnvironment(
        lambda key, data, action, time: (update_fn(data), reward, False),
        lambda key: {"x": jnp.zeros(2, int)},
        lambda *_: 0.0,
    )


@pytest.mark.parametrize(
    ("env", "params", "message"),
    [
        (
            make_changing_env(lambda data: {"x": data["x"] + 0.5}),
            Params(5),
            r"state.data.x is int32\[2\] after reset but float32\[2\].*cast",
        ),
        (
            make_changing_env(lambda data: {"x": data["x"][None]}),
            Params(5),
            r"state.data.x is int32\[2\] after reset but int32\[1, 2\]",
        ),
        (make_changing_env(lambda data: {**data, "y": 1}), Params(5), "data.y.*same type and fields"),
        (make_changing_env(lambda data: data, jnp.ones(2)), Params(5), "`reward`.*scalar"),
        (make_changing_env(lambda data: data), None, "no time limit.*max_steps"),
        (make_changing_env(lambda data: data), Params(float("inf")), "no time limit"),
        (make_changing_env(lambda data: data), Params(0), "no time limit"),
        (ResultSelectingWrapper(make_changing_env(lambda data: data), 0, 2, 3, 6), Params(5), "returns 4 values"),
        (
            ResultSelectingWrapper(make_changing_env(lambda data: data), 0, 1, 2, 3, 4),
            Params(5),
            "returns 5 values.*truncated, info",
        ),
        (
            ResultSelectingWrapper(make_changing_env(lambda data: data), 0, 1, 2, 3, 6),
            Params(5),
            "five values.*truncated, info",
        ),
        (ModifyingWrapper(make_changing_env(lambda data: data)), Params(5), "final_observation"),
        ("CartPole-v1", None, "gymnax.make"),
    ],
)
def test_environments_that_violate_the_interface(env, params, message):
    with pytest.raises(ValueError, match=message):
        rj.reinforce(env, params, baseline=baselines.value(), bootstrap=True)


def test_a_traced_time_limit_asks_for_max_steps():
    env, params = toy_environments.make_cart_pole()
    with pytest.raises(ValueError, match="Pass max_steps"):
        jax.jit(lambda params: rj.rollout(lambda _, x: x[:2], None, env, params, KEY, 2))(params)


def test_invalid_calls_of_an_agent():
    agent = rj.reinforce(*toy_environments.make_cart_pole())
    with pytest.raises(ValueError, match="jax.vmap for a batch"):
        agent.act(agent.init(KEY), jnp.zeros((5, 4)), KEY)
    with pytest.raises(ValueError, match="several runs"):
        agent.update(jax.vmap(agent.init)(toy_environments.make_keys(2)))
    with pytest.raises(ValueError, match="num_episodes is 0"):
        agent.evaluate(agent.init(KEY), KEY, 0)
    with pytest.raises(ValueError, match="without a carry"):
        rj.per_step_reinforce(*toy_environments.make_cart_pole(), network=rj.networks.Recurrent())
