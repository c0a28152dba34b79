"""Many updates as one compiled loop, which reuses its buffer between calls."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax import compiler
from reinforce_jax.agents.learner import Learner, derive_batch_key
from reinforce_jax.agents.state import Metrics, State, check_state_structure, to_step_words
from reinforce_jax.rollouts.buffer import TrajectoryBuffer
from reinforce_jax.rollouts.size_heuristics import select_compiler_options
from reinforce_jax.utils.batching import is_tracing, max_over_vmap, vmap_sequentially
from reinforce_jax.utils.meshes import ignore_ambient_mesh
from reinforce_jax.utils.prng import make_abstract_key
from reinforce_jax.utils.xla_options import JitWithOptions, get_collective_timeout_options, get_o1_options

HISTORY_CAPACITY = 1024  # one compiled program serves every number of updates up to this
_UNLIMITED_BUDGET = to_step_words(2**64 - 1)


class _LoopCarry(NamedTuple):
    update_index: jax.Array
    is_active: jax.Array  # under `vmap`, the loop continues until no run is active
    buffer: TrajectoryBuffer
    state: State
    history: Metrics


class Trainer:
    def __init__(self, learner: Learner) -> None:
        self.learner, estimator = learner, learner.estimator
        self.init = JitWithOptions(get_o1_options(), compiler.optimize_function(learner.init))
        self.options = select_compiler_options(estimator.policy)
        if estimator.mesh is not None:
            self.options |= get_collective_timeout_options()
        self._jitted_update = jax.jit(self._update)
        self._allocate_buffer = jax.jit(estimator.allocate_buffer)
        self._nested_loop = jax.jit(self._run_loop, static_argnums=(4, 5))
        self._top_level_loop = jax.jit(
            self._run_loop, static_argnums=(4, 5), donate_argnums=0, compiler_options=self.options
        )
        self._buffers: dict[Any, TrajectoryBuffer] = {}  # by sharding, so that repeated calls do not allocate

    @functools.cached_property
    def shapes(self) -> State:
        return jax.eval_shape(self.init, make_abstract_key())

    def advance(
        self, state: State, count: Any, capacity: int = HISTORY_CAPACITY, *, halt: bool = False, step_budget: Any = None
    ) -> tuple[State, Metrics]:
        """Run `count` updates, which may be traced. The history has `capacity` rows, of which the first are filled.

        Args:
            halt: stop after the first skipped update.
            step_budget: stop after the update in which `env_steps` reaches this: an int, or `to_step_words` of one.
        """
        state, history, _ = self.run_updates(state, count, capacity, halt, step_budget)
        return state, history

    @ignore_ambient_mesh
    def run_updates(
        self, state: State, count: Any, capacity: int = HISTORY_CAPACITY, halt: bool = False, step_budget: Any = None
    ) -> tuple[State, Metrics, Metrics]:
        """As `advance`, and also returns the history's first row."""
        is_traced = is_tracing(state)
        if not is_traced and step_budget is None and isinstance(count, int):
            limits = _get_device_limits(min(count, capacity))
        else:
            count = jnp.minimum(count, capacity) if isinstance(count, jax.Array) else np.int32(min(count, capacity))
            budget = _UNLIMITED_BUDGET if step_budget is None else step_budget
            limits = count, to_step_words(budget) if np.ndim(budget) == 0 else budget
        arguments = (*limits, capacity, halt)
        if is_traced:  # a cached buffer would become a constant of the caller's program
            return self._run_nested(state, *arguments)
        if (mesh := self.learner.estimator.mesh) is not None:
            state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
        sharding = state.key.sharding if mesh is None and getattr(state.key, "committed", False) else None
        is_cached = sharding in self._buffers
        buffer = self._buffers.pop(sharding) if is_cached else jax.device_put(self._allocate_buffer(), sharding)
        buffer, result = self._top_level_loop(buffer, state, *arguments)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(buffer)):  # a traced hyperparameter
            self._buffers[sharding] = buffer
        return result

    def _run_nested(self, state: State, *arguments: Any) -> tuple[State, Metrics, Metrics]:
        estimator, ambient = self.learner.estimator, jax.sharding.get_abstract_mesh()
        if estimator.mesh is None or ambient.empty:
            return self._nested_loop(estimator.allocate_buffer(), state, *arguments)[1]
        if ambient.size != estimator.mesh.size:
            raise ValueError(
                f"The agent has {estimator.mesh.size} devices, but is traced inside a mesh of {ambient.size}, and one "
                "program has one set of devices. Pass the mesh's devices as devices=, or call it outside jax.jit."
            )
        with jax.sharding.use_abstract_mesh(estimator.mesh.abstract_mesh):
            return self._nested_loop(estimator.allocate_buffer(), jax.reshard(state, jax.P()), *arguments)[1]

    def _update(
        self, buffer: TrajectoryBuffer, state: State, is_active: jax.Array
    ) -> tuple[TrajectoryBuffer, State, Metrics]:
        result = self.learner.update(buffer, state, derive_batch_key(state), is_active)
        return buffer and result.batch.buffer, result.state, result.metrics

    def _run_loop(
        self, buffer: TrajectoryBuffer, state: State, count: jax.Array, budget: jax.Array, capacity: int, halt: bool
    ) -> tuple[TrajectoryBuffer, tuple[State, Metrics, Metrics]]:
        estimator = self.learner.estimator
        check_state_structure(state, self.shapes)
        state = self.learner.to_master_weights(state)

        def train_run(buffer: TrajectoryBuffer, state: State, count: jax.Array, budget: jax.Array) -> tuple:
            def run_update(carry: _LoopCarry) -> _LoopCarry:
                index, is_active, buffer, state, history = carry
                buffer, state, metrics = self._jitted_update(buffer, state, is_active)
                history = jax.tree.map(lambda rows, row: rows.at[index].set(row), history, metrics)
                is_active = is_active & (index + 1 < count) & state.is_within_budget(budget) & ~(halt & metrics.skipped)
                return _LoopCarry(index + 1, is_active, buffer, state, history)

            history = self.learner.make_empty_metrics(capacity)
            carry = _LoopCarry(jnp.int32(0), (count > 0) & state.is_within_budget(budget), buffer, state, history)
            carry = jax.lax.while_loop(lambda carry: max_over_vmap(carry.is_active), run_update, carry)
            return carry.buffer, (carry.state, carry.history)

        train = functools.partial(
            vmap_sequentially, compiler.optimize_function(train_run), device_axis_name=estimator.layout.axis_name
        )
        buffer, (state, history) = estimator.map_over_devices(train)(buffer, state, count, budget)
        return buffer, (state, history, jax.tree.map(lambda rows: rows[0], history))


@functools.lru_cache(maxsize=16)
def _get_device_limits(count: int) -> tuple[Any, Any]:
    """Transferring these two values at every call would be a sixth of the fixed cost of `update`."""
    return jax.device_put((np.int32(count), _UNLIMITED_BUDGET))


def warn_about_skipped_updates(initial_state: State, metrics: Metrics) -> None:
    """Does nothing under a JAX transformation."""
    if isinstance(metrics.skipped, jax.core.Tracer) or not (skipped := np.asarray(metrics.skipped)).any():
        return
    index = int(skipped.argmax())
    first = jax.tree.map(lambda rows: np.asarray(rows)[index], metrics) if skipped.ndim else metrics
    warnings.warn(
        f"{skipped.sum()} of {skipped.size} updates were skipped and changed nothing. The first was update "
        f"{int(initial_state.update) + index + 1}, with a non-finite {first.non_finite_source}. "
        "`metrics.skipped` marks them all.",
        RuntimeWarning,
        stacklevel=3,
    )
