"""A JAX function of one lane as one kernel over all lanes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from reinforce_jax.compiler.passes import iterate_equations
from reinforce_jax.compiler.triton import launch
from reinforce_jax.compiler.triton.arrays import Uniform, make_array
from reinforce_jax.compiler.triton.builder import INT, Builder, Tensor, UnsupportedProgramError
from reinforce_jax.compiler.triton.translator import Output, translate_jaxpr
from reinforce_jax.utils.jax_internals import dce_jaxpr
from reinforce_jax.utils.jaxpr_analysis import trace_function

_HEADER = (
    "run = (tl.program_id(0) // block_count).to(tl.int64)",
    "position = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)",
    "lane = position % lane_count",
    "workers = tl.full([BLOCK], worker_count, tl.int32)",
    "is_valid = position // lane_count < workers",
    f"worker = tl.where(is_valid, position // lane_count, {2**30})",
)


class LaneIndex(NamedTuple):
    """Each lane has `worker_count` workers that may share its work. In a block's padding, `worker` is 2³⁰."""

    lane: jax.Array
    worker: jax.Array
    worker_count: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """How to run a function `(LaneIndex, buffers, sums) -> (buffers, sums)`, which reads only what it closes over.

    Attributes:
        select_config: maps `lane_count`, times the number of runs under `vmap`, to the launch's sizes.
        buffers: a pytree of shapes `[rows, ...]`. The function overwrites whole rows, with `dynamic_update_slice` and
            in range. They come back as `[rows, lane_count, ...]`, undefined where it wrote nothing.
        sums: a pytree of float32 shapes. The function gets zeros and adds to each in one equation, whose term must be
            0 in lanes whose loop has ended. They come back summed over lanes and workers.
    """

    name: str
    lane_count: int
    select_config: Callable[[int], launch.LaunchConfig]
    buffers: Any = ()
    sums: Any = ()

    def run(self, function: Callable[[LaneIndex, Any, Any], tuple[Any, Any]], stop_gradient: bool = False) -> Any:
        """`(buffers, sums)` after `function`. Raises `UnsupportedProgramError` if a kernel cannot express it."""
        index: Any = jax.ShapeDtypeStruct((), jnp.int32)
        traced, structure = trace_function(function, LaneIndex(index, index, index), self.buffers, self.sums)
        if names := [equation.primitive.name for equation in iterate_equations(traced) if equation.effects]:
            raise UnsupportedProgramError(f"the primitive {names[-1]} has a side effect")
        jaxpr = dce_jaxpr(traced.with_consts([]), True, instantiate=True)[0]
        consts = [
            jax.lax.stop_gradient(x) if stop_gradient and isinstance(x, jax.core.Tracer) else x for x in traced.consts
        ]
        buffers = [f"b{number}" for number in range(len(jax.tree.leaves(self.buffers)))]
        sums = {f"a{number}": leaf.size for number, leaf in enumerate(jax.tree.leaves(self.sums))}
        indices = [make_array(Tensor(name, INT)) for name in ("lane", "worker", "workers")]
        # Sums need most of the registers, so with those, biases are read from the cache at every step.
        builder = Builder(_allows_tf32(jaxpr), reloads_vectors=bool(sums))
        translate_jaxpr(builder, jaxpr, [*map(Uniform, consts), *indices, *map(Output, [*buffers, *sums])])

        pointers = [*builder.pointers.values(), *buffers]
        integers = [*(f"{name}_stride" for name in pointers), *(f"n{i}" for i in range(len(builder.integers)))]
        parameters = [*builder.pointers.values(), *integers, "lane_count, worker_count, block_count", *buffers, *sums]
        lines = [f"def {self.name}({', '.join(parameters)}, BLOCK: tl.constexpr):", *_HEADER]
        lines += [f"{name} += run * {name}_stride" for name in pointers]
        lines += [f"{name} += tl.program_id(0).to(tl.int64) * {size}" for name, size in sums.items()]
        inputs = [jax.random.key_data(x.array) if x.is_key else jnp.asarray(x.array) for x in builder.pointers]
        launch_runs = self._make_launcher("\n    ".join(lines + builder.get_lines()), builder.integers)
        return structure.unflatten(result[0] for result in launch_runs([array[None] for array in inputs]))

    def _make_launcher(self, source: str, integers: list[int]) -> Callable[[list[jax.Array]], list[jax.Array]]:
        """Every array has a leading axis of runs, which is part of the grid. In a shared input its size is 1."""

        @custom_vmap
        def launch_runs(inputs: list[jax.Array]) -> list[jax.Array]:
            runs = max(map(len, inputs), default=1)
            config = self.select_config(runs * self.lane_count)
            config = config._replace(block_size=256) if launch.is_interpreted() else config  # it pays by the operation
            blocks = -(-self.lane_count * config.worker_count // config.block_size)
            buffers = [
                x.update(shape=(runs, len(x), self.lane_count, *x.shape[1:])) for x in jax.tree.leaves(self.buffers)
            ]
            sums = [x.update(shape=(runs, blocks, *x.shape)) for x in jax.tree.leaves(self.sums)]
            strides = [x.size // runs if len(x) > 1 else 0 for x in (*inputs, *buffers)]
            scalars = [*strides, *integers, self.lane_count, config.worker_count, blocks]
            outputs = launch.launch_kernel(source, inputs, scalars, buffers + sums, runs * blocks, config)
            return [*outputs[: len(buffers)], *(partial_sums.sum(1) for partial_sums in outputs[len(buffers) :])]

        @launch_runs.def_vmap
        def launch_batch(size: int, in_batched: list, inputs: list[jax.Array]) -> tuple[list[jax.Array], list[bool]]:
            inputs = [x if is_batched else x[None] for x, is_batched in zip(inputs, in_batched[0], strict=True)]
            shape = (size, max(x.shape[1] for x in inputs))
            inputs = [x if x.shape[:2] == (1, 1) else jnp.broadcast_to(x, shape + x.shape[2:]) for x in inputs]
            outputs = [x.reshape(shape + x.shape[1:]) for x in launch_runs([jax.lax.collapse(x, 0, 2) for x in inputs])]
            return outputs, [True] * len(outputs)

        return launch_runs


def _allows_tf32(jaxpr: Any) -> bool:
    """Whether XLA would round every product to TF32 on the same device. Under the default, a CPU does not."""
    levels = [jax.lax.Precision.HIGH, *[None, jax.lax.Precision.DEFAULT] * (not launch.is_interpreted())]
    precisions = [eqn.params["precision"] for eqn in iterate_equations(jaxpr) if eqn.primitive.name == "dot_general"]
    return bool(precisions) and all(
        precision in (*levels, *zip(levels, levels, strict=True)) for precision in precisions
    )
