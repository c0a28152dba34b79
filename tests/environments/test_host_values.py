"""Observations, masks, `info` and randomness of host environments, including cases that trial episodes miss."""

import contextlib
import os
import random
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces, wrappers
from gymnasium_toy_environments import ScriptedEnv

import reinforce_jax as rj
from reinforce_jax.core.spaces import convert_action
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.environments.host import PoolStep

KEY = jax.random.key(0)
UNIFORM_NETWORK = (lambda key, observation: jnp.zeros(2), lambda logits, observation: logits)


def make_agent(step_fn, reset_fn=lambda env: {}, length=1, **settings):
    env = rj.from_gymnasium(ScriptedEnv, step_fn=step_fn, reset_fn=reset_fn, length=length)
    return rj.reinforce(*env, **{"network": UNIFORM_NETWORK, "max_steps": length, "episodes_per_update": 2} | settings)


class PoolSample(NamedTuple):
    initial_observations: list
    next_observations: list
    result: PoolStep


def step_pool(env, step_seeds=None):
    """Reset two slots with the same seed, and step them once."""
    with contextlib.closing(env.make_pool(2, 5)) as pool:
        pool.reset([500, 500], step_seeds)
        first = [rows.copy() for rows in pool.observations]
        actions = [np.zeros((2, *space.shape), np.int32) for space in jax.tree.leaves(env.action_space())]
        result = pool.step(np.arange(2), actions)
        return PoolSample(first, pool.observations, result)


def get_second_observation(space, first, second):
    env_kwargs = {"reset_fn": lambda env: {"observation": first}, "step_fn": lambda env, _: {"observation": second}}
    env, _ = rj.from_gymnasium(ScriptedEnv, observation_space=space, length=2, **env_kwargs)
    return step_pool(env).next_observations[0][0]


@pytest.mark.parametrize(
    ("space", "value", "dtype"),
    [
        (spaces.Box(0, 2**32, (), np.int64), 2**32, np.float32),
        (spaces.Box(-np.inf, np.inf, (), np.int64), 3 * 10**9, np.float32),
        (spaces.Box(0, 2**40, (), np.uint64), 2**40, np.float32),
        (spaces.Box(0, 2**31 - 1, (), np.int64), 2**31 - 1, np.int32),
        (spaces.Box(0, 2**32 - 1, (), np.uint32), 2**32 - 1, np.uint32),
    ],
)
def test_large_integer_observations_keep_their_value(space, value, dtype):
    observation = get_second_observation(space, space.dtype.type(0), space.dtype.type(value))
    assert observation.dtype == dtype and observation.item() == value


@pytest.mark.parametrize(
    ("space", "first", "second", "message"),
    [
        (spaces.Box(0, 9, (), np.int64), 0, 2**32, "holds 4294967296"),
        (spaces.Box(0, 9, (), np.int64), 0, 0.5, "holds 0.5"),
        (spaces.Box(0, 255, (), np.uint8), 0, 256, "holds 256"),
        (spaces.Box(-np.inf, np.inf, (), np.float64), 0.0, 1e300, r"holds 1e\+300"),
        (spaces.Box(0, 1, (2,)), np.zeros(2), 1.0, r"has shape \[\]"),
        (spaces.MultiBinary(2), np.zeros(2, np.int8), np.array([0, 2]), "holds 2"),
        (spaces.Discrete(3, start=-1), 0, 2, "holds 2, which is outside"),
        (spaces.MultiDiscrete([2, 4]), np.zeros(2, int), np.array([2, 0]), "holds 2, which is outside"),
        (spaces.Discrete(2, start=2**32), 2**32, 2**32, "Discrete space holds"),
    ],
)
def test_an_observation_outside_its_space_is_rejected(space, first, second, message):
    with pytest.raises(ValueError, match=message):
        get_second_observation(space, first, second)


def test_a_large_integer_action_keeps_its_value():
    space = rj.spaces.read_space(spaces.Box(0, 2**40, (), np.int64))
    assert float(convert_action(jnp.float32(2**35), space)) == 2**35


def test_a_policy_learns_from_observations_beyond_int32():
    def sample_target(env):
        env.target = env.np_random.integers(2)
        return {"observation": np.int64(env.target << 32)}

    env_kwargs = {"reset_fn": sample_target, "step_fn": lambda env, action: {"reward": float(action == env.target)}}
    env = rj.from_gymnasium(ScriptedEnv, observation_space=spaces.Box(0, 2**32, (), np.int64), **env_kwargs)
    settings = {"optimizer": optax.adam(0.2), "normalize_observations": True, "episodes_per_update": 16}
    agent = rj.reinforce(*env, network=rj.networks.MLP(()), max_steps=1, **settings)
    assert agent.train(agent.init(KEY), 40)[1].episode_return[-5:].mean() > 0.95


def compute_hook_returns(hook, info_fn, length=2, **settings):
    """Return the sum of the hook's rewards over one episode. Every environment reward is 1."""
    agent = make_agent(lambda env, _: {"reward": 1.0, "info": info_fn(env)}, length=length, reward=hook, **settings)
    collector = agent.estimator.backend.make_collector(agent.estimator.spec)
    weights = agent.init(KEY).weights
    trajectories = collector.run_episodes(weights, KEY, 1)
    return jax.jit(lambda batch: collector.write(batch, None, weights)[0].shaped_returns)(trajectories).item()


def make_late_info(info):
    """Make an `info_fn` that returns `info` at the first step of every episode after the trial episodes."""
    return lambda env: info if env.time == 1 and not env.is_trial else {}


def make_first_info(info):
    return lambda env: info if env.time == 1 else {}


@pytest.mark.parametrize(
    ("hook", "info_fn", "expected"),
    [
        (lambda step: step.reward - step.info.get("cost", 0), make_late_info({"cost": 5}), 2 - 5),
        (jax.jit(lambda step: step.info.get("a", {}).get("b", 0.0)), make_late_info({"a": {"b": 5}}), 5),
        (lambda step: step.info.get("gain", 1.0), make_first_info({"gain": 5, "unread": np.zeros(9)}), 5 + 1),
        (lambda step: step.info.get("costs", jnp.ones(2)).sum(), make_late_info({"costs": np.array([3, 4])}), 7 + 2),
        (lambda step: step.info["cost"], lambda env: {"cost": 5} if env.seed else {}, 10),
    ],
)
def test_the_hook_receives_entries_that_only_some_steps_have(hook, info_fn, expected):
    assert compute_hook_returns(hook, info_fn) == expected


@pytest.mark.parametrize(
    ("hook", "info_fn", "message"),
    [
        (lambda step: float("goal" in step.info), make_late_info({"goal": True}), "has the entry 'goal'"),
        (lambda step: float("goal" in step.info), make_first_info({"goal": True}), "lacks 'goal'"),
        (lambda step: float("end" in step.info), make_first_info({"end": {"r": 1}}), "lacks 'end'"),
        (lambda step: step.info.get("true", step.reward), make_first_info({"true": 2}), "lacks 'true'"),
        (lambda step: sum(step.info.get("a", {}).values()), make_late_info({"a": {"b": 1}}), "has the entry 'a.b'"),
        (lambda step: step.info.get("cost", 0), make_late_info({"cost": np.ones(2)}), r"shape \[\] were expected"),
        (lambda step: step.info.get("cost", 0), make_late_info({"cost": 1e300}), "float32 cannot represent"),
    ],
)
def test_a_step_that_contradicts_the_compiled_hook_is_rejected(hook, info_fn, message):
    with pytest.raises(ValueError, match=message):
        compute_hook_returns(hook, info_fn)


def test_the_hook_receives_info_summed_over_repeated_actions():
    def hook(step):
        return step.reward - step.info["cost"] + 100 * step.info["time"]

    settings = {"length": 7, "action_repeat": 4, "track": {"time": "last"}}
    assert compute_hook_returns(hook, lambda env: {"cost": 1, "time": env.time}, **settings) == 100 * (4 + 7)


def test_a_tracked_dict_includes_every_entry():
    def report_events(env, action):
        events = {1: {"pickup": 1}, 2: {} if env.is_trial else {"crash": 7}, 3: {"delivery": 2}}
        return {"info": {"events": events[env.time]}}

    agent = make_agent(report_events, length=3, track={"events": "sum"})
    with pytest.raises(ValueError, match="'events.crash'.*name it in full"):
        agent.evaluate(agent.init(KEY), KEY, 1)
    agent = make_agent(report_events, length=3, track={"events": "sum", "events.crash": "sum"})
    info = jax.tree.map(lambda rows: rows.item(), agent.evaluate(agent.init(KEY), KEY, 1).info)
    assert info == {"events.pickup": 1, "events.crash": 7, "events.delivery": 2}


def make_masked_env(action_space, reset_mask, step_mask):
    def reset_fn(env):
        return {"info": {} if reset_mask is None else {"action_mask": reset_mask}}

    env_kwargs = {"reset_fn": reset_fn, "step_fn": lambda env, _: {"info": {"action_mask": step_mask}}}
    return rj.from_gymnasium(ScriptedEnv, action_space=action_space, **env_kwargs)[0]


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.MultiBinary(3), np.int8([0, 2, 1]), [[1, 0], [1, 1], [0, 1]]),
        (spaces.MultiBinary([2, 2]), np.int8([[0, 1], [2, 0]]), [[[1, 0], [0, 1]], [[1, 1], [1, 0]]]),
        (spaces.MultiDiscrete([2, 2]), (np.int8([0, 1]), np.int8([1, 0])), [[0, 1], [1, 0]]),
        (spaces.MultiDiscrete([[2, 3]]), ((np.int8([0, 1]), np.int8([1, 0, 1])),), [[[0, 1, 0], [1, 0, 1]]]),
    ],
)
def test_masks_follow_the_gymnasium_format(space, mask, expected):
    sample = step_pool(make_masked_env(space, mask, mask))
    for observations in (sample.initial_observations, sample.next_observations):
        np.testing.assert_array_equal(observations[0][0], expected)


def test_a_mask_absent_from_reset_is_rejected():
    mask, action_space = np.int8([0, 1]), spaces.Discrete(2)
    for env in (
        make_masked_env(action_space, None, mask),
        make_masked_env(spaces.Tuple([action_space] * 2), (mask, None), (mask, mask)),
    ):
        with pytest.raises(ValueError, match="first reset did not return"):
            step_pool(env)


class GeneratorHolder:
    def __init__(self, rng):
        self.rng = rng


@pytest.mark.parametrize(
    ("make_generator", "sample_value"),
    [
        (lambda env: env.np_random, lambda rng: rng.random()),
        (lambda env: np.random.default_rng(env.seed), lambda rng: rng.random()),
        (lambda env: np.random.RandomState(env.seed), lambda rng: rng.random()),
        (lambda env: random.Random(env.seed), lambda rng: rng.random()),
        (lambda env: GeneratorHolder(env.np_random.spawn(1)[0]), lambda holder: holder.rng.random()),
        (lambda env: jax.random.PRNGKey(env.seed), lambda key: float(key[0])),
    ],
)
def test_step_seeds_reseed_the_generators_that_reset_stores(make_generator, sample_value):
    def make_env():
        env = ScriptedEnv(
            lambda env, _: {"reward": sample_value(env.rng)}, lambda env: setattr(env, "rng", make_generator(env))
        )
        return wrappers.TimeLimit(env, 5)

    env, _ = rj.from_gymnasium(make_env)
    first, second = (step_pool(env, seeds).result.rewards.tolist() for seeds in ([1, 2], [2, 1]))
    assert first[0] != first[1] and first == second[::-1]


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_wrappers_with_running_statistics_are_rejected_unless_frozen(wrapper):
    def make_env(is_frozen):
        env = wrapper(gymnasium.make("CartPole-v1"))
        env.update_running_mean = not is_frozen
        return wrappers.RecordEpisodeStatistics(env)

    with pytest.raises(ValueError, match=f"{wrapper.__name__}.*normalize_observations="):
        rj.from_gymnasium(make_env, is_frozen=False)
    assert rj.from_gymnasium(make_env, is_frozen=True)[1].max_steps_in_episode == 500


@pytest.fixture
def register_env(monkeypatch):
    def add_spec(name, entry_point, **fields):
        monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, entry_point, **fields))
        return rj.from_gymnasium(name)

    return add_spec


def test_a_registered_wrapper_receives_the_time_limit(register_env):
    time_aware = wrappers.TimeAwareObservation.wrapper_spec(flatten=True, normalize_time=True, dict_time_key="time")
    env, params = register_env("Timed-v0", ScriptedEnv, max_episode_steps=4, additional_wrappers=(time_aware,))
    assert params.max_steps_in_episode == 4 and step_pool(env).next_observations[0][0, -1] == np.float32(1 / 5)


def test_a_time_limit_inside_an_entry_point_cannot_be_increased(register_env):
    env = register_env("Limited-v0", lambda: wrappers.TimeLimit(ScriptedEnv(), 3), max_episode_steps=9)
    assert bind_environment(*env).max_steps == 3
    with pytest.raises(ValueError, match="after 3 steps"):
        bind_environment(*env, max_steps=9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phys2d/CartPole-v1", "tabular/Blackjack-v0"])
def test_gymnasium_environments_written_in_jax_train(name):
    agent = rj.reinforce(*rj.make(f"gymnasium/{name}"), network=UNIFORM_NETWORK, max_steps=3, episodes_per_update=2)
    assert not agent.update(agent.init(KEY))[1].skipped


def test_async_worker_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert rj.from_gymnasium(ScriptedEnv, vectorization_mode="async")[0].max_pool_size == 1


def test_buffer_length_follows_the_longest_episode_and_not_the_limit():
    """Only the last of 1,100 steps has a reward, so the gradient is the sum of all scores, which is known exactly."""
    actions = []

    def step_fn(env, action):
        actions.append(action)
        return {"reward": float(env.time == 1100)}

    settings = {"optimizer": optax.sgd(1.0), "baseline": None, "gamma": 1.0, "max_steps": 50_000}
    agent = rj.reinforce(
        *rj.from_gymnasium(ScriptedEnv, step_fn=step_fn, length=1100, num_envs=1),
        network=UNIFORM_NETWORK,
        episodes_per_update=2,
        **settings,
    )
    state = agent.init(KEY)
    params = agent.update(state)[0].params
    score = (sum(actions) - 1100) / 2
    assert score and len(actions) == 2200
    np.testing.assert_allclose(params, [-score, score], atol=1e-2)
    assert len(agent.trainer._collector.run_episodes(state.weights, KEY, 1).done_types) < 5000
    assert agent.play(state, KEY, 1).mask.shape == (50_000, 1)


def test_a_greedy_episode_may_exceed_the_capacity_for_sampled_episodes():
    """Action 1 ends an episode, and every reward is 1, so the greedy episode lasts until the time limit."""

    class StoppableEnv(ScriptedEnv):
        def step(self, action):
            return 0, 1.0, action == 1, False, {}

    settings = {"optimizer": optax.sgd(1.0), "baseline": rj.baselines.greedy(), "gamma": 1.0, "max_steps": 1500}
    agent = rj.reinforce(*rj.from_gymnasium(StoppableEnv), network=UNIFORM_NETWORK, episodes_per_update=1, **settings)
    next_state, metrics = agent.update(agent.init(KEY))
    length = int(metrics.episode_length)
    score = (1 - length / 2) * (length - 1500)  # every step's advantage is the difference between the returns
    np.testing.assert_allclose(next_state.params, [-score, score], atol=1e-2)
    assert score
