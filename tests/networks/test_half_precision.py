"""Half-precision parameters are trained as float32 master weights, and the network receives its original dtype."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
import toy_environments
from assertions import assert_same
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.storage import checkpoints


def make_network(dtype="bfloat16"):
    def apply(logits, observation):
        assert logits.dtype == dtype
        return logits

    return toy_environments.make_fixed_network(jnp.ones(2, dtype), apply)


def test_small_updates_accumulate_as_in_float32():
    """Adam's step of 1e-3 is less than half the spacing of bfloat16 at 1."""

    def train_params(dtype):
        agent = rj.reinforce(*toy_environments.make_bandit(), network=make_network(dtype), optimizer=optax.adam(1e-3))
        return agent.train(agent.init(KEY).replace(params=jnp.ones(2, dtype)), 1000)[0].params

    half, single = train_params("bfloat16"), train_params("float32")
    assert half.tolist() == pytest.approx(single.tolist(), abs=0.01) and half[1] - half[0] > 1.5


@pytest.mark.slow
def test_the_per_step_agent_and_a_value_network_get_master_weights():
    value_network = toy_environments.make_fixed_network(jnp.bfloat16(1), lambda value, observation: value)
    agent = rj.per_step_reinforce(
        *toy_environments.make_bandit(), network=make_network(), value_network=value_network, step_size=1e-3
    )
    state = agent.train(agent.init(KEY), 200)[0]
    assert state.params[1] > 1.02 and state.value_params < 0.95


@pytest.mark.slow
def test_a_run_stored_in_half_precision_loads_and_resumes(tmp_path, monkeypatch):
    def cast_to_bfloat16(leaf):
        return leaf.astype(jnp.bfloat16) if leaf.dtype == jnp.float32 else leaf

    def write_half_precision(directory, number, trees, *rest, write=checkpoints.write_checkpoint):
        return write(directory, number, jax.tree.map(cast_to_bfloat16, trees), *rest)

    monkeypatch.syspath_prepend(Path(__file__).parent)
    config = rj.preset("toy_environments:make_bandit", network="test_half_precision:make_network", num_updates=3)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "write_checkpoint", write_half_precision)
        _, trained = rj.train(config, tmp_path / "run").select(seed=0)
    _, loaded = rj.load_run(tmp_path / "run").select(seed=0)
    assert_same(loaded.params, cast_to_bfloat16(trained.params))
    _, resumed = rj.resume(tmp_path / "run", num_updates=40).select(seed=0)
    assert resumed.update == 40 and resumed.params[1] > loaded.params[1] + 0.01
