"""Compares each adapter with the suite's `reset` and `step`, under identical keys and actions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reinforce_jax as rj
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.utils.tree_paths import get_entry

pytestmark = [pytest.mark.suites, pytest.mark.slow]
KEY = jax.random.key(3)


def check_against_suite(
    env, params, reset, step, *, episode_count=6, atol=0.0, to_suite_format=lambda observation: observation
):
    """Take identical random actions in the adapter and the suite. Returns each episode's done type and final info.

    `reset(key)` returns `(state, observation)`, and `step(key, state, action)` returns
    `(state, observation, reward, terminated, truncated, info)`, all from the suite itself.
    """
    bound = bind_environment(env, params)
    reset, step, adapter_reset, adapter_step = map(jax.jit, (reset, step, bound.reset, bound.step))
    rng, space, outcomes = np.random.default_rng(0), bound.action_space, []

    def assert_close(actual, expected):
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=atol, atol=atol), actual, expected)

    def sample_action(observation):
        if isinstance(space, rj.spaces.Box):
            return np.clip(rng.normal(size=space.shape), -1, 1).astype(np.float32)
        mask = get_entry(observation, "action_mask")
        return np.int32(rng.choice(space.n if mask is None else np.flatnonzero(mask)))

    for reset_key in jax.random.split(KEY, episode_count):
        state, observation = remove_weak_types(reset(reset_key))
        adapter_observation, adapter_state = remove_weak_types(adapter_reset(reset_key))
        assert_close(to_suite_format(adapter_observation), observation)
        for time in range(1, bound.max_steps + 1):
            action, key = sample_action(adapter_observation), jax.random.fold_in(reset_key, time)
            state, observation, reward, terminated, truncated, info = remove_weak_types(step(key, state, action))
            transition = remove_weak_types(adapter_step(key, adapter_state, action))
            adapter_observation, adapter_state = transition.observation, transition.state
            assert_close(to_suite_format(adapter_observation), observation)
            assert_close((transition.reward, transition.terminated), (reward, terminated))
            assert bool(terminated or truncated) == bool(
                transition.terminated or transition.truncated or time == bound.max_steps
            )
            if terminated or truncated:
                break
        assert_close({name: transition.info[name] for name in info}, info)
        assert_close(to_suite_format(transition.info["final_observation"]), observation)
        outcomes.append(("terminated" if terminated else "truncated", info))
    return outcomes


def remove_weak_types(tree):
    """Weak types would cause a second compilation of `step`."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf, tree)


def get_done_types(outcomes):
    return {done_type for done_type, _ in outcomes}


def get_category_count(env, params):
    (space,) = bind_environment(env, params).observation_spaces
    assert isinstance(space, rj.spaces.Discrete)
    return space.n


def test_navix_matches_the_suite():
    navix = pytest.importorskip("navix")
    env, params = rj.make("navix/Navix-Empty-Random-5x5-v0")
    suite_env = navix.make("Navix-Empty-Random-5x5-v0", max_steps=130)  # exceeds the default limit

    def reset(key):
        timestep = suite_env.reset(key)
        return timestep, timestep.observation

    def step(key, timestep, action):
        timestep = suite_env.step(timestep, action)
        terminated, truncated = timestep.is_termination(), timestep.is_truncation()
        return timestep, timestep.observation, timestep.reward, terminated, truncated, timestep.info

    outcomes = check_against_suite(env, params._replace(max_steps_in_episode=130), reset, step, episode_count=12)
    assert get_done_types(outcomes) == {"terminated", "truncated"}


def test_navix_categories_are_one_hot_and_images_are_not():
    pytest.importorskip("navix")
    env, params = rj.make("navix/Navix-DoorKey-5x5-v0")
    observation, _ = jax.jit(env.reset)(KEY, params)
    assert get_category_count(env, params) == observation.max() + 1 == 11
    for kwargs in ({"observation_fn": "rgb"}, {"one_hot": False}):
        numeric_env = rj.make("navix/Navix-DoorKey-5x5-v0", **kwargs)
        assert isinstance(bind_environment(*numeric_env).observation_spaces[0], rj.spaces.Box)
    with pytest.raises(ValueError, match="Did you mean 'symbolic'"):
        rj.make("navix/Navix-DoorKey-5x5-v0", observation_fn="symbols")


def test_xminigrid_matches_the_suite():
    xminigrid = pytest.importorskip("xminigrid")
    env, params = rj.make("xminigrid/MiniGrid-EmptyRandom-5x5", view_size=3)
    suite_env, suite_params = xminigrid.make("MiniGrid-EmptyRandom-5x5", view_size=3, max_steps=40)

    def reset(key):
        timestep = suite_env.reset(suite_params, key)
        return timestep, timestep.observation

    def step(key, timestep, action):
        timestep = suite_env.step(suite_params, timestep, action)
        return timestep, timestep.observation, timestep.reward, timestep.discount == 0, timestep.last(), {}

    params = params._replace(max_steps_in_episode=40)  # the reward depends on it
    outcomes = check_against_suite(env, params, reset, step, episode_count=12, atol=1e-6)
    assert get_done_types(outcomes) == {"terminated", "truncated"}
    assert get_category_count(env, params) == 13
    numeric_env = rj.make("xminigrid/MiniGrid-EmptyRandom-5x5", one_hot=False)
    assert isinstance(bind_environment(*numeric_env).observation_spaces[0], rj.spaces.Box)
    with pytest.raises(ValueError, match="no goal.*ruleset"):
        rj.make("xminigrid/XLand-MiniGrid-R1-9x9")


def test_pgx_matches_the_suite():
    pgx = pytest.importorskip("pgx")
    suite_env = pgx.make("2048")

    def get_observation(state):
        return {"board": state.observation, "action_mask": state.legal_action_mask}

    def reset(key):
        state = suite_env.init(key)
        return state, get_observation(state)

    def step(key, state, action):
        next_state = suite_env.step(state, action, key)
        reward = jnp.where(state.legal_action_mask[action], next_state.rewards[0], jnp.nan)
        return next_state, get_observation(next_state), reward, next_state.terminated, next_state.truncated, {}

    assert get_done_types(check_against_suite(*rj.make("pgx/2048"), reset, step, episode_count=3)) == {"terminated"}
    with pytest.raises(ValueError, match="2 players"):
        rj.make("pgx/tic_tac_toe")


def test_craftax_matches_the_suite_including_achievements(capsys):
    pytest.importorskip("craftax")
    env, params = rj.make("craftax/Craftax-Classic-Symbolic-v1")
    assert params["max_steps_in_episode"] == 10_000 and capsys.readouterr().out == ""
    from craftax.craftax_env import make_craftax_env_from_name

    suite_env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    suite_params = suite_env.default_params.replace(max_timesteps=160)

    def step(key, state, action):
        observation, state, reward, done, info = suite_env.step_env(key, state, action, suite_params)
        in_lava = state.map[tuple(state.player_position)] == 14
        achievements = {name.partition("/")[2]: value for name, value in info.items() if "/" in name}
        info = {"Achievements": achievements, "score": info["score"]}
        return state, observation, reward, (state.player_health <= 0) | in_lava, done, info

    outcomes = check_against_suite(
        env,
        params | {"max_steps_in_episode": 160},
        lambda key: suite_env.reset_env(key, suite_params)[::-1],
        step,
        atol=1e-5,
        to_suite_format=lambda observation: np.concatenate([observation["map"].ravel(), observation["status"]]),
    )
    assert get_done_types(outcomes) == {"terminated", "truncated"}
    assert {done_type for done_type, info in outcomes if info["score"] > 0} == {"terminated", "truncated"}


def check_against_brax(env, params, suite_env, **options):
    """Compare with Brax's `EpisodeWrapper`, which the trainers of Brax and Playground use."""
    from brax.envs.wrappers.training import EpisodeWrapper

    limited_env = EpisodeWrapper(suite_env, params.max_steps_in_episode, action_repeat=1)

    def reset(key):
        state = limited_env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(key, state, action):
        state = limited_env.step(state, action)
        truncated = state.info["truncation"] == 1
        return state, state.obs, state.reward, (state.done == 1) & ~truncated, truncated, state.metrics

    return check_against_suite(env, params, reset, step, **options)


def test_brax_matches_the_suite_including_metrics():
    envs = pytest.importorskip("brax.envs")
    env, params = rj.make("brax/hopper", episode_length=35, backend="spring")
    outcomes = check_against_brax(
        env, params, envs.get_environment("hopper", backend="spring"), episode_count=16, atol=1e-2
    )
    assert get_done_types(outcomes) == {"terminated", "truncated"} and "x_velocity" in outcomes[0][1]


def test_playground_matches_the_suite():
    playground = pytest.importorskip("mujoco_playground")
    env, params = rj.make("playground/PendulumSwingup", episode_length=20)
    suite_env = playground.registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    assert params.max_steps_in_episode == 20
    assert get_done_types(check_against_brax(env, params, suite_env, episode_count=2, atol=1e-4)) == {"truncated"}


def test_playground_downloads_nothing(monkeypatch, tmp_path):
    mjx_env = pytest.importorskip("mujoco_playground._src.mjx_env")
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(mjx_env, "ensure_menagerie_exists", lambda: pytest.fail("it would download"))
    with pytest.raises(ValueError, match="Menagerie.*To fetch"):
        rj.make("playground/Go1Getup")
    with pytest.raises(ValueError, match="Did you mean 'episode_length'"):
        rj.make("playground/CartpoleBalance", episode_len=5)


def test_navix_categories_are_distinct_and_version_1_is_unchanged():
    pytest.importorskip("navix")
    name, view = "navix/Navix-Empty-5x5-v0", "categorical_first_person"
    env, params = rj.make(name, observation_fn=view, adapter_version=2)
    env_v1, params_v1 = rj.make(name, observation_fn=view, adapter_version=1)
    state = jax.jit(env.reset_state)(KEY, params)
    assert set(env_v1.get_observation(state).ravel().tolist()) == {-1, 0, 8, 10, 100}
    assert get_category_count(env_v1, params_v1) == 11
    assert set(env.get_observation(state).ravel().tolist()) == {-1, 0, 8, 10, 11}
    assert get_category_count(env, params) == 13


class RobotState(NamedTuple):
    obs: dict
    reward: jax.Array
    done: jax.Array
    metrics: dict
    info: dict


class FakeRobot:
    """A task with the conventions of Playground's robots, which need a download."""

    action_size = 1

    def reset(self, rng):
        return RobotState({"state": jnp.zeros(1), "privileged_state": jnp.ones(2)}, 0.0, 0.0, {}, {"rng": rng})

    def step(self, state, action):
        rng, noise_key = jax.random.split(state.info["rng"])
        return state._replace(reward=jax.random.uniform(noise_key), info={"rng": rng})


@pytest.mark.parametrize(
    ("kwargs", "entries", "repeats", "reward_count"),
    [
        ({}, {"state"}, 4, 2),
        ({"action_repeat": 1}, {"state"}, 1, 2),
        ({"adapter_version": 1}, {"state", "privileged_state"}, 1, 1),
    ],
)
def test_playground_robots_follow_their_config(monkeypatch, tmp_path, kwargs, entries, repeats, reward_count):
    playground = pytest.importorskip("mujoco_playground")
    monkeypatch.setattr("mujoco_playground._src.mjx_env.MENAGERIE_PATH", tmp_path)
    monkeypatch.setattr(playground.registry, "load", lambda name, config, overrides: FakeRobot())
    bound = bind_environment(*rj.make("playground/PandaRobotiqPushCube", **kwargs))
    observation, state = bound.reset(KEY)
    rewards = {float(bound.step(key, state, jnp.zeros(1)).reward) for key in jax.random.split(KEY)}
    assert (set(observation), bound.action_repeat, len(rewards)) == (entries, repeats, reward_count)
    assert bound.max_steps == 3000 // repeats
