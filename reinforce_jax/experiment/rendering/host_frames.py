"""Records the frames of one episode of a host environment that has a renderer."""

import contextlib
from collections.abc import Sequence

import jax
import numpy as np

from reinforce_jax.environments.host import InfoEntry, Pool, PoolStep
from reinforce_jax.networks.policy import Policy, PolicyVariables
from reinforce_jax.rollouts.host_collector import HostCollector
from reinforce_jax.rollouts.layout import make_layout
from reinforce_jax.rollouts.spec import RolloutSpec


class _RecordingPool(Pool):
    """A pool of one environment that is rendered after every step, and truncated after `max_steps` steps."""

    def __init__(self, pool: Pool, max_steps: int) -> None:
        self._pool, self._max_steps, self.observations = pool, max_steps, pool.observations
        self.frames: list[np.ndarray] = []

    def reset(self, seeds: Sequence[int], step_seeds: Sequence[int] | None = None) -> None:
        self._pool.reset(seeds, step_seeds)
        self.frames = [self.render_frame()]

    def step(self, slots: np.ndarray, actions: list[np.ndarray], info_entries: Sequence[InfoEntry] = ()) -> PoolStep:
        result = self._pool.step(slots, actions, info_entries)
        self.frames.append(self.render_frame())
        return result._replace(truncated=result.truncated | (len(self.frames) > self._max_steps))

    def render_frame(self) -> np.ndarray:
        return self._pool.render_frame()

    def close(self) -> None:
        self._pool.close()


def record_frames(
    policy: Policy, weights: PolicyVariables, key: jax.Array, greedy: bool, max_steps: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """The frames of the first episode that `evaluate` samples with `key`, and its rewards."""
    collector = HostCollector(RolloutSpec(policy, make_layout(policy, 1), greedy), pool_size=1, records_steps=False)
    pool = collector.environment.env.make_pool(1, collector.environment.env_limit, renders=True)
    with contextlib.closing(_RecordingPool(pool, max_steps)) as recording_pool:
        trajectories = collector.run_in_pool(recording_pool, weights, key, 1)
    return recording_pool.frames, np.asarray(trajectories.steps.rewards)[:, 0]
