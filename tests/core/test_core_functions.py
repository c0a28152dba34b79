"""Returns, the loss, distributions and baselines, against closed forms, reference loops, SciPy and rlax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from conftest import wait_for_process
from numpy.testing import assert_allclose
from scipy import integrate, stats
from toy_environments import KEY, make_keys

import reinforce_jax as rj
from reinforce_jax.core.hooks import RewardStep
from reinforce_jax.core.moments import Moments

pytestmark = pytest.mark.usefixtures("strict")
baselines = rj.baselines


def sample_ragged_batch(seed, step_count=7, episode_count=6):
    rng = np.random.default_rng(seed)
    mask = np.arange(step_count)[:, None] < rng.integers(1, step_count + 1, episode_count)
    return rng.normal(size=mask.shape).astype(np.float32), mask, rng


def test_known_returns():
    assert rj.discounted_returns(jnp.ones(3), 0.5).tolist() == [1.75, 1.5, 1]
    assert rj.discounted_returns(jnp.ones(3), 0.5, bootstrap=10).tolist() == [3, 4, 6]


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.uint8, bool, jnp.bfloat16])
def test_returns_are_never_rounded(dtype):
    assert rj.discounted_returns(jnp.ones(3, dtype), 0.5).tolist() == [1.75, 1.5, 1]
    assert rj.discounted_returns(jnp.ones(1001, dtype), 1)[0] == 1001


@pytest.mark.parametrize("seed", range(8))
def test_returns_equal_rlax_on_each_episode(seed):
    rewards, mask, rng = sample_ragged_batch(seed)
    discounts, bootstrap = rng.uniform(size=mask.shape).astype(np.float32), rng.normal(size=6).astype(np.float32)
    returns = rj.discounted_returns(np.where(mask, rewards, np.nan), np.where(mask, discounts, np.inf), mask, bootstrap)
    for i, length in enumerate(mask.sum(0)):
        with jax.numpy_dtype_promotion("standard"):
            expected = rlax.discounted_returns(rewards[:length, i], discounts[:length, i], bootstrap[i])
        assert_allclose(returns[:length, i], expected, atol=1e-6)
        assert not returns[length:, i].any()


def test_returns_under_jit_vmap_and_grad():
    derivative = jax.jit(jax.vmap(jax.grad(lambda gamma: rj.discounted_returns(jnp.ones(3), gamma)[0])))
    assert_allclose(derivative(jnp.array([0.0, 0.5, 1.0])), [1, 2, 3])  # of 1 + γ + γ²


def test_loss_sums_over_time_and_averages_over_episodes():
    log_probs, returns = jnp.array([-1.0, -2, -3]), jnp.array([3, 2, 1])
    assert rj.policy_gradient_loss(log_probs, returns) == 10
    mask = jnp.array([[1, 1], [1, 0], [1, 0]], bool)
    assert rj.policy_gradient_loss(jnp.stack([log_probs] * 2, 1), jnp.stack([returns] * 2, 1), mask) == (10 + 3) / 2


@pytest.mark.parametrize("masked_value", [np.nan, np.inf, -np.inf])
def test_masked_steps_affect_no_value_and_no_gradient(masked_value):
    mask = jnp.array([True, True, False])
    value, (log_prob_gradient, advantage_gradient) = jax.value_and_grad(rj.policy_gradient_loss, (0, 1))(
        jnp.array([-1, -2, masked_value]), jnp.array([3, 2, masked_value]), mask
    )
    assert (value, log_prob_gradient.tolist(), advantage_gradient.tolist()) == (7, [-3, -2, 0], [0, 0, 0])
    gradients = jax.grad(lambda r, gamma: rj.discounted_returns(r, gamma, mask).sum(), (0, 1))(
        jnp.array([1, 4, masked_value]), 0.5
    )
    assert (gradients[0].tolist(), gradients[1]) == ([1, 1.5, 0], 4)
    standardized = jax.jacobian(lambda returns: baselines.standardize()(returns, mask))(jnp.array([1, 4, masked_value]))
    assert_allclose(standardized, 0, atol=1e-6)  # two steps always give ∓1/√2


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: rj.policy_gradient_loss(a, b),
        lambda a, b: rj.policy_gradient_loss(b, a),
        lambda a, b: rj.policy_gradient_loss(b, b, a),
        lambda a, b: rj.discounted_returns(b, a),
        lambda a, b: rj.discounted_returns(a, 0.9, b),
        lambda a, b: rj.discounted_returns(a, 0.9, bootstrap=b),
        lambda a, b: baselines.value()(b, values=a),
        lambda a, b: rj.Categorical(jnp.zeros((3, 2))).log_prob(a),
        lambda a, b: rj.Categorical(jnp.zeros((3, 3)), a).entropy(),
        lambda a, b: rj.Gaussian(a, a).log_prob(b),
        lambda a, b: rj.Gaussian(a, b).entropy(),
    ],
)
def test_shapes_that_would_broadcast_raise(call):
    with pytest.raises(ValueError, match=r"\[3"):
        call(jnp.ones((3, 1)), jnp.ones(3))


@pytest.mark.parametrize("gamma", [-1.01, 5.0, np.nan])
def test_discount_out_of_range_raises_as_a_scalar_and_in_an_array(gamma):
    for discount in (gamma, [1, gamma, 1], jnp.array([1, 1, gamma])):
        with pytest.raises(ValueError, match=f"{gamma}.*between -1 and 1"):
            rj.discounted_returns(jnp.ones(3), discount)


def test_negative_discount_alternates_the_sign():
    for discount in (-1.0, np.full(3, -1.0)):
        assert rj.discounted_returns([0, 0, 1], discount).tolist() == [1, -1, 1]


def test_64_bit_inputs_are_not_wrapped_around():
    large = np.array([5_000_000_000])
    assert rj.discounted_returns(large, 1.0, bootstrap=large[0]) == 1e10
    assert rj.policy_gradient_loss([-1.0], large) == 5e9 and baselines.Baseline()(large) == 5e9
    assert rj.discounted_returns(np.array([1, 1e300]), 1.0, [1, 0]).tolist() == [1, 0]
    with pytest.raises(ValueError, match="rewards holds"):
        rj.discounted_returns(np.array([1, 1e300]), 1.0)
    assert rj.Categorical(jnp.zeros(2)).log_prob(np.int64(2**32)) == -np.inf


def test_standardizing_one_step_keeps_it():
    assert baselines.standardize()(jnp.array([7.0])).tolist() == [7]
    assert baselines.standardize()(jnp.array([7.0, 3]), jnp.array([True, False])).tolist() == [7, 0]


@pytest.mark.parametrize("value", [0.1, 99.343, -1e6 / 3])
def test_equal_returns_give_no_advantage(value):
    assert not baselines.standardize()(jnp.full(500, value)).any()
    assert not baselines.leave_one_out(scale=True)(jnp.full((3, 500), value)).any()


@pytest.mark.parametrize("seed", range(4))
def test_baselines_equal_reference_loops(seed):
    rewards, mask, rng = sample_ragged_batch(seed)
    rewards = rewards * mask
    returns, values = np.cumsum(rewards[::-1], 0)[::-1], rng.normal(size=mask.shape)

    def subtract_mean_of_others(scores, group_size):
        others = [[j for j in range(6) if j != i and j // group_size == i // group_size] for i in range(6)]
        return np.stack([scores[:, i] - scores[:, others[i]].mean(1) for i in range(6)], 1)

    for baseline, expected in [
        (baselines.leave_one_out(), subtract_mean_of_others(returns, 6)),
        (baselines.leave_one_out(3), subtract_mean_of_others(returns, 3)),
        (baselines.leave_one_out(2, whole_episode=True), subtract_mean_of_others(returns[:1], 2)),
        (baselines.standardize(), (returns - returns[mask].mean()) / returns[mask].std(ddof=1)),
        (baselines.value(), returns - values),
        (baselines.value_head(scale=True), (returns - values) / (returns - values)[mask].std(ddof=1)),
    ]:
        advantages = jax.jit(baseline)(np.where(mask, returns, np.nan), mask, values=values, rewards=rewards)
        assert_allclose(advantages, expected * mask, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_merged_moments_equal_those_of_all_samples(seed):
    rng = np.random.default_rng(seed)
    samples, mask = rng.normal(1e4, 1, (5, 20, 2)).astype(np.float32), rng.uniform(size=(5, 20)) < 0.5
    mask[seed] = False
    total = Moments.empty((2,))
    for chunk, chunk_mask in zip(samples, mask, strict=True):
        total = total.merge(Moments.from_samples(jnp.asarray(chunk), jnp.asarray(chunk_mask)))
    assert_allclose(total.mean, samples[mask].mean(0, dtype=float), rtol=1e-6)
    assert_allclose(total.std, samples[mask].std(0, ddof=1, dtype=float), rtol=2e-3)


def test_categorical_far_in_the_tail():
    value, gradient = jax.value_and_grad(lambda logits: rj.Categorical(logits).log_prob(1))(jnp.array([0.0, -200]))
    assert (value, gradient.tolist()) == (-200, [-1, 1])


@pytest.mark.parametrize("masked_logit", [1000, np.nan, -np.inf])
def test_masked_categorical(masked_logit):
    def make_policy(logits):
        return rj.Categorical(logits, jnp.array([1, 1, 0]))

    logits = jnp.array([0.0, 0, masked_logit])
    assert make_policy(logits).probs.tolist() == [0.5, 0.5, 0]
    assert_allclose(make_policy(logits).entropy(), np.log(2))
    assert make_policy(logits).mode() == 0 and make_policy(logits).log_prob(2) == -np.inf
    assert_allclose(
        jax.grad(lambda x: make_policy(x).entropy() + make_policy(x).log_prob(0))(logits), [0.5, -0.5, 0], atol=1e-7
    )


def test_logits_have_the_mask_applied():
    def compute_entropy(logits):
        masked = jax.jit(rj.Categorical)(logits, jnp.array([1, 1, 0])).logits
        return -jnp.sum(jax.nn.softmax(masked) * jax.nn.log_softmax(masked))

    def compute_expected(logits):
        return -jnp.sum(jax.nn.softmax(logits[:2]) * jax.nn.log_softmax(logits[:2]))

    assert jax.nn.softmax(rj.Categorical(jnp.zeros(3), [1, 1, 0]).logits).tolist() == [0.5, 0.5, 0]
    logits = jnp.array([0.3, -1, np.nan])
    expected = jax.jit(jax.hessian(compute_expected))(logits)
    for function in (compute_entropy, lambda logits: rj.Categorical(logits, [1, 1, 0]).entropy()):
        assert_allclose(jax.jit(jax.hessian(function))(logits), expected, atol=1e-6)


def test_samples_follow_their_distributions():
    policy = rj.Categorical(jnp.log(jnp.array([0.1, 0.2, 5, 0.7])), jnp.array([1, 1, 0, 1]))
    counts = np.bincount(jax.vmap(lambda key: policy.sample(seed=key))(make_keys(20_000)))
    assert counts[2] == 0 and stats.chisquare(counts[[0, 1, 3]], [2000, 4000, 14_000]).pvalue > 1e-3
    samples = rj.Gaussian(jnp.full((20_000, 1), 3.0), jnp.log(jnp.array([2.0]))).sample(seed=KEY)
    assert stats.kstest(samples[:, 0], stats.norm(3, 2).cdf).pvalue > 1e-3


def test_gaussian_gives_one_number_for_each_action():
    mean, log_std, action = np.random.default_rng(0).normal(size=(3, 5, 3)).astype(np.float32)
    policy, reference = rj.Gaussian(mean, log_std), stats.norm(mean, np.exp(log_std))
    assert_allclose(policy.log_prob(action), reference.logpdf(action).sum(1), rtol=1e-5)
    assert_allclose(policy.entropy(), reference.entropy().sum(1), rtol=1e-5)
    assert_allclose(rj.Gaussian(jnp.zeros(1), 0.0).log_prob(jnp.array([3.0])), -5.418939, rtol=1e-6)


def test_squashed_gaussian_is_finite_where_tanh_saturates():
    gaussian, squashed = rj.Gaussian(jnp.zeros(1), 0.0), rj.SquashedGaussian(jnp.zeros(1), 0.0)
    for sample in (jnp.array([20.0]), jnp.array([-20.0])):
        assert_allclose(gaussian.log_prob(sample) - squashed.log_prob(sample), -38.613706, rtol=1e-6)


def test_squashed_gaussian_is_a_density_on_its_box():
    policy = rj.SquashedGaussian(jnp.array([0.3]), jnp.array([-0.2]), -1.0, 5.0)
    samples = jnp.linspace(-6, 6, 4001)[:, None]
    actions, log_density = policy.to_action(samples)[:, 0], policy.log_prob(samples)
    assert_allclose(actions[::2000], [-1, 2, 5], atol=1e-3)
    assert_allclose(integrate.trapezoid(np.exp(log_density), actions), 1, rtol=1e-4)
    assert_allclose(integrate.trapezoid(-np.exp(log_density) * log_density, actions), policy.entropy(), rtol=1e-3)


@pytest.mark.slow
def test_import_and_help_load_no_heavy_dependency_or_backend(python):
    script = """
import contextlib, sys, jax._src.xla_bridge, reinforce_jax.cli
with contextlib.suppress(SystemExit):
    reinforce_jax.cli.main(["train", "--help"])
assert not {"gymnax", "matplotlib", "orbax.checkpoint", "jumanji"} & set(sys.modules)
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    assert "--learning-rate" in wait_for_process(python("-c", script))[0]


@pytest.mark.parametrize(("reward", "expected"), [(0.0, 0.0), (np.e - 1, 1.0), (1 - np.e**3, -3.0)])
def test_symlog_keeps_the_sign_and_takes_the_logarithm(reward, expected):
    step = RewardStep(None, None, None, None, jnp.float32(reward), {})
    assert rj.symlog_reward(step) == pytest.approx(expected, abs=1e-6)
