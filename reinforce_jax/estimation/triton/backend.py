"""Which kernels an agent gets."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from reinforce_jax.compiler.triton.builder import UnsupportedProgramError
from reinforce_jax.compiler.triton.launch import find_missing_requirement
from reinforce_jax.estimation.backends import Backend
from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator, Objective
from reinforce_jax.estimation.triton import kernels, verification
from reinforce_jax.networks.policy import Policy
from reinforce_jax.rollouts.layout import BatchLayout
from reinforce_jax.rollouts.memory_budget import bound_buffer
from reinforce_jax.rollouts.spec import RolloutSpec
from reinforce_jax.rollouts.triton_collector import TritonCollector

MAX_STATE_SIZE = 128
MAX_OBSERVATION_SIZE = 64
MAX_LAYER_WIDTH = 256


@dataclasses.dataclass(frozen=True, eq=False)
class TritonBackend(Backend):
    has_gradient_kernel: bool = False
    name = "triton"

    def adapt_layout(self, policy: Policy, layout: BatchLayout) -> BatchLayout:
        return dataclasses.replace(
            layout, num_slots=layout.local_episode_count, advantage_chunk_length=layout.padded_step_count
        )

    def make_collector(self, spec: RolloutSpec) -> TritonCollector:
        return TritonCollector(spec)

    def allocate_buffer(self, policy: Policy, layout: BatchLayout) -> None:
        return None

    def compute_returns(self, rewards: jax.Array, gamma: ArrayLike, mask: jax.Array, bootstrap: jax.Array) -> jax.Array:
        return kernels.compute_returns(rewards, gamma, mask, bootstrap)

    def compute_gradient(self, evaluator: LossEvaluator, lengths: jax.Array) -> GradientAccumulator:
        if self.has_gradient_kernel:
            with contextlib.suppress(UnsupportedProgramError):  # the buffers may be too large for it
                return kernels.compute_gradient(evaluator, lengths)
        return super().compute_gradient(evaluator, lengths)


def select_triton_backend(
    spec: RolloutSpec, is_requested: bool, make_objective: Callable[[jax.Array], Objective] | None
) -> Backend:
    """Kernels, or XLA if they fail on this device. Raises `UnsupportedProgramError` if they cannot be generated."""
    if reason := find_missing_requirement(is_requested):
        raise UnsupportedProgramError(reason)
    _check_sizes(spec.policy, spec.layout)
    layout = TritonBackend().adapt_layout(spec.policy, dataclasses.replace(spec.layout, axis_name=None))
    spec = dataclasses.replace(spec, layout=layout)
    if failure := verification.verify_rollout(spec):
        return Backend(failure)
    if make_objective is not None and is_requested and not spec.policy.is_recurrent:
        with contextlib.suppress(UnsupportedProgramError):
            return TritonBackend(has_gradient_kernel=verification.verify_gradient(spec, make_objective) is None)
    return TritonBackend()


def _check_sizes(policy: Policy, layout: BatchLayout) -> None:
    """Past these sizes an episode does not fit a thread's registers."""
    environment, parameters = policy.environment, jax.tree.leaves(policy.shapes[:2])
    state_size = sum(
        leaf.size for leaf in jax.tree.leaves(jax.eval_shape(environment.get_env_state, environment.state))
    )
    gate_count = 4 if policy.is_recurrent else 1  # a cell may hold its gates in one matrix
    widths = [max(leaf.shape) // gate_count for leaf in parameters if leaf.ndim > 1]
    for name, size, limit in (
        ("the environment's state has {:,} elements", state_size, MAX_STATE_SIZE),
        ("the observation has {:,} elements", environment.observation_size, MAX_OBSERVATION_SIZE),
        ("the network has a layer of width {:,}", max(widths, default=0), MAX_LAYER_WIDTH),
    ):
        if size > limit:
            raise UnsupportedProgramError(f"{name.format(size)}, and a kernel takes at most {limit}")
    if bound_buffer(policy, layout).page_count is not None:
        raise UnsupportedProgramError(
            f"{layout.global_episode_count:,} episodes of up to {environment.max_steps:,} steps need the bounded buffer"
        )
