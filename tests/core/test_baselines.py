"""The baseline that implements each published method, against that method's formula in NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import reinforce_jax as rj
from reinforce_jax.core.moments import Moments

baselines = rj.baselines
GROUP_SIZE = 4
RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(1, 7, 3 * GROUP_SIZE)
MASK = np.arange(6)[:, None] < LENGTHS
REWARDS = np.where(MASK, RNG.normal(size=MASK.shape), 0).astype(np.float32)
RETURNS = REWARDS[::-1].cumsum(0)[::-1]
TOTALS = REWARDS.sum(0).reshape(-1, GROUP_SIZE)
CENTRED = TOTALS - TOTALS.mean(1, keepdims=True)
GREEDY = RNG.normal(size=3).astype(np.float32)


def broadcast_over_time(episode_values):
    return np.broadcast_to(np.ravel(episode_values), MASK.shape)


def standardize_over_batch(values):
    return (values - values[MASK].mean()) / values[MASK].std(ddof=1)


def reduce_others(reduction):
    return np.array([[reduction(np.delete(group, i)) for i in range(GROUP_SIZE)] for group in TOTALS])


RLOO = baselines.leave_one_out(GROUP_SIZE, whole_episode=True)
METHODS = {
    "RLOO": (RLOO, broadcast_over_time(TOTALS - reduce_others(np.mean))),
    "GRPO": (
        baselines.standardize(GROUP_SIZE, by_length=True),
        broadcast_over_time(CENTRED / TOTALS.std(1, ddof=1, keepdims=True)) / LENGTHS,
    ),
    "GRPO without lengths": (
        baselines.standardize(GROUP_SIZE),
        broadcast_over_time(CENTRED / TOTALS.std(1, ddof=1, keepdims=True)),
    ),
    "Dr. GRPO": (RLOO, broadcast_over_time(CENTRED) * GROUP_SIZE / (GROUP_SIZE - 1)),
    "REINFORCE++": (baselines.standardize(), standardize_over_batch(RETURNS)),
    "REINFORCE++ with a baseline": (
        dataclasses.replace(RLOO, center=True, scale=True),
        standardize_over_batch(broadcast_over_time(CENTRED)),
    ),
    "ReMax": (baselines.greedy(GROUP_SIZE), broadcast_over_time(TOTALS - GREEDY[:, None])),
    "pass@K": (
        baselines.best_of(GROUP_SIZE),
        broadcast_over_time(GROUP_SIZE * (TOTALS.max(1, keepdims=True) - reduce_others(np.max))),
    ),
}


@pytest.mark.parametrize("name", METHODS)
def test_baselines_equal_the_published_formulas(strict, name):
    baseline, expected = METHODS[name]
    greedy = {"greedy": GREEDY} if name == "ReMax" else {}
    actual = baseline(np.where(MASK, RETURNS, np.nan), MASK, rewards=np.where(MASK, REWARDS, np.nan), **greedy)
    assert_allclose(actual, np.where(MASK, expected, 0), atol=2e-5)


@pytest.mark.parametrize(
    "baseline",
    [
        baselines.leave_one_out(whole_episode=True, scale=True),
        baselines.standardize(8),
        baselines.best_of(8, scale=True),
    ],
)
@pytest.mark.parametrize(("count", "scale", "offset"), [(6, 1, 3), (200, 1e4, 0), (30, 1e-3, 1e-3)])
def test_permuted_rewards_give_zero_advantage(baseline, count, scale, offset):
    step_rewards = (offset + scale * np.random.default_rng(count).normal(size=count)).astype(np.float32)
    rewards = jnp.stack([np.random.default_rng(seed).permutation(step_rewards) for seed in range(8)], 1)
    assert not baseline(rj.discounted_returns(rewards, 1.0), rewards=rewards).any()
    rewards = rewards.at[0, 3].add(scale / 10)
    assert (baseline(rj.discounted_returns(rewards, 1.0), rewards=rewards)[:, 3] > 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: baselines.Baseline(value="heda"), "Did you mean 'head'"),
        (lambda: baselines.Baseline(critic=baselines.Critic(2.0)), "needs a value function"),
        (lambda: baselines.Baseline(value="head", critic=baselines.Critic(network=1)), "no network"),
        (lambda: baselines.Baseline(group_size=0), "group_size is 0"),
        (lambda: baselines.standardize(by_length=True), "group_size"),
        (lambda: baselines.best_of(1), "at least 2"),
        (lambda: baselines.greedy()(RETURNS), "Pass greedy="),
        (lambda: baselines.greedy(GROUP_SIZE)(RETURNS, greedy=np.ones(5)), "one total for each"),
    ],
)
def test_invalid_or_ineffective_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("scale", [1e-25, 1, 1e17, 1e30])
@pytest.mark.parametrize("copies", [1, 1e12])
def test_moments_neither_overflow_nor_underflow(scale, copies):
    samples = (scale * np.random.default_rng(0).normal(3, 1, (2, 50))).astype(np.float32)
    parts = [Moments.from_samples(jnp.asarray(part), jnp.ones(50, bool)) for part in samples]
    merged = Moments.empty()
    for part in parts:
        merged = merged.merge(part._replace(size=part.size * copies))
    exact = samples.astype(float)
    expected_std = exact.std(ddof=1) if copies == 1 else np.sqrt(exact.var(1, ddof=1).mean() + exact.mean(1).var())
    assert_allclose([merged.mean, merged.std], [exact.mean(), expected_std], rtol=1e-5)
