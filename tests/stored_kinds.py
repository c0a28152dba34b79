"""The environments and networks of the stored runs of format 1. The stored configs import them by name."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from gymnax.environments import spaces
from toy_environments import make_one_step_env


def _make_guessing_env(start, **options):
    return make_one_step_env(lambda data, action: 1.0 * action, reset_fn=start, **options)


def vector():
    return _make_guessing_env(lambda key: jax.random.normal(key, (3,)))


def symbols():
    return _make_guessing_env(lambda key: jax.random.randint(key, (2, 3), 0, 13).astype(jnp.uint8))


def channels_first():
    return _make_guessing_env(lambda key: jax.random.normal(key, (3, 6, 6)))


def nested_mask():
    return _make_guessing_env(
        lambda key: {"inner": {"action_mask": jnp.array([1.0, 0.0]), "x": jax.random.normal(key)}}
    )


def box(low=-1.0, high=3.0):
    options = {"reset_fn": lambda key: jax.random.normal(key, (3,)), "actions": spaces.Box(low, high, (2,))}
    return make_one_step_env(lambda data, action: -jnp.abs(action - data[:2] - 1).sum(), **options)


def half_open():
    return box(0.0, np.inf)


class _Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        gain = self.variable("constants", "gain", lambda: jax.random.normal(self.make_rng("params"), (3,)))
        return nn.Dense(2)(x * gain.value)


def linen():
    return _Linen()


class NNX(nnx.Module):
    def __init__(self, rngs):
        self.gain = nnx.Variable(jax.random.normal(rngs(), (3,)))
        self.shift = nnx.Variable(jnp.arange(3))
        self.out = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(x * self.gain[...] + self.shift[...].astype(float))


def nnx_model():
    return NNX


def compute_policy_outputs(agent, state):
    """The actions, log-probabilities and values on fixed observations."""
    keys = jax.random.split(jax.random.key(5), 8)
    observations = jax.vmap(agent.estimator.policy.environment.reset)(keys)[0]

    def compute_outputs(observation, key):
        policy = agent.estimator.policy
        output = policy.apply_policy(state.weights, policy.init_carry(state.weights, observation), observation)
        log_prob = output.distribution.log_prob(output.distribution.sample(seed=key))
        return {"action": agent.act(state, observation, key), "log_prob": log_prob, "value": output.value}

    return jax.tree.map(lambda x: x.tolist(), jax.jit(jax.vmap(compute_outputs))(observations, keys))
