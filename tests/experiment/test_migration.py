"""Stored runs of each format act as they did when they were made, before and after they are resumed."""

import json
import shutil

import pytest
import stored_kinds
from assertions import assert_close
from conftest import TESTS
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.config.presets import resolve_config
from reinforce_jax.experiment.storage.migration import migrate_config
from reinforce_jax.experiment.storage.run_directory import RunDirectory

KINDS = TESTS / "stored_runs/kinds"
REFERENCES = json.loads((KINDS / "references.json").read_text())
RUNS = [name for name in REFERENCES if not name.startswith("saved_")]


def mark_slow_except(fast_name, names):
    return [pytest.param(name, marks=() if name == fast_name else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mark_slow_except("box", RUNS))
def test_a_run_of_format_1_gives_the_same_policy(name):
    reference = REFERENCES[name]
    assert_close(
        stored_kinds.compute_policy_outputs(*rj.load_run(KINDS / name).select(**reference["label"])),
        reference["stored"],
    )


@pytest.mark.parametrize("name", mark_slow_except("linen", ["symbols", "half_open", "linen", "nnx", "no_effect"]))
def test_a_run_of_format_1_resumes_like_its_original_version(name, tmp_path):
    directory, reference = shutil.copytree(KINDS / name, tmp_path / "run"), REFERENCES[name]
    rj.resume(directory, 6)
    assert_close(
        stored_kinds.compute_policy_outputs(*rj.load_run(directory).select(**reference["label"])),
        reference["resumed"],
        1e-4,
    )


@pytest.mark.parametrize(("name", "network"), [("vector", None), ("box", None), ("symbols", rj.networks.MLP((2,)))])
def test_a_state_saved_with_the_earlier_defaults_is_restored(name, network):
    agent = rj.reinforce(*getattr(stored_kinds, name)(), network=network)
    state = rj.restore(KINDS / f"saved_{name}", agent.init(KEY))
    assert_close(stored_kinds.compute_policy_outputs(agent, state), REFERENCES[f"saved_{name}"]["stored"])


@pytest.mark.parametrize("name", ["channels_first", "nested_mask", "linen"])
def test_a_config_of_format_1_repeats_its_run_wherever_it_is_copied(name, tmp_path):
    copy = shutil.copy(KINDS / name / "config.toml", tmp_path / "copy.toml")
    assert resolve_config({}, copy) == rj.load_run(KINDS / name).config


@pytest.mark.parametrize("name", ["format_2", "format_3"])
@pytest.mark.slow
def test_a_stored_study_loads_and_resumes(tmp_path, name):
    directory = shutil.copytree(TESTS / "stored_runs" / name, tmp_path / "run")
    references = json.loads((directory / "references.json").read_text())
    runs = {
        "stored": rj.load_run(directory),
        "best": rj.load_run(directory, best=True),
        "resumed": rj.resume(directory, 6),
    }
    assert references["stored"] != references["best"]
    for stage, run in runs.items():
        assert_close(stored_kinds.compute_policy_outputs(*run.select(**references["label"])), references[stage], 1e-4)
    assert [row["update"] for row in RunDirectory(directory).read_log("evaluations")] == sorted([1, 2, 3, 4, 5, 6] * 4)


@pytest.mark.parametrize("sweep", [{}, {"env": ["jumanji/Snake-v1", "CartPole-v1"]}, {"algorithm": ["default"]}])
def test_only_runs_before_format_3_keep_the_earlier_adapter(sweep):
    stored = rj.preset("jumanji/Snake-v1", sweep=sweep).to_dict()
    assert migrate_config(stored, 3).to_dict() == stored
    config = migrate_config(stored, 2)
    assert config.select_point({name: values[0] for name, values in sweep.items()}).env_kwargs == {"adapter_version": 1}
    assert "env" not in sweep or config.select_point({"env": "CartPole-v1"}).env_kwargs == {}


@pytest.mark.slow
def test_a_resumed_run_of_format_1_keeps_the_earlier_adapter(tmp_path):
    directory = shutil.copytree(KINDS / "snake", tmp_path / "run")
    rj.resume(directory, 6)
    resumed, reference = rj.load_run(directory), REFERENCES["snake"]
    assert resumed.config.env_kwargs["adapter_version"] == 1
    assert_close(stored_kinds.compute_policy_outputs(*resumed.select(**reference["label"])), reference["resumed"], 1e-4)
