"""The two usual ways to write REINFORCE in JAX, as fixed references for speed, and the networks to time them with.

Both use Adam and no baseline. On a `Box`, the policy is the mean of a unit Gaussian. Each builder returns
`(carry, train)`, and `train(carry)` returns `(carry, valid step count)`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

type Reference = tuple[Carry, Callable[[Carry], tuple[Carry, jax.Array]]]


class EnvironmentBatch(NamedTuple):
    observations: jax.Array
    states: Any
    hidden_state: jax.Array | None


class Carry(NamedTuple):
    params: Any
    opt_state: optax.OptState
    envs: EnvironmentBatch
    key: jax.Array


class Steps(NamedTuple):
    observation: jax.Array
    action: jax.Array
    reward: jax.Array
    done: jax.Array
    is_active: jax.Array


class FeedForwardPolicy(nn.Module):
    """Logits for one observation. With `filters`, a 3×3 convolution comes first."""

    num_actions: int
    hidden: Sequence[int] = (128,)
    activation: Callable = nn.relu
    filters: int = 0
    dtype: Any = None  # of the hidden layers

    @nn.compact
    def __call__(self, observation: jax.Array) -> jax.Array:
        features = observation.astype(jnp.float32)
        if self.filters:
            features = nn.relu(nn.Conv(self.filters, (3, 3), padding="VALID")(features))
        features = features.ravel()
        for width in self.hidden:
            features = self.activation(nn.Dense(width, dtype=self.dtype)(features))
        return nn.Dense(self.num_actions)(features)


class GRUPolicy(nn.Module):
    """Returns the next hidden state and the logits."""

    num_actions: int
    width: int = 64

    def initial_carry(self, observation: jax.Array) -> jax.Array:
        return jnp.zeros(self.width)

    @nn.compact
    def __call__(self, hidden_state: jax.Array, observation: jax.Array) -> tuple[jax.Array, jax.Array]:
        hidden_state, features = nn.GRUCell(self.width)(hidden_state, observation.ravel().astype(jnp.float32))
        return hidden_state, nn.Dense(self.num_actions)(features)


def build_padded(
    env: Any, env_params: Any, num_episodes: int, num_updates: int, learning_rate: float, network: Any
) -> Reference:
    """Complete episodes: scan each to the time limit, and mask the steps after it ends."""
    horizon = int(env_params.max_steps_in_episode)
    return _build_reference(
        env, env_params, num_episodes, horizon, num_updates, learning_rate, network, whole_episodes=True
    )


def build_windowed(
    env: Any, env_params: Any, num_envs: int, num_updates: int, learning_rate: float, network: Any
) -> Reference:
    """32-step windows of auto-resetting environments: no padding, but returns are truncated."""
    return _build_reference(env, env_params, num_envs, 32, num_updates, learning_rate, network, whole_episodes=False)


def _build_reference(
    env: Any,
    env_params: Any,
    num_envs: int,
    horizon: int,
    num_updates: int,
    learning_rate: float,
    network: Any,
    whole_episodes: bool,
) -> Reference:
    optimizer, is_recurrent = optax.adam(learning_rate), isinstance(network, GRUPolicy)
    is_discrete = hasattr(env.action_space(env_params), "n")

    def apply_policy(params: Any, hidden_state: Any, observations: Any) -> tuple[Any, jax.Array]:
        if is_recurrent:
            return jax.vmap(network.apply, (None, 0, 0))(params, hidden_state, observations)
        return None, jax.vmap(network.apply, (None, 0))(params, observations)

    def reset_hidden_state(hidden_state: Any, done: jax.Array) -> Any:
        return jnp.where(done[:, None], 0, hidden_state) if is_recurrent else None

    def reset_environments(key: jax.Array) -> EnvironmentBatch:
        observations, states = jax.vmap(env.reset, (0, None))(jax.random.split(key, num_envs), env_params)
        hidden_state = jax.vmap(network.initial_carry)(observations) if is_recurrent else None
        return EnvironmentBatch(observations, states, hidden_state)

    def collect_rollouts(params: Any, envs: EnvironmentBatch, key: jax.Array) -> tuple[EnvironmentBatch, Steps]:
        def step(carry: Any, key: jax.Array) -> Any:
            observation, state, hidden_state, is_active = carry
            action_key, env_key = jax.random.split(key)
            hidden_state, output = apply_policy(params, hidden_state, observation)
            if is_discrete:
                action = jax.random.categorical(action_key, output)
            else:
                action = output + jax.random.normal(action_key, output.shape)
            next_observation, state, reward, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(env_key, num_envs), state, action, env_params
            )
            done = terminated | truncated
            stays_active = is_active & ~(done & whole_episodes)
            carry = next_observation, state, reset_hidden_state(hidden_state, done), stays_active
            return carry, Steps(observation, action, reward * is_active, done, is_active)

        (*final, _), steps = jax.lax.scan(step, (*envs, jnp.ones(num_envs, bool)), jax.random.split(key, horizon))
        return EnvironmentBatch(*final), steps

    def compute_loss(params: Any, hidden_state: Any, steps: Steps) -> jax.Array:
        def accumulate_return(next_return: jax.Array, step: Steps) -> tuple[jax.Array, jax.Array]:
            value = step.reward + 0.99 * next_return * ~step.done
            return value, value

        def apply_step(hidden_state: Any, step: Steps) -> tuple[Any, jax.Array]:
            hidden_state, output = apply_policy(params, hidden_state, step.observation)
            return reset_hidden_state(hidden_state, step.done), output

        _, returns = jax.lax.scan(accumulate_return, jnp.zeros(num_envs), steps, reverse=True)
        if is_recurrent:
            _, output = jax.lax.scan(apply_step, hidden_state, steps)
        else:
            _, output = jax.vmap(apply_policy, (None, None, 0))(params, None, steps.observation)
        if is_discrete:
            log_probs = jnp.take_along_axis(jax.nn.log_softmax(output), steps.action[..., None], -1)[..., 0]
        else:
            log_probs = -0.5 * jnp.square(steps.action - output).sum(-1)
        return -jnp.sum(log_probs * returns * steps.is_active) / num_envs

    def update(carry: Carry, _: None) -> tuple[Carry, jax.Array]:
        params, opt_state, envs, key = carry
        key, reset_key, rollout_key = jax.random.split(key, 3)
        envs = reset_environments(reset_key) if whole_episodes else envs
        final_envs, steps = collect_rollouts(params, envs, rollout_key)
        updates, opt_state = optimizer.update(jax.grad(compute_loss)(params, envs.hidden_state, steps), opt_state)
        return Carry(optax.apply_updates(params, updates), opt_state, final_envs, key), steps.is_active.sum()

    @jax.jit
    def train(carry: Carry) -> tuple[Carry, jax.Array]:
        carry, step_counts = jax.lax.scan(update, carry, length=num_updates)
        return carry, step_counts.sum()

    init_key, reset_key, key = jax.random.split(jax.random.key(0), 3)
    observations, _, hidden_state = envs = reset_environments(reset_key)
    params = network.init(init_key, *([hidden_state[0]] if is_recurrent else []), observations[0])
    return Carry(params, optimizer.init(params), envs, key), train
