"""Small Gymnasium environments with known expected results."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """A random walk that terminates outside [-1, 1]. All instances share one float64 array and one info dict."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3, start=-1)
    shared_observation, shared_info = np.zeros(2), {}
    steps_until_failure = None  # counted over all instances

    def __init__(self, limit=None, noise=0.2):
        self.limit, self.noise, self.is_done = limit, noise, True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time, self.is_done = self.np_random.uniform(-0.5, 0.5), 0, False
        return self._get_observation(), {}

    def step(self, action):
        assert not self.is_done, "step was called after the episode ended"
        assert self.action_space.contains(action)
        if Walk.steps_until_failure is not None:
            Walk.steps_until_failure -= 1
            if Walk.steps_until_failure < 0:
                raise ValueError("injected step failure")
        self.position += 0.3 * action + self.noise * self.np_random.normal()
        self.time += 1
        terminated, truncated = abs(self.position) > 1, self.time == self.limit
        self.is_done = terminated or truncated
        self.shared_info.clear()
        self.shared_info.update(cost={"moves": abs(action)}, note="text")
        if self.is_done:
            self.shared_info["success"] = self.position > 1
        return self._get_observation(), np.array([self.position]), terminated, truncated, self.shared_info

    def _get_observation(self):
        self.shared_observation[:] = self.position, self.time / 10
        return self.shared_observation

    def render(self):
        frame = np.zeros((8, 32, 3), np.uint8)
        frame[self.time % 8, int(np.clip(16 + 10 * self.position, 0, 31))] = 255
        return frame if self.render_mode == "rgb_array" else None


def make_walk(limit=12):
    return gymnasium.wrappers.TimeLimit(Walk(limit), limit)


class AllSpacesEnv(gymnasium.Env):
    """Samples an observation from every standard space, and records its observations and actions."""

    leaf_spaces = {
        "shifted": spaces.Discrete(3, start=-1),
        "ragged": spaces.MultiDiscrete([2, 4], start=[5, -2]),
        "grid": spaces.MultiDiscrete([[3, 3], [3, 3]]),
        "flags": spaces.MultiBinary([2, 2]),
        "pair": spaces.Tuple((spaces.Box(-0.1, 0.1, (2,), np.float64), spaces.Box(0, 9, (), np.int64))),
    }
    observation_space, action_space = spaces.Dict(leaf_spaces), spaces.Dict(leaf_spaces)
    returned_observations, received_actions = [], []

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.returned_observations.append(self.observation_space.sample())
        return self.returned_observations[-1], {}

    def step(self, action):
        self.received_actions.append(action)
        return self.returned_observations[-1], 0, True, False, {}


class MaskedEnv(gymnasium.Env):
    """Two action components of unequal size. At every step, the mask in `info` allows one random value of each."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, self._sample_info()

    def step(self, action):
        self.time += 1
        reward, is_done = float(np.array_equal(action, self.allowed)), self.time == 4
        return 0, reward, is_done, False, {} if is_done else self._sample_info()

    def _sample_info(self):
        self.allowed = self.np_random.integers([2, 3])
        return {"action_mask": tuple(np.eye(n, dtype=np.int8)[i] for n, i in zip([2, 3], self.allowed, strict=True))}


class ScriptedEnv(gymnasium.Env):
    """Runs `step_fn(env, action)` for `length` steps. It returns a dict with optional observation, reward and info."""

    def __init__(self, step_fn=lambda env, action: {}, reset_fn=lambda env: {}, length=1, **spaces_by_name):
        self.step_fn, self.reset_fn, self.length = step_fn, reset_fn, length
        self.observation_space = spaces_by_name.get("observation_space", spaces.Box(-np.inf, np.inf, (), np.float64))
        self.action_space = spaces_by_name.get("action_space", spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.time = seed, 0
        result = self.reset_fn(self) or {}
        return result.get("observation", 0), result.get("info", {})

    def step(self, action):
        self.time += 1
        result = self.step_fn(self, action)
        return (
            result.get("observation", 0),
            result.get("reward", 0.0),
            self.time == self.length,
            False,
            result.get("info", {}),
        )

    @property
    def is_trial(self):
        """Whether the adapter runs this episode to infer shapes. Trial episodes have small seeds."""
        return self.seed < 100
