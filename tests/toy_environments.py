"""Tiny environments with known answers, and networks that are only a table."""

from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

KEY = jax.random.key(0)
BIT = spaces.Discrete(2)


@struct.dataclass
class State(environment.EnvState):
    data: Any


@struct.dataclass
class Params(environment.EnvParams):
    scale: float = 1.0


class ToyEnvironment(environment.Environment):
    """An environment made of three functions.

    Args:
        transition_fn: `(key, data, action, time) -> (data, reward, terminated)`.
        reset_fn: `key -> data`.
        observe_fn: `(data, time) -> observation`.
    """

    def __init__(
        self, transition_fn, reset_fn=lambda key: jnp.zeros(()), observe_fn=None, actions=BIT, observations=None
    ):
        self.transition_fn, self.reset_fn = transition_fn, reset_fn
        self.observe_fn = observe_fn or (lambda data, time: data)
        self.actions, self.observations = actions, observations

    def reset_env(self, key, params):
        data = self.reset_fn(key)
        return self.observe_fn(data, 0), State(0, data)

    def step_env(self, key, state, action, params):
        data, reward, terminated = self.transition_fn(key, state.data, action, state.time)
        return self.observe_fn(data, state.time + 1), State(state.time + 1, data), reward * params.scale, terminated, {}

    def action_space(self, params=None):
        return self.actions

    def observation_space(self, params):
        if self.observations is None:
            raise NotImplementedError
        return self.observations


def make_one_step_env(reward_fn, **options):
    """A single decision, with the reward `reward_fn(data, action)`."""
    return ToyEnvironment(lambda key, data, action, time: (data, reward_fn(data, action), True), **options), Params(1)


def flip_coin(key):
    return jax.random.bernoulli(key).astype(jnp.int32)


def make_bandit():
    """The reward is the action, 0 or 1."""
    return make_one_step_env(lambda data, action: action)


def make_corridor(limit=400):
    """Sutton and Barto's example 13.1: three aliased states, with the actions swapped in the middle one."""

    def transition(key, position, action, time):
        position = jnp.maximum(position + jnp.where((action == 1) != (position == 1), 1, -1), 0)
        return position, -1.0, position == 3

    return ToyEnvironment(transition, lambda key: jnp.int32(0), lambda position, time: jnp.zeros(())), Params(limit)


def make_timed_env(sample_length, limit):
    """A reward of 1 for `sample_length(key)` steps, and NaN after that. It observes the time and the length."""

    def transition(key, length, action, time):
        return length, jnp.where(time < length, 1.0, jnp.nan), time + 1 == length

    def observe(length, time):
        return jnp.where(time <= length, jnp.array([time, length], jnp.float32), jnp.nan)

    return ToyEnvironment(transition, sample_length, observe), Params(limit)


def make_drifting_env(limit=9):
    """Uneven episodes whose observations and rewards depend on the start, the actions and chance."""

    def transition(key, x, action, time):
        x = 0.8 * x + 0.5 * jax.random.normal(key, (3,)) + 0.3 * action
        return x, x.sum() + action, x[0] > 0.9

    return ToyEnvironment(transition, lambda key: jax.random.normal(key, (3,)), actions=spaces.Discrete(3)), Params(
        limit
    )


def make_nan_bandit(chance=0.002):
    """A bandit whose reward is occasionally NaN."""
    return ToyEnvironment(
        lambda key, data, action, time: (data, jnp.where(jax.random.uniform(key) < chance, jnp.nan, action), True)
    ), Params(1)


class TabularProblem:
    """A random problem of 3 states and 2 actions, in which a fourth state ends the episode."""

    limit = 5

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.transition_probs = jnp.asarray(rng.dirichlet(np.ones(4), (3, 2)), jnp.float32)
        self.rewards = jnp.asarray(rng.normal(1, 2, (3, 2)), jnp.float32)
        self.logits = jnp.asarray(rng.normal(0, 0.5, (3, 2)), jnp.float32)

    def env(self):
        def transition(key, position, action, time):
            next_state = jax.random.categorical(key, jnp.log(self.transition_probs[position, action]))
            return next_state, self.rewards[position, action], next_state == 3

        return ToyEnvironment(
            transition, lambda key: jax.random.randint(key, (), 0, 3), observations=spaces.Discrete(4)
        ), Params(self.limit)

    def value(self, logits, gamma):
        values = jnp.zeros(3)
        for _ in range(self.limit):
            values = (jax.nn.softmax(logits) * (self.rewards + gamma * self.transition_probs[..., :3] @ values)).sum(1)
        return values.mean()


def make_fixed_network(params, apply):
    """A network that starts at `params`."""
    return (lambda key, observation: jax.tree.map(jnp.asarray, params)), apply


def make_sigmoid_policy(z=0.0):
    """P(action 1) = sigmoid(z)."""
    return make_fixed_network(z, lambda z, observation: jnp.stack([0.0, z]))


def make_cart_pole(limit=500):
    env, params = gymnax.make("CartPole-v1")
    return env, params.replace(max_steps_in_episode=limit)


def make_keys(count, seed=1):
    return jax.random.split(jax.random.key(seed), count)


class CountingEnvironment(ToyEnvironment):
    """Action 1 has a reward of 1 and seldom ends the episode; action 0 often does. `info` counts both."""

    def step_env(self, key, state, action, params):
        *result, _ = super().step_env(key, state, action, params)
        return *result, {"paid": action, "counts": {"actions": jax.nn.one_hot(action, 2)}}


def make_counting_env(features=2):
    def transition(key, data, action, time):
        return data, action, jax.random.uniform(key) < 0.5 - 0.4 * action

    return CountingEnvironment(transition, lambda key: jax.random.normal(key, (features,))), Params(6)


def negate_reward(step):
    return -step.reward


def negate_loss(step):
    return step.log_prob * step.advantage
