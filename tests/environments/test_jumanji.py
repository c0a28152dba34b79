"""The Jumanji adapter, with independent checks of its solutions."""

import json
import sys
from pathlib import Path

import jax
import jumanji
import numpy as np
import pytest
from jumanji import wrappers
from PIL import Image
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.environments.gymnax_binding import bind_environment

MULTI_AGENT_IDS = {
    "Cleaner-v0",
    "Connector-v3",
    "LevelBasedForaging-v0",
    "MMST-v0",
    "MultiCVRP-v0",
    "RobotWarehouse-v0",
    "SearchAndRescue-v0",
}


# Sokoban downloads its levels.
@pytest.mark.parametrize("name", sorted(jumanji.registered_environments() - {"Sokoban-v0"}))
@pytest.mark.slow
def test_every_environment_trains_or_is_rejected(name):
    config = rj.preset(f"jumanji/{name}", network="auto", hidden=[8], episodes_per_update=2, group_size=0)
    if name in MULTI_AGENT_IDS:
        with pytest.raises(ValueError, match="several agents"):
            config.agent()
        return
    assert config.max_steps or config.environment()[1].max_steps_in_episode
    agent = config.replace(max_steps=4).agent()
    state, history = agent.train(agent.init(KEY), 2)
    assert not history.skipped.any() and state.env_steps >= 4


@pytest.mark.slow
def test_a_flattened_multi_discrete_action_respects_its_mask():
    agent = rj.reinforce(*rj.from_jumanji(jumanji.make("Minesweeper-v0"), max_steps=5))
    episodes = jax.device_get(agent.play(agent.init(KEY), KEY, 50))
    for time, episode in np.argwhere(episodes.mask[1:]):
        position = divmod(episodes.actions[time, episode], 10)
        before, after = episodes.observations.board[time : time + 2, episode]
        assert before[position] == -1 < after[position]


def generate_solutions(name, num_updates):
    """Yield instances, actions and returns: sampled before training, then greedy and best-of-8 after it."""
    agent = rj.preset(name, episodes_per_update=128, schedule_updates=num_updates).agent()
    trained = agent.train(agent.init(KEY), num_updates)[0]
    for state, options in [(agent.init(KEY), {}), (trained, {"greedy": True}), (trained, {"best_of": 8})]:
        episodes = jax.device_get(agent.play(state, KEY, 64, **options))
        action_sequences = [actions[mask] for actions, mask in zip(episodes.actions.T, episodes.mask.T, strict=True)]
        yield rj.select_run(episodes.observations, 0), action_sequences, episodes.rewards.sum(0)


@pytest.mark.slow
def test_knapsack_solutions_are_feasible_and_improve():
    mean_returns = []
    for instances, action_sequences, returns in generate_solutions("jumanji/Knapsack-v1", 150):
        for weights, values, items, episode_return in zip(
            instances.weights, instances.values, action_sequences, returns, strict=True
        ):
            assert len(set(items)) == len(items) and weights[items].sum() <= 12.5 + 1e-5
            assert episode_return == pytest.approx(values[items].sum(), rel=1e-5)
        mean_returns.append(returns.mean())
    assert mean_returns[0] < 15 and min(mean_returns[1:]) > 19


@pytest.mark.slow
def test_tours_are_feasible_and_improve():
    mean_returns = []
    for instances, action_sequences, returns in generate_solutions("jumanji/TSP-v1", 100):
        for cities, tour, episode_return in zip(instances.coordinates, action_sequences, returns, strict=True):
            assert sorted(tour) == list(range(20))
            assert -episode_return == pytest.approx(
                np.linalg.norm(cities[tour] - cities[np.roll(tour, 1)], axis=1).sum(), rel=1e-5
            )
        mean_returns.append(-returns.mean())
    assert mean_returns[0] > 5.5 and max(mean_returns[1:]) < 4.15


@pytest.mark.slow
def test_command_line_trains_resumes_evaluates_renders_and_exports(cli):
    sizes = ["--num-seeds", 2, "--num-updates", 2, "--episodes-per-update", 16]
    cli("train", "jumanji/Knapsack-v1", *sizes, "--out", "run")
    cli("resume", "run", "--num-updates", 3)
    report = json.loads(cli("eval", "run", "--json", "--best-of", 4, "--episodes", 8))
    assert (report["update"], report["seeds"], report["best_of"]) == (3, [0, 1], 4)
    cli("render", "run", "--max-frames", 3)
    assert Image.open("run/episode.gif").n_frames == 4
    cli("export", "run", "--greedy")
    exported = jax.export.deserialize(bytearray(Path("run/policy.jaxexport").read_bytes()))
    inputs, _ = exported.in_tree.unflatten(np.ones((3, *aval.shape[1:]), aval.dtype) for aval in exported.in_avals)
    inputs[0]["action_mask"] = np.eye(50, dtype=bool)[[4, 9, 2]]
    assert exported.call(*inputs)[0].tolist() == [4, 9, 2]


def test_missing_jumanji_reports_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "jumanji", None)
    assert 'pip install "reinforce-jax[jumanji]"' in cli("train", "jumanji/TSP-v1", fails=True)


@pytest.mark.parametrize(
    ("name", "kwargs", "limit"),
    [
        ("CVRP-v1", {}, 40),
        ("CVRP-v1", {"num_nodes": 50}, 100),
        ("TSP-v1", {"num_cities": 7}, 7),
        ("Knapsack-v1", {"num_items": 100}, 100),
        ("JobShop-v0", {}, 20 * 8 * 6),
        ("Minesweeper-v0", {}, 90),
    ],
)
def test_the_time_limit_follows_the_instance_size(name, kwargs, limit):
    config = rj.preset(f"jumanji/{name}", env_kwargs=kwargs)
    assert (config.max_steps, config.environment()[1].max_steps_in_episode) == (0, limit)


def test_the_time_limit_is_a_truncation_unless_the_step_terminates():
    env, params = rj.make("jumanji/Snake-v1", num_rows=2, num_cols=2, time_limit=1)
    observation, state = env.reset(KEY, params)
    *_, terminated, truncated, _ = jax.jit(jax.vmap(env.step, (None, None, 0)))(KEY, state, np.arange(4))
    is_in_bounds = observation.action_mask.tolist()
    assert sum(is_in_bounds) == 2 and truncated.tolist() == (~terminated).tolist() == is_in_bounds


def test_episodes_with_one_initial_state_have_independent_randomness():
    env, params = rj.make("jumanji/Game2048-v1")
    starts = jax.jit(jax.vmap(env.reset))(jax.numpy.stack([KEY] * 8))
    episodes = rj.rollout(lambda *_: np.zeros(4), None, env, params, KEY, 8, max_steps=4, greedy=True, starts=starts)
    boards = np.asarray(episodes.observations.board)
    assert len(np.unique(boards[0], axis=0)) == 1 and len(np.unique(boards[-1], axis=0)) > 4


def test_auto_reset_is_removed_or_rejected():
    snake = jumanji.make("Snake-v1", time_limit=1)
    assert rj.from_jumanji(wrappers.AutoResetWrapper(snake))[0].jumanji is snake
    for env in (wrappers.Wrapper(wrappers.AutoResetWrapper(snake)), wrappers.VmapAutoResetWrapper(snake)):
        with pytest.raises(ValueError, match="AutoResetWrapper.*Remove"):
            rj.from_jumanji(env)


@pytest.mark.parametrize("setting", [jax.default_prng_impl("rbg"), jax.legacy_prng_key("error")])
def test_non_default_prng_configurations_work(setting):
    with setting:
        for name in ("Maze-v0", "Snake-v1"):
            bound = bind_environment(*rj.make(f"jumanji/{name}"))
            assert bound.state.key == jax.ShapeDtypeStruct((2,), np.uint32)
