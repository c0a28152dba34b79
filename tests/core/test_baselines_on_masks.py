"""Every baseline against a reference loop, on random masks with gaps, masked prefixes and empty episodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import reinforce_jax as rj

baselines = rj.baselines
STEP_COUNT, EPISODE_COUNT, GROUP_SIZE = 5, 8, 4


def sample_batch(seed):
    rng = np.random.default_rng(seed)
    shape = (STEP_COUNT, EPISODE_COUNT)
    mask = rng.random(shape) < rng.choice([0.4, 0.8, 1])
    mask &= np.arange(STEP_COUNT)[:, None] >= rng.integers(0, 3, EPISODE_COUNT)
    mask &= rng.random(EPISODE_COUNT) < rng.choice([0.3, 0.8, 1])
    rewards, values = np.where(mask, rng.normal(-1, 1, (2, *shape)), np.nan).astype(np.float32)
    return mask, rewards, values, rng.normal(size=EPISODE_COUNT).astype(np.float32)


class Episode:
    def __init__(self, mask, rewards, values, greedy, gamma):
        self.times, self.values, self.greedy, self.gamma = np.flatnonzero(mask), values, greedy, gamma
        self.rewards = rewards.astype(float)
        self.total = self.rewards[self.times].sum()

    def compute_return(self, time):
        return sum(self.gamma**k * self.rewards[t] for k, t in enumerate(self.times[self.times >= time]))

    def compute_score(self, time):
        return self.rewards[self.times[self.times < time]].sum() + self.compute_return(time)


def subtract_mean_return(episode, others, time):
    return episode.compute_return(time) - np.mean([other.compute_return(time) for other in others] or [0])


def subtract_mean_score(episode, others, time):
    return episode.compute_score(time) - np.mean([other.compute_score(time) for other in others] or [0])


def standardize_total(episode, others, time):
    totals = [member.total for member in (episode, *others)]
    return (episode.total - np.mean(totals)) / np.std(totals, ddof=1) if others else episode.total


def compute_best_margin(episode, others, time):
    return GROUP_SIZE * (max(episode.total - max(other.total for other in others), 0) if others else episode.total)


# The baseline, the size of the groups that it compares, and the advantage of one step before centring and scaling.
CASES = {
    "none": (baselines.Baseline(), 1, lambda episode, _, time: episode.compute_return(time)),
    "leave_one_out": (baselines.leave_one_out(), EPISODE_COUNT, subtract_mean_return),
    "leave_one_out in groups": (baselines.leave_one_out(GROUP_SIZE, scale=True), GROUP_SIZE, subtract_mean_return),
    "whole_episode": (baselines.leave_one_out(2, whole_episode=True), 2, subtract_mean_score),
    "standardize": (baselines.standardize(), 1, lambda episode, _, time: episode.compute_return(time)),
    "standardize in groups": (baselines.standardize(GROUP_SIZE), GROUP_SIZE, standardize_total),
    "by_length": (
        baselines.standardize(GROUP_SIZE, by_length=True),
        GROUP_SIZE,
        lambda episode, *rest: standardize_total(episode, *rest) / len(episode.times),
    ),
    "greedy": (baselines.greedy(), 1, lambda episode, _, time: episode.compute_score(time) - episode.greedy),
    "best_of": (baselines.best_of(GROUP_SIZE), GROUP_SIZE, compute_best_margin),
    "value": (baselines.value(), 1, lambda episode, _, time: episode.compute_return(time) - episode.values[time]),
    "value_head": (
        baselines.value_head(scale=True),
        1,
        lambda episode, _, t: episode.compute_return(t) - episode.values[t],
    ),
}


def compute_expected(name, mask, rewards, values, greedy, gamma):
    baseline, group_size, compute_advantage = CASES[name]
    episodes = [Episode(*column, gamma) for column in zip(mask.T, rewards.T, values.T, greedy, strict=True)]
    expected = np.zeros(mask.shape)
    for time, i in np.argwhere(mask):
        others = [
            other
            for j, other in enumerate(episodes)
            if j != i and j // group_size == i // group_size and len(other.times)
        ]
        expected[time, i] = compute_advantage(episodes[i], others, time)
    if mask.sum() > 1:
        mean, std = expected[mask].mean(), expected[mask].std(ddof=1)
        expected[mask] = (expected[mask] - mean * baseline.center) / (std if baseline.scale else 1)
    return expected


def compute_advantages(baseline, mask, rewards, values, greedy, gamma):
    returns = jnp.where(mask, rj.discounted_returns(rewards, gamma, mask), jnp.nan)
    return baseline(returns, mask, rewards=rewards, values=values, greedy=greedy)


@pytest.mark.parametrize("name", CASES)
def test_baselines_equal_reference_loops_on_any_mask(strict, name):
    baseline = CASES[name][0]
    compiled = jax.jit(compute_advantages, static_argnums=0)
    for seed in range(40):
        batch = (*sample_batch(seed), 1.0 if seed % 2 or baseline.undiscounted else 0.9)
        assert_allclose(compiled(baseline, *batch), compute_expected(name, *batch), 1e-4, 1e-4, err_msg=f"seed {seed}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole_episode", "standardize", "by_length", "best_of"])
def test_second_derivatives_equal_finite_differences_of_the_reference_loop(name):
    def project_advantages(step, mask, rewards, direction, *rest):
        advantages = compute_advantages(CASES[name][0], mask, rewards + step * direction, *rest, 1.0)
        return jnp.vdot(advantages, direction)

    compiled = jax.jit(jax.value_and_grad(jax.grad(project_advantages)))
    for seed in range(8):
        mask, rewards, *rest = sample_batch(seed)
        direction = np.random.default_rng(seed).normal(size=mask.shape)
        before, center, after = (
            np.vdot(compute_expected(name, mask, rewards + step * direction, *rest, 1.0), direction)
            for step in (-1e-4, 0, 1e-4)
        )
        expected = (after - before) / 2e-4, (after - 2 * center + before) / 1e-8
        assert_allclose(compiled(0.0, mask, rewards, direction, *rest), expected, 2e-3, 2e-3, err_msg=f"seed {seed}")


def test_tied_totals_keep_their_derivatives():
    def compute_jacobian(baseline):
        return jax.jit(jax.jacrev(lambda rewards: baseline(rewards[None], rewards=rewards[None])[0]))(jnp.ones(2))

    assert compute_jacobian(baselines.leave_one_out(2, whole_episode=True)).tolist() == [[1, -1], [-1, 1]]
    assert np.isfinite(compute_jacobian(baselines.standardize(2))).all()


@pytest.mark.parametrize("whole_episode", [False, True])
@pytest.mark.parametrize("masks", [[[1, 0, 1], [1, 1, 1]], [[0, 0, 1], [0, 1, 1]]])
def test_a_masked_step_of_one_episode_does_not_flip_the_sign_of_another(masks, whole_episode):
    mask, rewards = np.transpose(masks), np.array([[0, 0], [0, 0], [3, 1]])
    returns = rj.discounted_returns(rewards, 1.0, mask)
    advantages = jax.jit(baselines.leave_one_out(2, whole_episode=whole_episode))(returns, mask, rewards=rewards)
    assert_allclose(advantages, mask * [2, -2])


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (baselines.leave_one_out(4, whole_episode=True), [1.5, 0, 0, -1.5]),
        (baselines.standardize(4), [1, 0, 0, -1]),
        (baselines.best_of(4), [4, 0, 0, 0]),
    ],
)
def test_an_empty_episode_is_excluded_from_its_group(baseline, expected):
    rewards = np.array([[-1, np.nan, -2, -3]])
    assert_allclose(jax.jit(baseline)(rewards, ~np.isnan(rewards), rewards=rewards), [expected], atol=1e-6)


@pytest.mark.parametrize("baseline", [baselines.leave_one_out(), baselines.standardize(4), baselines.best_of(4)])
def test_one_reward_per_episode_on_axis_0_gets_a_hint(baseline):
    with pytest.raises(ValueError, match=r"axis 0 is time.*rewards\[None\]"):
        jax.eval_shape(baseline, jnp.array([1.0, 2, 6, 3]))
