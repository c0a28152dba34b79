"""Before a kernel is first used on a device, it runs a few steps beside XLA."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.compiler.passes import iterate_equations
from reinforce_jax.compiler.triton.kernel import LaneIndex
from reinforce_jax.core.returns import discounted_returns
from reinforce_jax.estimation.feedforward_gradient import compute_microbatch_gradient
from reinforce_jax.estimation.gradient import LossEvaluator, Objective
from reinforce_jax.estimation.triton import kernels
from reinforce_jax.networks.policy import Carry, PolicyVariables
from reinforce_jax.rollouts.buffer import StepData, TrajectoryBuffer, get_step_shapes
from reinforce_jax.rollouts.spec import RolloutSpec
from reinforce_jax.rollouts.triton_collector import TritonCollector
from reinforce_jax.utils.indexing import arange_int32, make_zeros, select_rows
from reinforce_jax.utils.prng import make_abstract_key

_STEP_COUNT = 4
_MAX_COMPARED_EPISODES = 256
_TOLERANCE = 0.05  # of the largest norm among the cases; TF32 products are right to about 0.001
_failures: dict[tuple[str, int], str | None] = {}  # by the kind of device and the program


def verify_rollout(spec: RolloutSpec) -> str | None:
    """Why the rollout and returns kernels failed, or None. Raises `UnsupportedProgramError` if there are none."""

    def run_steps(use_kernels: bool, weights: PolicyVariables, key: jax.Array) -> Any:
        kernel, run_episode, _ = TritonCollector(spec).prepare_kernel(weights, key, _STEP_COUNT)
        if use_kernels:
            buffers, _ = kernel.run(run_episode, stop_gradient=True)
        else:
            lanes = LaneIndex(arange_int32(kernel.lane_count), None, None)  # type: ignore[arg-type]
            buffers, _ = jax.vmap(run_episode, (0, None, None), 1)(lanes, make_zeros(kernel.buffers), ())
        mask = arange_int32(_STEP_COUNT)[:, None] < buffers.statistics.lengths
        steps = select_rows(mask, buffers.steps, make_zeros(get_step_shapes(spec.policy), *mask.shape))
        compute_returns = kernels.compute_returns if use_kernels else discounted_returns
        returns = compute_returns(steps.rewards, 0.5, mask, steps.rewards[0])
        return jax.tree.map(lambda x: x.swapaxes(0, 1)[:_MAX_COMPARED_EPISODES], (steps, buffers.statistics, returns))

    return _compare_with_xla("rollout", run_steps, spec.policy.shapes, make_abstract_key())


def verify_gradient(spec: RolloutSpec, make_objective: Callable[[jax.Array], Objective]) -> str | None:
    """The same for the gradient kernel. `make_objective` maps a positive number to an objective."""
    policy, episode_count = spec.policy, spec.layout.local_episode_count
    compared_count = min(episode_count, _MAX_COMPARED_EPISODES)

    def compute_sums(
        use_kernels: bool, weights: PolicyVariables, key: jax.Array, observations: list, targets: jax.Array
    ) -> Any:
        def sample_action(observation: list, key: jax.Array) -> Any:
            distribution = spec.apply_policy(weights, Carry([], []), observation).distribution
            return spec.select_sample(distribution, distribution.noise(key), [])

        samples = jax.vmap(sample_action)(observations, jax.random.split(key, targets.size))
        steps = StepData(observations, samples, targets.ravel(), None)
        buffer = TrajectoryBuffer(steps, [], None, targets, targets, targets, None)
        evaluator = LossEvaluator(make_objective(targets[0, 0] ** 2 + 1), policy, spec.layout, weights, buffer)
        episodes = arange_int32(episode_count)
        lengths = jnp.where(episodes < compared_count, _STEP_COUNT - episodes % _STEP_COUNT, 0)
        if use_kernels:
            sums = kernels.compute_gradient(evaluator, lengths)
        else:
            time, episode = jnp.indices((_STEP_COUNT, compared_count), jnp.int32).reshape(2, -1)
            trainable = policy.get_trainable(weights)
            sums = compute_microbatch_gradient(evaluator, trainable, time, episode, time < lengths[episode])
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(sums.gradient)] or [sums.entropy[None]])[None]

    observations = jax.eval_shape(lambda: make_zeros(get_step_shapes(policy).observations, _STEP_COUNT * episode_count))
    targets = jax.ShapeDtypeStruct((_STEP_COUNT, episode_count), jnp.float32)
    return _compare_with_xla("gradient", compute_sums, policy.shapes, make_abstract_key(), observations, targets)


def _compare_with_xla(name: str, function: Callable, *shapes: Any) -> str | None:
    """`function(use_kernels, *arguments)` gives arrays whose first axis holds independent cases."""
    reference = jax.make_jaxpr(lambda *args: function(False, *args))(*shapes)
    identity = (jax.local_devices()[0].device_kind, hash(str(reference)))
    if identity in _failures:
        return _failures[identity]
    programs = [jax.make_jaxpr(lambda *args: function(True, *args))(*shapes), reference]
    # Traced settings get random values, for which a loop in the environment might never end.
    has_tracers = any(isinstance(const, jax.core.Tracer) for const in reference.consts)
    has_inner_loop = sum(equation.primitive.name == "while" for equation in iterate_equations(reference)) > 1
    if (has_tracers and has_inner_loop) or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    try:
        with jax.core.eval_context():
            actual, expected = (jax.device_get(_run_on_random_inputs(program)) for program in programs)
        # Rounding now and then changes a sampled action.
        mismatches = np.any(list(map(_find_mismatches, actual, expected, strict=True)), 0)
        failure = "gave other results than XLA" if mismatches.sum() > len(mismatches) // 8 else None
    except Exception as error:
        failure = f"failed to compile or run ({type(error).__name__}: {str(error).strip()[-300:]})"
    if failure is not None:
        failure = f"the {name} kernel {failure}"
        message = f'reinforce_jax\'s compiler uses XLA, as {failure}. Pass implementation="xla" to skip this check.'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _failures.setdefault(identity, failure)


def _run_on_random_inputs(program: Any) -> list[jax.Array]:
    def draw_array(aval: Any) -> Any:
        generator = np.random.default_rng(aval.shape)  # equal for both programs, whatever the order of their constants
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0, dtype=aval.dtype), aval.shape)
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return generator.integers(aval.ndim == 0, 2, aval.shape).astype(aval.dtype)
        if aval.ndim < 2:
            return generator.uniform(0.25, 0.75, aval.shape).astype(aval.dtype)
        return generator.normal(0, min(*aval.shape, 64) ** -0.5 / 2, aval.shape).astype(aval.dtype)

    def run_program(traced: dict[int, Any], arguments: list) -> list[jax.Array]:
        consts = [traced.get(index, const) for index, const in enumerate(program.consts)]
        return jax.core.eval_jaxpr(program, consts, *arguments)

    traced = {i: draw_array(x.aval) for i, x in enumerate(program.consts) if isinstance(x, jax.core.Tracer)}
    return jax.jit(run_program)(traced, [draw_array(variable.aval) for variable in program.invars])


def _find_mismatches(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """By norms, since rounding may switch a single ReLU on or off."""
    actual, expected = (
        np.nan_to_num(x.astype(float), False, -1, 1, -1).reshape(len(x), -1) for x in (actual, expected)
    )
    errors, norms = np.linalg.norm([actual - expected, expected], axis=2)
    return errors > _TOLERANCE * norms.max() + 1e-6
