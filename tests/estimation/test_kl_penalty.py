"""The KL penalty of docs/objectives.md is 0 while the policy equals its reference."""

import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy_environments
from conftest import TESTS
from toy_environments import KEY

import reinforce_jax as rj

MASK = np.array([1, 1, 0, 0], np.int8)


def make_jax_env():
    def observe(pixels, time):
        return {"pixels": pixels, "action_mask": jnp.asarray(MASK, bool)}

    def reset(key):
        return jax.random.randint(key, (3,), 0, 12).astype(jnp.uint8)

    return toy_environments.make_one_step_env(
        lambda *_: 0.0, reset_fn=reset, observe_fn=observe, actions=toy_environments.spaces.Discrete(4)
    )


class MaskedPixels(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(4)
    observation_space = gymnasium.spaces.Dict(
        pixels=gymnasium.spaces.Box(0, 255, (3,), np.uint8), action_mask=gymnasium.spaces.MultiBinary(4)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"pixels": self.np_random.integers(0, 12, 3, np.uint8), "action_mask": MASK}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize(
    ("make_env", "normalize"),
    [
        (make_jax_env, False),
        pytest.param(make_jax_env, True, marks=pytest.mark.slow),
        pytest.param(lambda: rj.from_gymnasium(MaskedPixels), False, marks=pytest.mark.slow),
    ],
)
def test_the_penalty_is_zero_under_masks_bytes_and_normalisation(make_env, normalize):
    env = make_env()
    network = rj.networks.MLP(hidden=()).for_env(*env)
    observation = {"pixels": jnp.zeros(3, jnp.uint8), "action_mask": MASK}
    reference = jax.tree.map(lambda x: 100 * x, jax.jit(network.init)(KEY, observation))  # far from uniform
    names = {"rj": rj, "network": network, "reference": reference}
    exec(re.search(r"def penalized.*?\n\n", (TESTS.parent / "docs/objectives.md").read_text("utf-8"), re.S)[0], names)

    def compute_loss(step):
        """The size of the penalty, and of the difference between the two masked distributions."""
        expected = rj.Categorical(network.apply(reference, step.network_input), step.action_mask).probs
        return jnp.abs(step.returns) + jnp.abs(jax.nn.softmax(step.distribution.logits) - expected).sum()

    hooks = {"reward": names["penalized"], "loss": compute_loss}
    agent = rj.reinforce(
        *env, network=network, optimizer=optax.sgd(0.0), normalize_observations=normalize, max_steps=1, **hooks
    )
    state = agent.init(KEY).replace(params=reference)
    state, history = agent.train(state, 3)
    np.testing.assert_allclose(history.loss, 0, atol=1e-6)
    assert agent.update(state.replace(params=jax.tree.map(jnp.negative, reference)))[1].loss > 0.1
