"""`SpatialAttention`, and the presets that use it."""

import jax
import numpy as np
import pytest
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.config.presets import resolve_config

FIELDS = {
    "items": ["prize"],
    "pointers": ["current", "first"],
    "anchors": [0],
    "loads": "load",
    "room": "room",
    "width": 8,
}


def make_observation(order, cost_scale=1.0):
    rng = np.random.default_rng(0)
    items = {"xyz": rng.random((9, 3)), "prize": rng.random(9), "load": rng.random(9), "action_mask": np.arange(9) > 2}
    costs = cost_scale * rng.random((9, 9))[order][:, order]
    other_entries = {"costs": costs, "current": np.argmax(order == 1), "first": -1, "room": 0.4}
    return {name: x[order] for name, x in items.items()} | other_entries


def run_first_step(network, observation):
    return network(network.initial_carry(observation), observation)[1]


@pytest.mark.parametrize("geometry", [{"points": "xyz"}, {"pairs": "costs"}])
def test_logits_are_permutation_equivariant_for_any_item_count_and_distance_scale(geometry):
    network, rng = rj.networks.SpatialAttention(**FIELDS, **geometry, layers=1), np.random.default_rng(1)
    shapes = jax.eval_shape(lambda x: network.init(KEY, x, method=run_first_step), make_observation(np.arange(5)))
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape), shapes)
    compute_logits = jax.jit(lambda x: network.apply(params, x, method=run_first_step))
    order = np.array([0, *1 + rng.permutation(8)])  # the anchor keeps its index
    expected = np.asarray(compute_logits(make_observation(np.arange(9))))
    assert np.ptp(expected) > 0.1
    assert np.asarray(compute_logits(make_observation(order, cost_scale=1000))) == pytest.approx(
        expected[order], abs=1e-3
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "either `points` or `pairs`"), ({"pairs": "xyz"}, r"shape \[9, 3\]"), ({"points": "xy"}, "mean 'xyz'"),
     ({"points": "xyz", "anchors": [9]}, "anchors"), ({"points": "xyz", "room": ""}, "together"),
     ({"points": "xyz", "heads": 3}, "width is 8 and heads is 3")],
)  # fmt: skip
def test_invalid_fields_are_rejected(fields, message):
    network = rj.networks.SpatialAttention(**FIELDS | fields)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: network.init(KEY, x, method=run_first_step), make_observation(np.arange(9)))


def test_the_preset_time_limit_and_capacity_depend_on_the_instance_size(tmp_path):
    small, large = (rj.preset("jumanji/CVRP-v1", env_kwargs={"num_nodes": size}) for size in (20, 50))
    assert small.num_updates == rj.preset("jumanji/CVRP-v1").num_updates != large.num_updates == large.schedule_updates
    (path := tmp_path / "config.toml").write_text("env_kwargs = { num_nodes = 50 }")
    assert (
        resolve_config({"env": large.env}, path)
        == resolve_config({"env": large.env, "env_kwargs": {"num_nodes": 50}}, None)
        == large
    )
    assert large.replace(env_kwargs={"num_nodes": 20}).num_updates == large.num_updates
    env, params = large.environment()
    assert (env.jumanji.max_capacity, params.max_steps_in_episode) == (40, 100)
