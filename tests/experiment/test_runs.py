"""Runs on disk: their contents, resuming, and recovery from corruption."""

import errno
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_environments
from assertions import assert_close, assert_same
from conftest import TESTS, wait_for_process
from helpers import read_metrics, snapshot_directory
from PIL import Image
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.experiment.rendering import gymnax_renderers
from reinforce_jax.experiment.reports.plots import plot_learning_curves
from reinforce_jax.experiment.storage.locks import lock_directory

CONFIG = rj.preset("CartPole-v1", num_seeds=2, num_updates=6, checkpoint_every=2, sweep={"learning_rate": [0.01, 0.03]})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return rj.train(CONFIG, tmp_path_factory.mktemp("original"))


@pytest.fixture
def run_copy(original, tmp_path):
    return shutil.copytree(original.directory, tmp_path / "run")


def assert_same_run(directory, original):
    assert read_metrics(directory) == read_metrics(original.directory)
    assert_same(rj.restore(directory, original.states), original.states)


def test_each_run_of_a_batch_matches_training_it_alone(original):
    agent = CONFIG.replace(learning_rate=0.03).agent()
    state, history = agent.train(agent.init(jax.random.key(1)), 6)
    assert_close(original.select(seed=1, learning_rate=0.03)[1], state, 1e-3)
    rows = [row for row in read_metrics(original.directory) if (row["seed"], row["learning_rate"]) == (1, 0.03)]
    logged = [[row[name] for row in rows] for name in ("update", "env_steps", "episode_return")]
    assert logged == [[1, 2, 3, 4, 5, 6], np.cumsum(history.env_steps).tolist(), history.episode_return.tolist()]
    assert json.loads((original.directory / "run.json").read_text())["versions"]["jax"] == jax.__version__


def test_the_stored_config_repeats_a_run_and_resume_extends_one(cli, original):
    out = cli("train", "CartPole-v1", "--config", original.directory / "config.toml", "--num-updates", 3)
    assert "compiling" in out and "mean" in out and "steps/s" in cli.err
    (directory,) = Path("runs").iterdir()
    cli("resume", directory, "--num-updates", 6)
    assert_same_run(directory, original)
    assert "already made 6" in cli("resume", directory, "--num-updates", 5, fails=True)


def test_a_used_or_locked_directory_is_rejected_untouched(cli, run_copy):
    before = snapshot_directory(run_copy)
    assert "already holds a run" in cli("train", "CartPole-v1", "--out", run_copy, fails=True)
    assert snapshot_directory(run_copy) == before
    with lock_directory(run_copy):
        assert "Another process" in cli("resume", run_copy, "--num-updates", 9, fails=True)
    assert snapshot_directory(run_copy) == before


def flip_bytes(checkpoint):
    for path in checkpoint.glob("*.npz"):
        data = bytearray(path.read_bytes())
        data[len(data) // 2 :: 7] = bytes(255 - byte for byte in data[len(data) // 2 :: 7])
        path.write_bytes(data)


CORRUPTIONS = {
    "flipped": flip_bytes,
    "emptied": lambda checkpoint: [path.write_bytes(b"") for path in checkpoint.rglob("*") if path.is_file()],
    "no arrays": lambda checkpoint: (checkpoint / "state.npz").unlink(),
    "edited": lambda checkpoint: (path := checkpoint / "manifest.json").write_text(
        path.read_text().replace('s_bytes": ', 's_bytes": 1')
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(run_copy, original, corruption):
    CORRUPTIONS[corruption](run_copy / "checkpoints/6")
    with pytest.warns(UserWarning, match="checkpoints/6 is corrupt"):
        assert rj.restore(run_copy, original.states).update.tolist() == [4] * 4
    if corruption == "flipped":
        with pytest.warns(UserWarning, match="corrupt"):
            rj.resume(run_copy)
        assert_same_run(run_copy, original)


def test_checkpoints_of_another_network_or_format_say_what_differs(cli, run_copy):
    config = (run_copy / "config.toml").read_text()
    (run_copy / "config.toml").write_text(config.replace(f"    {CONFIG.hidden[0]},", "    5,"))
    before = read_metrics(run_copy)
    assert "hidden is [5], but was [32]" in cli("resume", run_copy, fails=True)
    other = CONFIG.replace(hidden=5).agent()
    with pytest.raises(ValueError, match=r"Dense_0.bias is float32\[4, 32\], expected float32\[4, 5\]"):
        rj.restore(run_copy, jax.eval_shape(jax.vmap(other.init), toy_environments.make_keys(4)))
    (run_copy / "config.toml").write_text(config)
    for path in (run_copy / "checkpoints/6/manifest.json", run_copy / "run.json"):
        path.write_text(path.read_text().replace('"format": 3', '"format": 4'))
        assert f"{path.parent} has format 4" in cli("resume", run_copy, fails=True)
    assert read_metrics(run_copy) == before


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_keeps_the_checkpoints(cli, run_copy, original, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.rmtree(run_copy / "checkpoints/6")
    before = snapshot_directory(run_copy / "checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr("reinforce_jax.experiment.storage.checkpoint_format.write_atomically", raise_disk_full)
        assert "No space left" in cli("resume", run_copy, fails=True)
    assert snapshot_directory(run_copy / "checkpoints") == before
    cli("resume", run_copy)
    assert_same_run(run_copy, original)


def test_save_and_restore_keep_any_pytree(tmp_path):
    tree = {"key": KEY, "a.b": jnp.ones(2, jnp.bfloat16), "a": {"b": jnp.zeros((0, 3))}, "flag": jnp.array(True)}
    rj.save(tmp_path, tree | {"flag": jnp.array(False)})
    rj.save(tmp_path, tree)
    with pytest.raises(ValueError, match="not finite"):
        rj.save(tmp_path, tree | {"a.b": tree["a.b"] / 0})
    restored = rj.restore(tmp_path, like=tree)
    assert all(
        a.dtype == b.dtype and jnp.array_equal(a, b)
        for a, b in zip(*map(jax.tree.leaves, (tree, restored)), strict=True)
    )


@pytest.mark.slow
def test_a_seed_that_turns_non_finite_is_reported_and_excluded(cli):
    flags = "--num-seeds 6 --num-updates 40 --episodes-per-update 8 --eval-episodes 2 --out run"
    cli("train", "toy_environments:make_nan_bandit", *flags.split())
    warnings, rows = cli.err, read_metrics("run")
    failed = {row["seed"]: row["update"] for row in rows if row["episode_return"] is None}
    assert 0 < len(failed) < 6
    assert {row["seed"]: row["update"] for row in rows} == dict.fromkeys(range(6), 40) | failed
    report, run = json.loads(cli("eval", "run", "--json")), rj.load_run("run")
    assert {x["seed"]: x["update"] for x in report["failed"]} == failed and set(report["seeds"]) == set(range(6)) - set(
        failed
    )
    agent = run.config.agent()
    for seed, update in failed.items():
        assert f"seed {seed} had a non-finite reward at update {update}" in warnings
        assert_close(
            run.select(seed=seed)[1].params, agent.train(agent.init(jax.random.key(seed)), update - 1)[0].params, 1e-3
        )
    assert f"{len(failed)} non-finite excluded" in plot_learning_curves([Path("run")]).legends[0].get_title().get_text()


@pytest.mark.slow
def test_callback_and_tensorboard_get_every_logged_row(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    callback_rows = []
    config = rj.preset(
        "toy_environments:make_bandit", num_updates=9, log_every=3, tensorboard=True, sweep={"env_params.scale": [0, 4]}
    )
    rj.train(config, tmp_path, callback=lambda run, rows: callback_rows.extend(rows))
    assert callback_rows == read_metrics(tmp_path) and [row["update"] for row in callback_rows] == [3, 3, 6, 6, 9, 9]
    assert all((row["episode_return"] > 1) == (row["env_params.scale"] == 4) for row in callback_rows)
    data, values = next((tmp_path / "tensorboard").iterdir()).read_bytes(), []
    while data:  # each record is its length, a checksum, the event and another checksum
        end = 12 + int.from_bytes(data[:8], "little")
        values += [
            v.simple_value for v in Event.FromString(data[12:end]).summary.value if v.tag.startswith("episode_return")
        ]
        data = data[end + 4 :]
    assert values == [row["episode_return"] for row in callback_rows]


@pytest.mark.slow
def test_the_stored_run_of_format_1_opens_and_resumes(tmp_path):
    directory = shutil.copytree(TESTS / "stored_runs/format_1", tmp_path / "run")
    before, run = read_metrics(directory), rj.load_run(directory)
    assert run.states.env_steps.tolist() == [row["env_steps"] for row in before[-2:]]
    last_returns = pytest.approx([row["episode_return"] for row in before[-2:]], rel=0.15)  # 200 and 500
    assert run.evaluate()["seed_returns"] == last_returns
    rj.resume(directory, run.update + 1)
    assert (
        read_metrics(directory)[:-2] == before
        and [row["episode_return"] for row in read_metrics(directory)[-2:]] == last_returns
    )


def test_eval_reports_each_setting_and_changes_nothing(cli, run_copy):
    before = snapshot_directory(run_copy)
    report = json.loads(cli("eval", run_copy, "--json"))
    assert [part["settings"] for part in report["sweep"]] == [{"learning_rate": 0.01}, {"learning_rate": 0.03}]
    assert report["interval"][0] <= report["mean_return"] == pytest.approx(np.mean(report["seed_returns"]))
    assert snapshot_directory(run_copy) == before


def test_plots_show_the_mean_over_seeds_under_the_users_names(cli, run_copy):
    special_directory = shutil.copytree(run_copy, run_copy.with_name(r"_costs $\x$"))
    figure = plot_learning_curves([run_copy, special_directory], x="update")
    returns = np.reshape([row["episode_return"] for row in read_metrics(run_copy)], (6, 2, 2))
    assert_close(figure.axes[0].lines[1].get_ydata(), returns[:, 1].mean(1))
    assert figure.legends[0].texts[2].get_text() == r"_costs $\x$ learning_rate 0.01"
    assert Image.open(cli("plot", run_copy, special_directory).strip()).format == "PNG"
    assert "Did you mean 'entropy'" in cli("plot", run_copy, "--metric", "entrop", fails=True)


@pytest.mark.parametrize("name", gymnax_renderers.RENDERERS)
@pytest.mark.slow
def test_renderers_draw_the_state(name):
    env, params = rj.preset(name).environment()
    state, frames = env.reset(KEY, params)[1], set()
    for key in toy_environments.make_keys(8):
        frames.add(gymnax_renderers.RENDERERS[name](env, params, jax.device_get(state)).tobytes())
        state = env.step(key, state, env.action_space(params).sample(key), params)[1]
    assert len(frames) > 1


@pytest.mark.slow
def test_render_writes_a_gif_or_says_that_it_cannot(cli, run_copy):
    assert "5 steps" in cli("render", run_copy, "--seed", 1, "--where", "learning_rate=0.03", "--max-frames", 5)
    assert Image.open(run_copy / "episode.gif").n_frames > 1
    assert "No run has seed 7" in cli("render", run_copy, "--seed", 7, fails=True)
    cli("train", "toy_environments:make_bandit", "--num-updates", 1, "--out", "bandit")
    assert "no renderer for toy_environments:make_bandit" in cli("render", "bandit", fails=True)


@pytest.mark.slow
def test_an_exported_policy_runs_at_any_batch_size_with_jax_alone(cli, run_copy, original, python):
    cli("export", run_copy, "--seed", 1, "--greedy", "--out", "greedy.jaxexport")
    cli("export", run_copy, "--seed", 1, "--out", "sampled.jaxexport")
    script = """
import sys
sys.modules.update(dict.fromkeys(["reinforce_jax", "flax", "optax", "gymnax"]))
import jax, numpy as np
files = [bytearray(open(f"{name}.jaxexport", "rb").read()) for name in ("greedy", "sampled")]
greedy, sampled = map(jax.export.deserialize, files)
x = np.random.default_rng(0).normal(0, 0.1, (50, 4)).astype("f")
print([greedy.call(x).tolist(), greedy.call(x[:1]).tolist(), sampled.call(x, jax.random.PRNGKey(0)).tolist()])
"""
    greedy, one, sampled = json.loads(wait_for_process(python("-c", script))[0])
    agent, state = original.select(seed=1)
    observations = np.random.default_rng(0).normal(0, 0.1, (50, 4))
    for mode, actions in [(True, greedy), (False, sampled)]:
        assert actions == [
            agent.act(state, x, key, mode)
            for x, key in zip(observations, toy_environments.make_keys(50, 0), strict=True)
        ]
    assert f"from_jax_{jax.__version__}_".encode() in Path("greedy.jaxexport").read_bytes()
    assert one == greedy[:1] and set(greedy) == {0, 1}


def test_an_exported_recurrent_policy_returns_its_carry():
    agent = rj.preset("Pendulum-v1", network="gru").agent()
    state, observations = agent.init(KEY), jax.random.normal(KEY, (3, 1, 3))
    exported, carry = rj.export_policy(agent, state, greedy=True), agent.initial_carry(state, observations[0, 0])
    exported_carry = [jnp.full((1, *x.shape), 9.0) for x in jax.tree.leaves(carry)]
    for time, observation in enumerate(observations):
        action, exported_carry = exported.call(observation, exported_carry, np.array([time == 0]))
        expected, carry = agent.act(state, observation[0], KEY, True, carry=carry)
        assert_close((action[0], exported_carry[0][0]), (expected, carry.recurrent_state[0]))
