"""The interface between what runs episodes and what stores their steps."""

from typing import Protocol, Self

import jax

from reinforce_jax.networks.policy import PolicyVariables
from reinforce_jax.rollouts.buffer import RolloutChunk
from reinforce_jax.rollouts.episode_statistics import EpisodeStatistics
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.rollouts.spec import RolloutSpec


class RolloutSink(Protocol):
    """A pytree that stores what it needs of a batch's steps."""

    def write(self, layout: BatchLayout, chunk: RolloutChunk) -> Self:
        """This sink with `chunk` added. A chunk may be of any size, up to the entire batch."""


class RolloutCollector(Protocol):
    """Runs the episodes of `spec`. On a JAX environment every collector gives the same ones, up to rounding."""

    @property
    def spec(self) -> RolloutSpec: ...

    def collect[Sink: RolloutSink | None](
        self, weights: PolicyVariables, key: jax.Array, sink: Sink
    ) -> tuple[EpisodeStatistics, Sink]:
        """The statistics of each episode, and `sink` with all their steps written to it."""
