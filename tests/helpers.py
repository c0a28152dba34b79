"""Helpers that tests of several directories share."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.wrappers import purerl

from reinforce_jax.agents.episodes import record_episodes
from reinforce_jax.agents.learner import derive_batch_key
from reinforce_jax.rollouts import layout
from reinforce_jax.rollouts.size_heuristics import BatchSizeLimits


def collect_next_episodes(agent, state):
    """What `update` is about to collect, as a list of (observations, actions, rewards)."""
    collector = agent.estimator.backend.make_collector(agent.estimator.spec)
    episodes = jax.device_get(
        jax.jit(lambda state: record_episodes(collector, state.weights, derive_batch_key(state))[0])(state)
    )
    return [jax.tree.map(lambda x, i=i, n=n: x[:n, i], episodes[:3]) for i, n in enumerate(episodes.mask.sum(0))]


def set_size_limits(monkeypatch, **sizes):
    monkeypatch.setattr(layout, "select_size_limits", lambda *_: BatchSizeLimits(**sizes))


class ModifyingWrapper(purerl.GymnaxWrapper):
    def reset(self, key, params=None):
        observation, state = self._env.reset(key, params)
        return observation + 100, state

    def step(self, key, state, action, params=None):
        observation, state, reward, *rest = self._env.step(key, state, 1 - action, params)
        return observation + 100, state, 3 * reward, *rest


def read_metrics(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def snapshot_directory(directory):
    """Every file's bytes and modification time, except for the lock file."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def compute_reference_returns(rewards, gamma, bootstrap=0.0):
    return np.array([sum(gamma**k * r for k, r in enumerate([*rewards[t:], bootstrap])) for t in range(len(rewards))])


class LearnedCarryNetwork(nn.Module):
    """Its carry has a trainable static part and, with `has_recurrent_state`, a trainable state and a counter."""

    has_recurrent_state: bool = True

    @nn.compact
    def initial_carry(self, observation):
        carry = {"plan": nn.Dense(4, name="plan")(observation), "memory": nn.Dense(4, name="first")(observation)}
        return carry | {"time": 0} if self.has_recurrent_state else carry

    @nn.compact
    def __call__(self, carry, observation):
        memory = jnp.tanh(nn.Dense(4, name="cell")(jnp.concatenate([carry["plan"], carry["memory"], observation])))
        carry = {**carry, "memory": memory, "time": carry["time"] + 1} if self.has_recurrent_state else carry
        return carry, nn.Dense(3, name="out")(memory)
