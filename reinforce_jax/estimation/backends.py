"""Where episodes run: in XLA loops, in Triton kernels or in Python. Only `select_backend` decides."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
from jax.typing import ArrayLike

from reinforce_jax import compiler
from reinforce_jax.core.returns import discounted_returns
from reinforce_jax.environments.host import BoundHostEnvironment
from reinforce_jax.estimation.advantages import sum_returns_by_doubling
from reinforce_jax.estimation.feedforward_gradient import compute_feedforward_gradient
from reinforce_jax.estimation.gradient import GradientAccumulator, LossEvaluator, Objective
from reinforce_jax.estimation.recurrent_gradient import compute_recurrent_gradient
from reinforce_jax.networks.policy import Policy
from reinforce_jax.rollouts.buffer import TrajectoryBuffer, allocate_buffer
from reinforce_jax.rollouts.collector import RolloutCollector
from reinforce_jax.rollouts.host_collector import HostCollector
from reinforce_jax.rollouts.layout import BatchLayout, divide_evenly
from reinforce_jax.rollouts.memory_budget import bound_buffer
from reinforce_jax.rollouts.spec import RolloutSpec
from reinforce_jax.rollouts.xla_collector import XlaCollector
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.validation import make_unknown_name_error

type Implementation = Literal["xla", "triton"]


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """The stages of an update on XLA. A subclass replaces those that it runs in another way."""

    fallback_reason: str | None = None  # why it is not Triton
    name = "xla"
    is_traceable = True

    def adapt_layout(self, policy: Policy, layout: BatchLayout) -> BatchLayout:
        """`layout` as training needs it."""
        return bound_buffer(policy, layout)

    def make_collector(self, spec: RolloutSpec) -> RolloutCollector:
        return XlaCollector(spec)

    def allocate_buffer(self, policy: Policy, layout: BatchLayout) -> TrajectoryBuffer | None:
        """The buffer that every update reuses, or None if the collector allocates one for each batch."""
        return allocate_buffer(policy, layout)

    def compute_returns(self, rewards: jax.Array, gamma: ArrayLike, mask: jax.Array, bootstrap: jax.Array) -> jax.Array:
        return (discounted_returns if is_cpu_backend() else sum_returns_by_doubling)(rewards, gamma, mask, bootstrap)

    def compute_gradient(self, evaluator: LossEvaluator, lengths: jax.Array) -> GradientAccumulator:
        compute = compute_recurrent_gradient if evaluator.policy.is_recurrent else compute_feedforward_gradient
        return compute(evaluator, lengths)


@dataclasses.dataclass(frozen=True, eq=False)
class HostBackend(Backend):
    """The environment steps in Python, in a pool of `pool_size` copies that training and evaluation share."""

    pool_size: int = 1
    is_traceable = False

    def adapt_layout(self, policy: Policy, layout: BatchLayout) -> BatchLayout:
        return dataclasses.replace(layout, num_slots=layout.local_episode_count)

    def make_collector(self, spec: RolloutSpec, records_steps: bool = True) -> HostCollector:
        return HostCollector(spec, self.pool_size, records_steps)

    def allocate_buffer(self, policy: Policy, layout: BatchLayout) -> None:
        return None


def select_backend(
    spec: RolloutSpec,
    implementation: Implementation | None,
    make_objective: Callable[[jax.Array], Objective] | None = None,
) -> Backend:
    """The backend for the episodes of `spec`. Raises `ValueError` if `implementation` cannot run them.

    Args:
        make_objective: where there is a gradient, maps any positive number to an objective like that of training.
    """
    if implementation not in (None, "xla", "triton"):
        raise make_unknown_name_error("implementation", str(implementation), ["xla", "triton"])
    environment, layout = spec.policy.environment, spec.layout
    if isinstance(environment, BoundHostEnvironment):
        if layout.axis_name is not None:
            raise ValueError(
                "devices splits one compiled program, but this environment runs in Python. Leave devices out, "
                'and pass vectorization_mode="async" to from_gymnasium to use more cores.'
            )
        pool_size = divide_evenly(layout.global_episode_count, environment.env.max_pool_size)
        return _fall_back(HostBackend("the environment runs in Python", pool_size), implementation)
    if implementation == "xla":
        return Backend('implementation="xla" was requested')
    if implementation is None and jax.default_backend() != "gpu":
        return Backend("there is no NVIDIA GPU")
    if not compiler.is_enabled():
        return _fall_back(Backend("the compiler is off (REINFORCE_JAX_KERNELS=0)"), implementation)

    from reinforce_jax.estimation.triton.backend import UnsupportedProgramError, select_triton_backend

    try:
        return select_triton_backend(spec, implementation == "triton", make_objective)
    except UnsupportedProgramError as error:
        return _fall_back(Backend(str(error)), implementation)


def _fall_back(backend: Backend, implementation: Implementation | None) -> Backend:
    if implementation == "triton":
        raise ValueError(
            f'implementation="triton" cannot run this agent: {backend.fallback_reason}. '
            "Leave implementation out, and XLA runs what the kernels cannot."
        )
    return backend
