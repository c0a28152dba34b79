"""Numbers and dates keep their values through configs, sweeps and checkpoints."""

import dataclasses
import datetime
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_environments
from assertions import assert_same
from flax import struct
from helpers import read_metrics

import reinforce_jax as rj
from reinforce_jax.experiment.config.imports import override_params
from reinforce_jax.experiment.reports.plots import plot_learning_curves
from reinforce_jax.experiment.storage import checkpoints
from reinforce_jax.experiment.study import Study

SMALL_RUN = {"num_updates": 1, "episodes_per_update": 2, "hidden": [], "eval_episodes": 2}


@struct.dataclass
class CapacityParams(toy_environments.Params):
    capacity: float = 1.0
    integer_default: float = 1
    optional: float | None = None
    count: int = 1
    pair: tuple = (1.0, 2)
    array: Any = dataclasses.field(default_factory=lambda: jnp.ones(2, jnp.uint8))


class CapacityEnv(toy_environments.ToyEnvironment):
    """One step, whose reward is the square of a field of env_params divided by 5e8."""

    def __init__(self, field):
        super().__init__(None)
        self.field = field

    def step_env(self, key, state, action, params):
        return state.data, state, jnp.float32(getattr(params, self.field) ** 2 / 5e8), True, {}


def make_capacity_env(field="capacity"):
    return CapacityEnv(field), CapacityParams(1)


def make_dated_env(start=datetime.date(2024, 1, 9)):
    return toy_environments.make_one_step_env(lambda data, action: float(start.day))


def make_sweep(field, values):
    sweep = {f"env_params.{field}": values}
    return rj.Config(f"{__name__}:make_capacity_env", env_kwargs={"field": field}, sweep=sweep, **SMALL_RUN)


def test_integers_swept_over_a_float_field_do_not_overflow(tmp_path):
    run = rj.train(make_sweep("capacity", [10_000, 50_000, 100_000, 3_000_000_000]), tmp_path)
    assert [row["episode_return"] for row in read_metrics(tmp_path)] == pytest.approx([0.2, 5, 20, 1.8e10])
    assert len(run.study.batches) == 1


@pytest.mark.parametrize(
    ("field", "values", "program_count"),
    [
        ("integer_default", [1, 50_000], 1),
        ("optional", [1, 2**70], 1),
        ("count", [1, 3e9], 1),
        ("count", [1, 50_000], 2),
    ],
)
def test_a_swept_field_is_traced_only_as_a_float(field, values, program_count):
    batches = Study.from_config(make_sweep(field, values)).batches
    assert len(batches) == program_count
    assert all(array.dtype == np.float32 for batch in batches for array in batch._swept_values.values())


def test_an_override_takes_the_type_of_its_field_or_one_that_holds_it():
    params = override_params(CapacityParams(), {"integer_default": 5, "count": 1e3, "pair": [3, 4.0], "array": [1, 2]})
    assert repr((params.integer_default, params.count, params.pair)) == "(5.0, 1000, (3.0, 4))"
    assert params.array.dtype == jnp.uint8
    params = override_params(CapacityParams(), {"count": 3_000_000_000, "array": [-1, 300]})
    assert repr(params.count) == "3000000000.0" and params.array.tolist() == [-1, 300]
    for name in ("capacity", "count", "optional"):
        with pytest.raises(ValueError, match=f"env_params.{name} holds 1e.300, which float32 cannot"):
            override_params(CapacityParams(), {name: 1e300})


@pytest.mark.slow
def test_a_run_opens_when_its_sweep_was_stored_as_one_program(tmp_path, monkeypatch):
    config = make_sweep("count", [100, 200]).replace(num_seeds=2, eval_every=1)
    with monkeypatch.context() as patch:
        patch.setattr("reinforce_jax.experiment.study._is_traceable", lambda *_: True)
        stored = rj.train(config, tmp_path)
    for best in (False, True):
        loaded = rj.load_run(tmp_path, best=best)
        assert (len(stored.study.batches), len(loaded.study.batches)) == (1, 2)
        assert_same(jax.tree.map(lambda *parts: np.concatenate(parts), *loaded.states), stored.states)


@pytest.mark.slow
def test_a_swept_date_is_trained_logged_reported_and_selected(cli, tmp_path):
    flags = "--num-updates 1 --episodes-per-update 2 --eval-episodes 2 --hidden --out run"
    table = cli("train", f"{__name__}:make_dated_env", "--sweep", "env_kwargs.start=2024-01-02", *flags.split())
    assert "| 2024-01-02 " in table
    assert [(row["env_kwargs.start"], row["episode_return"]) for row in read_metrics("run")] == [("2024-01-02", 2)]
    assert json.loads(cli("eval", "run", "--json"))["sweep"][0]["settings"] == {"env_kwargs.start": "2024-01-02"}
    assert plot_learning_curves([tmp_path / "run"]).axes[0].lines[0].get_ydata().tolist() == [2]
    assert "start 2024-01-02" in cli("export", "run", "--where", "env_kwargs.start=2024-01-02")


@pytest.mark.parametrize(
    "value",
    [np.int64(5e9), 5_000_000_000, 0.1, np.float64(1e300), np.array([2**64 - 1], np.uint64), np.array([1.5], ">f4")],
    ids=repr,
)
def test_restore_gives_the_saved_value(tmp_path, value):
    rj.save(tmp_path, {"value": value, "weights": jnp.ones(2)})
    restored = rj.restore(tmp_path, {"value": value, "weights": jnp.zeros(2)})
    assert restored["value"].tolist() == np.asarray(value).tolist() and isinstance(restored["weights"], jax.Array)


def test_restore_narrows_only_a_value_that_fits_the_template(tmp_path):
    rj.save(tmp_path, {"steps": np.int64(7)})
    assert repr(rj.restore(tmp_path, {"steps": jnp.int32(0)})["steps"]) == "Array(7, dtype=int32)"
    rj.save(tmp_path, {"steps": np.int64(5e9)})
    with pytest.raises(ValueError, match="steps holds 5000000000, which int32 cannot"):
        rj.restore(tmp_path, {"steps": jnp.int32(0)})


@pytest.mark.parametrize("value", ["text", 2**70, np.datetime64("2024-01-01")], ids=repr)
def test_save_rejects_what_it_could_not_restore(tmp_path, value):
    with pytest.raises(ValueError, match="value has dtype"):
        rj.save(tmp_path, {"value": value})
    assert not checkpoints.list_numbers(tmp_path)
