"""The contract of every adapter. A module in `suites/` is tested on its first id, unless `TASKS` lists others."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reinforce_jax as rj
from reinforce_jax.core.spaces import find_mask_path
from reinforce_jax.environments import registry
from reinforce_jax.environments.gymnax_binding import bind_environment
from reinforce_jax.environments.host import HostEnv
from reinforce_jax.environments.host_info import InfoEntry
from reinforce_jax.experiment.config.imports import override_params
from reinforce_jax.utils.tree_paths import get_entry, get_leaves_by_name

KEY, SHORT_LIMIT, EPISODE_COUNT = jax.random.key(0), 6, 8


class Task(NamedTuple):
    """Some episodes of a task must last `SHORT_LIMIT` + 2 steps, or its default time limit on the host."""

    id: str
    kwargs: dict = {}
    is_stochastic: bool = False  # equal initial states and actions can yield different observations or rewards
    action_count: int | None = None  # use only the first allowed actions, because the others end an episode


TASKS = {
    "brax": [Task("fast")],
    "craftax": [Task("Craftax-Classic-Symbolic-v1", {"map_size": (16, 16)}, is_stochastic=True)],
    "envpool": [Task("Taxi-v4"), Task("Maze-v0"), Task("NChain-v0", is_stochastic=True)],
    "gymnasium": [Task("Taxi-v4", {"is_rainy": True, "max_episode_steps": 20}, is_stochastic=True)],
    "gymnax": [Task("FourRooms-misc", is_stochastic=True)],
    "jumanji": [Task("Tetris-v0", {"time_limit": SHORT_LIMIT}, is_stochastic=True)],
    "navix": [Task("Navix-Dynamic-Obstacles-5x5-v0", {"observation_fn": "categorical_first_person"}, True, 2)],
    "pgx": [Task("2048", is_stochastic=True)],
    "playground": [Task("PendulumSwingup")],
    "xminigrid": [Task("MiniGrid-Empty-5x5", {"view_size": 3})],
}
SUITES = ["gymnax", *registry.list_prefixes()]
pytestmark = [pytest.mark.suites, pytest.mark.slow]


class Trajectories(NamedTuple):
    """Arrays `[T, N, ...]`, where `valid` marks the steps up to each episode's end."""

    observations: dict  # the results of `step`, by dotted name
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info_masks: dict  # the entries of `info` whose name ends in "action_mask"

    @property
    def valid(self):
        done = self.terminated | self.truncated
        return np.cumsum(done, 0) - done == 0


class TaskRunner:
    """Runs one task from one initial state, with a time limit above its default if the adapter accepts that."""

    def __init__(self, suite, task):
        self.task, self.name = task, task.id if suite == "gymnax" else f"{suite}/{task.id}"
        self.env, params = rj.make(self.name, **task.kwargs)
        self.is_host = isinstance(self.env, HostEnv)
        if not self.is_host:
            params = override_params(params, {"max_steps_in_episode": SHORT_LIMIT})
        self.default_limit = int(get_entry(params, "max_steps_in_episode"))
        try:
            self.environment = bind_environment(self.env, params, self.default_limit + 2, full_info=True)
        except ValueError as error:
            assert f"after {self.default_limit} steps" in str(error)
            self.environment = bind_environment(self.env, params, full_info=True)
        self.limit, self.mask_name = (
            self.environment.max_steps,
            find_mask_path(self.environment.observation, "action_mask"),
        )
        self.info_mask_names = [
            name for name in get_leaves_by_name(self.environment.info) if name.endswith("action_mask")
        ]
        self.reset, self.step = jax.jit(self.environment.reset), jax.jit(self.environment.step)

    def select_action(self, observation, time):
        """Cycle deterministically through the allowed actions."""
        space = self.environment.action_space
        if isinstance(space, rj.spaces.Box):
            return np.zeros(space.shape, np.float32)
        allowed = (
            np.arange(space.n) if self.mask_name is None else np.flatnonzero(get_entry(observation, self.mask_name))
        )
        allowed = allowed[: self.task.action_count]
        return np.full(space.shape, allowed[time // 2 % len(allowed)] if len(allowed) else 0, np.int32)

    def run_episodes(self, step_seeds, transform_state=lambda state: state):
        run_episode = self._run_on_host if self.is_host else functools.partial(self._run_in_jax, transform_state)
        episodes = []
        for seed in step_seeds:
            steps = list(run_episode(seed))
            steps += steps[-1:] * (self.limit - len(steps))
            episodes.append(jax.tree.map(lambda *leaves: np.stack(leaves), *steps))
        return Trajectories(*jax.tree.map(lambda *leaves: np.stack(leaves, 1), *episodes))

    def _run_in_jax(self, transform_state, seed):
        observation, state = self.reset(KEY)
        state = transform_state(state)
        for time, key in enumerate(jax.random.split(jax.random.key(seed), self.limit)):
            result = self.step(key, state, self.select_action(observation, time))
            observation, state = result.observation, result.state
            masks = {name: get_leaves_by_name(result.info)[name] for name in self.info_mask_names}
            yield get_leaves_by_name(observation), result.reward, result.terminated, result.truncated, masks
            if result.terminated or result.truncated:
                return

    def _run_on_host(self, seed):
        shapes, structure = get_leaves_by_name(self.environment.info), jax.tree.structure(self.environment.observation)
        entries = [InfoEntry(tuple(name.split(".")), shapes[name].shape) for name in self.info_mask_names]
        with contextlib.closing(self.env.make_pool(1, self.limit)) as pool:
            pool.reset([0], [seed])
            for time in range(self.limit):
                action = self.select_action(structure.unflatten(rows[0] for rows in pool.observations), time)
                result = pool.step(np.arange(1), [action[None]], entries)
                observation = get_leaves_by_name(structure.unflatten(rows[0].copy() for rows in pool.observations))
                masks = {name: column[0] for name, column in zip(self.info_mask_names, result.info, strict=True)}
                yield observation, result.rewards[0], result.terminated[0], result.truncated[0], masks
                if result.terminated[0] or result.truncated[0]:
                    return

    @functools.cached_property
    def trajectories(self):
        return self.run_episodes(range(EPISODE_COUNT))


def list_cases():
    return [
        pytest.param((suite, task), id=f"{suite}-{task and task.id}")
        for suite in SUITES
        for task in TASKS.get(suite, [None])
    ]


@pytest.fixture(scope="module", params=list_cases())
def runner(request):
    suite, task = request.param
    pytest.importorskip(registry.import_adapter(suite).PACKAGE)
    return TaskRunner(suite, task or Task(registry.list_environments(suite)[0]))


def perturb_keys(state):
    def perturb_leaf(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(jax.random.key_data(leaf) + 1)
        return leaf + 1 if (leaf.dtype, leaf.shape) == (jnp.uint32, (2,)) else leaf

    return jax.tree.map(perturb_leaf, state)


def check_masks_in_info_are_used(runner):
    trajectories = runner.trajectories
    for mask in trajectories.info_masks.values():
        np.testing.assert_array_equal(trajectories.observations[runner.mask_name], mask)


def check_step_keys_determine_the_randomness(runner):
    if runner.is_host:
        try:
            runner.env.check_groups()
        except ValueError:
            assert runner.task.is_stochastic
            return
    trajectories = runner.trajectories
    perturbed = runner.run_episodes(range(EPISODE_COUNT), perturb_keys)
    jax.tree.map(np.testing.assert_array_equal, trajectories, perturbed)
    leaves = jax.tree.leaves((trajectories.observations, trajectories.rewards))
    assert any((leaf != leaf[:, :1]).any() for leaf in leaves) or not runner.task.is_stochastic


def check_time_limit_is_a_truncation(runner):
    """The collector truncates at the limit, so an adapter need only not end an episode there or earlier."""
    trajectories = runner.trajectories
    assert not (trajectories.truncated & trajectories.valid)[:-1].any()
    assert (trajectories.valid & ~trajectories.terminated)[-1].any()


def check_observations_lie_in_their_space(runner):
    trajectories, bound = runner.trajectories, runner.environment
    is_policy_input = trajectories.valid & ~trajectories.terminated
    for name, space in zip(get_leaves_by_name(bound.observation), bound.observation_spaces, strict=True):
        is_discrete = isinstance(space, rj.spaces.Discrete)
        low, high = (space.start_values, space.start_values + space.n - 1) if is_discrete else (space.low, space.high)
        values = trajectories.observations[name][is_policy_input]
        assert values.shape[1:] == space.shape and np.all((low <= values) & (values <= high)), name


def check_evaluation_is_unchanged_after_load_run(runner, output_directory):
    settings = {"max_steps": 4, "num_updates": 1, "episodes_per_update": 2, "eval_episodes": 2, "hidden": [2]}
    config = rj.Config(env=runner.name, env_kwargs=runner.task.kwargs, network="mlp", **settings)
    assert rj.train(config, output_directory).evaluate() == rj.load_run(output_directory).evaluate()


def test_the_adapter_conforms(runner, subtests, tmp_path):
    """One test for each task, so that only one worker compiles it."""
    for check in (
        check_masks_in_info_are_used,
        check_step_keys_determine_the_randomness,
        check_time_limit_is_a_truncation,
        check_observations_lie_in_their_space,
        functools.partial(check_evaluation_is_unchanged_after_load_run, output_directory=tmp_path / "run"),
    ):
        with subtests.test(getattr(check, "func", check).__name__):
            check(runner)
