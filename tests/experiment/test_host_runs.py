"""Run directories for Gymnasium environments."""

import json

import jax
import numpy as np
import pytest
from gymnasium_toy_environments import Walk
from helpers import read_metrics
from PIL import Image

import reinforce_jax as rj
from reinforce_jax.experiment.study import Study

TRAIN = [
    "train",
    "gymnasium_toy_environments:make_walk",
    "--hidden",
    4,
    "--episodes-per-update",
    4,
    "--eval-episodes",
    4,
]


@pytest.mark.slow
def test_seeds_and_a_sweep_resume_exactly_after_the_environment_raises(cli, monkeypatch, tmp_path):
    (tmp_path / "study.toml").write_text('sweep = { learning_rate = [0, 0.1] }\ntrack = { success = "last" }')
    study = [*TRAIN, "--config", "study.toml", "--num-seeds", 2, "--num-updates", 6, "--eval-every", 3]
    cli(*study, "--out", "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="^injected step failure$"):
        patch.setattr(Walk, "steps_until_failure", 600)
        cli(*study, "--out", "interrupted")
    assert 0 < max(int(path.name) for path in (tmp_path / "interrupted" / "checkpoints").iterdir()) < 6
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="^injected step failure$"):
        patch.setattr(Walk, "steps_until_failure", 30)  # before it has anything new to save
        cli("resume", "interrupted")
    cli("resume", "interrupted")
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        assert sorted((tmp_path / "interrupted" / log).open()) == sorted((tmp_path / "uninterrupted" / log).open())
    rows = read_metrics("interrupted")
    assert len(rows) == 24 and "info.success" in rows[0]

    run = rj.load_run("interrupted")
    agent, frozen_state = run.select(seed=1, learning_rate=0)
    jax.tree.map(np.testing.assert_array_equal, frozen_state.params, agent.init(jax.random.key(1)).params)
    agent, trained_state = run.select(seed=1, learning_rate=0.1)
    jax.tree.map(np.testing.assert_array_equal, trained_state, agent.train(agent.init(jax.random.key(1)), 6)[0])


@pytest.mark.slow
def test_a_step_budget_eval_render_and_export(cli, tmp_path):
    cli(*TRAIN, "--total-steps", 100, "--out", "run")
    steps = [row["env_steps"] for row in read_metrics("run")]
    assert steps[-2] < 100 <= steps[-1]
    assert json.loads(cli("eval", "run", "--json", "--episodes", 5))["episodes"] == 5
    cli(*TRAIN, "--init-from", "run", "--learning-rate", 0, "--num-updates", 1, "--out", "warm")
    jax.tree.map(np.testing.assert_array_equal, *(rj.load_run(name).states.params for name in ("run", "warm")))

    agent, state = rj.load_run("run").select()
    episode = agent.evaluate(state, jax.random.key(3), 1)
    length, total = int(episode.lengths[0]), float(episode.returns[0])
    output = cli("render", "run", "--episode", 3, "--out", "walk.gif")
    assert f"{length} steps, return {total:.4g}"[:-1] in output and Image.open("walk.gif").n_frames == length + 1
    assert "1 steps" in cli("render", "run", "--max-frames", 1, "--out", "short.gif")

    cli("export", "run", "--greedy", "--out", "policy.jaxexport")
    policy = jax.export.deserialize(bytearray((tmp_path / "policy.jaxexport").read_bytes()))
    observations = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    expected = [agent.act(state, row, jax.random.key(0), greedy=True) for row in observations]
    np.testing.assert_array_equal(policy.call(observations), expected)


def test_splitting_a_batch_is_rejected(cli):
    assert "runs in Python" in cli(*TRAIN, "--split-episodes", "--out", "run", fails=True)


@pytest.mark.suites
@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("gymnasium/CartPole-v1", "pygame"),
        ("envpool/CartPole-v1", "envpool"),
        ("navix/Navix-Empty-5x5-v0", "navix"),
        ("xminigrid/MiniGrid-Empty-5x5", "xminigrid"),
    ],
)
def test_suites_with_a_renderer(cli, name, package):
    pytest.importorskip(package)
    cli("train", name, "--num-updates", 1, "--hidden", 4, "--episodes-per-update", 2, "--out", "run")
    cli("render", "run", "--max-frames", 12, "--out", "run.gif")
    assert Image.open("run.gif").n_frames > 1


def test_processes_cannot_share_runs_that_step_in_python(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="runs in Python.*Omit --distributed"):
        Study.from_config(rj.Config(env="gymnasium_toy_environments:make_walk"))
