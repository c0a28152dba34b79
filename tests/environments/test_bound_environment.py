"""Binding an environment: `info`, action repeat, initial states and `env_params`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_environments
from gymnax.wrappers import purerl
from toy_environments import KEY, Params, ToyEnvironment

import reinforce_jax as rj
from reinforce_jax.environments.gymnax_binding import bind_environment


class InfoEnv(ToyEnvironment):
    """Terminates at its fifth step, and reports the step count in `info`."""

    def __init__(self):
        super().__init__(lambda key, data, action, time: (data + 0.5, 1.0, time == 4), lambda key: 0)

    def step_env(self, key, state, action, params):
        *result, _ = super().step_env(key, state, action, params)
        time = state.time + 1
        return *result, {
            "cost": {"a": time, "b": jnp.ones(2)},
            "time": time,
            "text": "words",
            "large": np.int64(2**32),
            "is_odd": time % 2 == 1,
            "unread": jnp.sin(time),
        }

    def reset_env(self, key, params):
        return jnp.zeros(()), toy_environments.State(0, 0)


def test_tracked_entries_are_reduced_over_the_executed_repeats():
    bound = bind_environment(InfoEnv(), Params(9), action_repeat=3, track={"cost": "sum", "time": "last"})
    first = bound.step(KEY, bound.reset(KEY)[1], 0)
    second = bound.step(KEY, first.state, 0)
    tracked = jax.tree.map(lambda x: x.tolist(), [first.tracked, second.tracked])
    assert tracked == [
        {"cost.a": 1 + 2 + 3, "cost.b": [3, 3], "time": 3},
        {"cost.a": 4 + 5, "cost.b": [2, 2], "time": 5},
    ]
    assert second.info["time"] == bound.get_env_state(second.state).time == 5


def test_unread_entries_are_eliminated_as_dead_code():
    bound = bind_environment(InfoEnv(), Params(9), action_repeat=3)

    def lower_step(select_output):
        return jax.jit(lambda state: select_output(bound.step(KEY, state, 0))).lower(bound.state).as_text()

    assert "sine" in lower_step(lambda step: step.info) and "sine" not in lower_step(lambda step: step.reward)


@pytest.mark.parametrize(("track", "message"), [({"tim": "sum"}, "mean 'time'"), ({"time": "lst"}, "mean 'last'")])
def test_unknown_track_entries_and_modes_are_rejected(track, message):
    with pytest.raises(ValueError, match=message):
        bind_environment(InfoEnv(), Params(9), track=track)


def test_reset_to_state_casts_to_the_step_dtypes():
    bound = bind_environment(InfoEnv(), Params(9), action_repeat=2)
    _, state = bound.reset_to_state(0, toy_environments.State(0, 7))
    assert bound.get_env_state(bound.step(KEY, state, 0).state).data == 8


def test_info_is_summed_over_the_repeats():
    bound = bind_environment(InfoEnv(), Params(9), action_repeat=3, track={"time": "last"})
    first = bound.step(KEY, bound.reset(KEY)[1], 0)
    second = bound.step(KEY, first.state, 0)
    totals = [(step.reward, step.info["cost"]["a"], step.info["is_odd"], step.info["time"]) for step in (first, second)]
    assert totals == [(3, 1 + 2 + 3, 2, 3), (2, 4 + 5, 1, 5)] and second.info["large"] == 2.0**33


def test_max_steps_above_the_environment_limit_is_rejected():
    with pytest.raises(ValueError, match="max_steps is 10.*after 9 steps.*env_params.max_steps_in_episode"):
        bind_environment(InfoEnv(), Params(9), max_steps=10)
    assert bind_environment(InfoEnv(), Params(9), max_steps=10, allows_padding=True).max_steps == 10


@pytest.mark.parametrize("max_steps", [None, 5])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda params: jax.tree.map(lambda leaf: jnp.full(3, leaf), params), "has a batch axis"),
        (lambda params: params.replace(gravity=jnp.ones(3)), "has a batch axis in gravity"),
        (lambda params: lambda key: params, "is callable"),
        (lambda params: params.replace(gravity=lambda key: 1.0), "has a callable in gravity"),
    ],
)
def test_batched_or_callable_env_params_are_reported(transform, message, max_steps):
    env, params = toy_environments.make_cart_pole()
    with pytest.raises(ValueError, match=f"^env_params {message}"):
        rj.reinforce(env, transform(params), max_steps=max_steps)
    with pytest.raises(ValueError, match=f"^env_params {message}"):
        rj.rollout(lambda *_: jnp.zeros(2), None, env, transform(params), KEY, 2, max_steps=max_steps)


def test_a_wrapper_that_changes_later_observations_applies_when_bootstrapping():
    class ZeroingWrapper(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, state, *other_results = self._env.step(key, state, action, params)
            return jnp.where(state.time > 1, 0, observation), state, *other_results

    env, params = toy_environments.make_cart_pole()
    bound = bind_environment(ZeroingWrapper(env), params, final_observations=True)
    step = jax.jit(bound.step)
    assert not step(KEY, step(KEY, bound.reset(KEY)[1], 0).state, 0).observation.any()


def test_a_mask_only_in_info_causes_a_warning():
    class InfoMaskEnv(InfoEnv):
        def step_env(self, *arguments):
            return *super().step_env(*arguments)[:-1], {"action_mask": jnp.ones(2, bool)}

    with pytest.warns(UserWarning, match="Put the mask in the observation"):
        bind_environment(InfoMaskEnv(), Params(9))
