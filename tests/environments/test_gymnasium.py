"""Gymnasium and EnvPool environments and their pools."""

import contextlib
import sys

import gymnasium
import jax
import numpy as np
import optax
import pytest
from gymnasium_toy_environments import Walk, make_walk

import reinforce_jax as rj
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.environments.host import is_environment_error
from reinforce_jax.utils.tree_paths import get_leaves_by_name


def run_episodes(env, max_steps=12, seeds=(5, 6), step_seeds=None):
    """Return each slot's initial observation, followed by its (observation, reward) pairs under the action 1."""
    with contextlib.closing(env.make_pool(len(seeds), max_steps)) as pool:
        pool.reset(seeds, step_seeds)
        episodes, active_slots = [[row.tolist()] for row in pool.observations[0]], np.arange(len(seeds))
        for _ in range(max_steps):
            result = pool.step(active_slots, [np.ones(len(active_slots), np.int32)])
            for slot, reward in zip(active_slots, result.rewards, strict=True):
                episodes[slot].append((pool.observations[0][slot].tolist(), reward))
            if not len(active_slots := active_slots[~(result.terminated | result.truncated)]):
                break
    return episodes


def test_the_time_limit_comes_from_the_spec_and_can_be_increased():
    env, params = rj.make("gymnasium/MountainCar-v0")
    assert params.max_steps_in_episode == 200
    assert len(run_episodes(env, max_steps=230)[0]) == 231
    assert rj.from_gymnasium("MountainCar-v0", max_episode_steps=7)[1].max_steps_in_episode == 7
    assert rj.from_gymnasium(lambda: gymnasium.wrappers.ClipReward(make_walk(9), 0, 1))[1].max_steps_in_episode == 9


def test_wrappers_and_keyword_arguments_take_effect():
    def make_doubled_reward_env(limit):
        return gymnasium.wrappers.TransformReward(make_walk(limit), lambda reward: 2 * reward)

    original, wrapped = (
        run_episodes(rj.from_gymnasium(factory, limit=2)[0])[0][1:] for factory in (make_walk, make_doubled_reward_env)
    )
    assert len(original) == 2 and wrapped == [(observation, 2 * reward) for observation, reward in original]


def test_a_factory_may_return_a_gymnasium_environment():
    env, params = rj.make("gymnasium_toy_environments:make_walk", limit=3)
    assert params.max_steps_in_episode == 3 and run_episodes(env) == run_episodes(
        rj.from_gymnasium(make_walk, limit=3)[0]
    )


@pytest.mark.slow
@pytest.mark.suites
def test_async_and_sync_pools_return_the_same_episodes():
    sync_env, async_env = (rj.from_gymnasium(make_walk, vectorization_mode=mode)[0] for mode in ("sync", "async"))
    expected = run_episodes(sync_env, step_seeds=(1, 2))
    assert run_episodes(async_env, step_seeds=(1, 2)) == expected and len(expected[0]) != len(expected[1])


class UnseededWalk(Walk):
    def reset(self, *, seed=None, options=None):
        return super().reset()


def test_an_environment_that_ignores_its_seed_is_detected():
    with pytest.warns(UserWarning, match="will not be reproducible"):
        env = rj.from_gymnasium(UnseededWalk)
    agent = rj.reinforce(*env, network=rj.networks.MLP(()), max_steps=2, episodes_per_update=2)
    with pytest.raises(ValueError, match="must share a start"):
        agent.evaluate(agent.init(jax.random.key(0)), jax.random.key(0), 1, best_of=2)


def subclass_walk(**attributes):
    return type("WalkSubclass", (Walk,), attributes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rj.from_gymnasium(Walk()), "a separate instance"),
        (lambda: rj.from_gymnasium(lambda env=Walk(): env)[0].make_pool(2, 5), "same environment every time"),  # noqa: B008
        (lambda: rj.from_gymnasium(lambda: gymnasium.make_vec("CartPole-v1")), "Return one gymnasium.Env"),
        (lambda: rj.from_gymnasium("CartPol-v1"), "Did you mean: `CartPole`"),
        (lambda: rj.make("gymnasium/CartPol-v1"), "Did you mean 'CartPole-v1'"),
        (lambda: rj.make("gymnasium/CartPole-v1", mass=2), "does not take env_kwargs"),
        (lambda: rj.from_gymnasium(make_walk, vectorization_mode="asinc"), "Did you mean 'async'"),
        (lambda: rj.from_gymnasium(make_walk, num_envs=0), "num_envs is 0"),
        (lambda: rj.from_gymnasium(subclass_walk(observation_space=gymnasium.spaces.Box(0, 1, (3,)))), r"\[2\].*\[3\]"),
        (
            lambda: rj.from_gymnasium(subclass_walk(observation_space=gymnasium.spaces.Text(4))),
            "not a space that a policy",
        ),
        (lambda: rj.from_gymnasium(subclass_walk(reset=lambda self, seed: np.zeros(2))), r"\(observation, info\)"),
        (lambda: rj.from_gymnasium(subclass_walk(metadata={}))[0].make_pool(1, 5, renders=True), "cannot be rendered"),
    ],
)
def test_usage_errors_are_reported(call, message):
    with pytest.raises(ValueError, match=message) as error_info:
        call()
    assert not is_environment_error(error_info.value)


@pytest.mark.suites
def test_envpool_steps_only_active_episodes_from_their_seeds():
    envpool = pytest.importorskip("envpool")
    env, params = rj.make("envpool/CartPole-v1")
    seeds = list(range(8))
    episodes = run_episodes(env, 500, seeds)
    assert params.max_steps_in_episode == 500 and len({len(episode) for episode in episodes}) > 1
    for seed, (first, *steps) in zip(seeds, episodes, strict=True):
        reference_env = envpool.make_gymnasium("CartPole-v1", seed=[seed])
        assert reference_env.reset()[0][0].tolist() == first
        for time, (observation, reward) in enumerate(steps, 1):
            observations, rewards, terminated, *_ = reference_env.step(np.ones(1, np.int32))
            assert (observations[0].tolist(), rewards[0], terminated[0]) == (observation, reward, time == len(steps))


@pytest.mark.suites
@pytest.mark.slow
def test_envpool_training_tracks_info_and_is_reproducible():
    pytest.importorskip("envpool")
    settings = {"network": rj.networks.MLP((16,)), "optimizer": optax.adam(0.02, 0.0), "episodes_per_update": 16}
    agent = rj.reinforce(*rj.make("envpool/CartPole-v1"), track={"elapsed_step": "last"}, **settings)
    (state, history), (repeated_state, _) = (agent.train(agent.init(jax.random.key(0)), 30) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, state, repeated_state)
    np.testing.assert_array_equal(history.info["elapsed_step"], history.episode_length)
    assert history.episode_return[-5:].mean() > 150


def test_missing_box2d_reports_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ValueError, match="pip install --no-build-isolation box2d-py"):
        rj.make("gymnasium/LunarLander-v3")


@pytest.mark.suites
@pytest.mark.slow
def test_a_reused_lunar_lander_matches_a_new_instance():
    pytest.importorskip("Box2D")
    agent = rj.reinforce(*rj.make("gymnasium/LunarLander-v3"), episodes_per_update=3)
    state, key = agent.init(jax.random.key(0)), jax.random.key(1)
    first = agent.play(state, key, 3)
    agent.play(state, jax.random.key(2), 3)
    jax.tree.map(np.testing.assert_array_equal, first, agent.play(state, key, 3))


@pytest.mark.suites
def test_envpool_adds_masks_and_removes_privileged_state():
    pytest.importorskip("envpool")
    for name, entries, version_1_entries in [
        ("Play2048-v1", ["action_mask", "observation"], [""]),
        ("Go1Getup-v1", ["state"], ["privileged_state", "state"]),
    ]:
        spaces = (rj.make(f"envpool/{name}", adapter_version=version)[0].observation_space() for version in (2, 1))
        assert [list(get_leaves_by_name(space)) for space in spaces] == [entries, version_1_entries]


@pytest.mark.suites
@pytest.mark.parametrize(("name", "default_limit"), [("Maze-v0", 100), ("RubiksCube-v0", 200), ("Highway-v0", 40)])
def test_envpool_rejects_a_limit_that_it_would_ignore(name, default_limit):
    pytest.importorskip("envpool")
    for kwargs, max_steps in [({}, default_limit + 1), ({"max_episode_steps": default_limit + 1}, None)]:
        with pytest.raises(ValueError, match=f"after {default_limit} steps"):
            bind_environment(*rj.make(f"envpool/{name}", **kwargs), max_steps)
    assert bind_environment(*rj.make("envpool/Highway-v0", duration=60)).max_steps == 60


@pytest.mark.suites
def test_envpool_rejects_groups_that_would_share_their_randomness():
    pytest.importorskip("envpool")
    settings = {"baseline": rj.baselines.leave_one_out(2), "episodes_per_update": 2}
    rj.reinforce(*rj.make("envpool/CartPole-v1"), **settings)
    with pytest.raises(ValueError, match="share all later randomness"):
        rj.reinforce(*rj.make("envpool/FrozenLake-v1"), **settings)
