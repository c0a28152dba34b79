"""The gain of each CPU pass and rewrite rule: training throughput with it, divided by throughput without it.

Each run trains a preset from an untrained policy at the preset's learning rate. Runs with and without the pass are
interleaved and timed in CPU seconds, compilation apart. A pass is skipped on a preset that it does not change.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import numpy as np

import reinforce_jax as rj
from reinforce_jax.compiler import passes, pipelines
from reinforce_jax.compiler.cpu import kernel_outlining, patterns, sparse_convolution, sparse_matmul

PIPELINE_PASSES = {
    function.__name__: function
    for function in (
        passes.inline_calls,
        passes.eliminate_dead_code,
        passes.hoist_loop_invariants,
        kernel_outlining.outline_kernels,
    )
}
SPARSE_REWRITES = {"sparse_matmul": sparse_matmul, "sparse_convolution": sparse_convolution}
# Presets on which these passes have gained at least 1.15x.
WITNESSES = {
    "CartPole-v1": ["skinny_matmul", "outline_kernels", "scan_to_while", "cumsum", "scatter"],
    "UmbrellaChain-bsuite": ["threefry"],
    "Breakout-MinAtar": ["sparse_matmul", "hoist_loop_invariants"],
    "Asterix-MinAtar": ["sparse_convolution", "unfused_reshape"],
}
PRESETS = (
    "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "Catch-bsuite", "MemoryChain-bsuite", "MetaMaze-misc",
    "Snake-misc", "Breakout-MinAtar", "Asterix-MinAtar", "SpaceInvaders-MinAtar", "Freeway-MinAtar", "Seaquest-MinAtar",
)  # fmt: skip


@contextlib.contextmanager
def intercept_passes(disabled: str | None) -> Iterator[set[str]]:
    """Turn off the pass or rule named `disabled`, and yield the names of those that change a program."""
    fired: set[str] = set()

    def run_rewrite(name: str, rewrite: Callable, *args: object) -> Callable | None:
        replacement = None if name == disabled else rewrite(*args)
        if replacement is not None:
            fired.add(name)
        return replacement

    def run_pass(function: Callable, jaxpr: passes.Jaxpr) -> passes.Jaxpr:
        result = jaxpr if function.__name__ == disabled else function(jaxpr)
        before, after = ([eqn.primitive for eqn in passes.iterate_equations(x)] for x in (jaxpr, result))
        if function in PIPELINE_PASSES.values() and before != after:
            fired.add(function.__name__)
        return result

    apply_rule = patterns.Rule.apply
    patches = [
        (patterns.Rule, "apply", lambda rule, eqn: run_rewrite(rule.name, apply_rule, rule, eqn)),
        (pipelines, "CPU", [functools.partial(run_pass, function) for function in pipelines.CPU]),
    ]
    for name, module in SPARSE_REWRITES.items():
        rewrite = getattr(module, f"rewrite_{name}")
        patches.append((module, f"rewrite_{name}", functools.partial(run_rewrite, name, rewrite)))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield fired


def compile_agent(config: rj.Config, state: rj.State, disabled: str | None) -> tuple[rj.Agent, set[str], float]:
    """An agent compiled without the pass `disabled`, the passes that fired, and the CPU seconds that compiling took."""
    agent, start_time = config.agent(), time.process_time()
    with intercept_passes(disabled) as fired:
        jax.block_until_ready(agent.train(state, 1))
    return agent, fired, time.process_time() - start_time


def select_update_count(agent: rj.Agent, state: rj.State, max_updates: int, seconds: float) -> int:
    """`max_updates`, or fewer if those take more than `seconds`."""
    update_count, start_time = 0, time.process_time()
    while update_count < max_updates and time.process_time() - start_time < seconds:
        state, _ = jax.block_until_ready(agent.update(state))
        update_count += 1
    return update_count


def measure_throughput(agent: rj.Agent, states: list[rj.State], update_count: int, min_seconds: float) -> float:
    """Steps per CPU second. Runs from `states` follow each other until `min_seconds` have passed."""
    step_count, start_time = 0, time.process_time()
    for state in itertools.cycle(states):
        step_count += np.sum(jax.device_get(agent.train(state, update_count)[1].env_steps), dtype=np.int64)
        if (elapsed := time.process_time() - start_time) >= min_seconds:
            break
    return step_count / elapsed


def benchmark_preset(preset: str, names: list[str] | None, seconds: float, repeats: int) -> None:
    config = rj.preset(preset)
    initialize = config.agent().init
    states = [initialize(jax.random.key(seed)) for seed in range(4 * repeats)]
    reference, fired, reference_seconds = compile_agent(config, states[0], None)
    update_count = select_update_count(reference, states[0], config.num_updates, seconds)
    measure_throughput(reference, states, update_count, 0)  # compiles the slicing of the history
    for name in names or sorted(fired):
        if name not in fired:
            print(f"| {preset} | {name} | does not fire | | | |", flush=True)
            continue
        agent, _, compile_seconds = compile_agent(config, states[0], name)
        gains = [
            measure_throughput(reference, states[index::repeats], update_count, seconds / 2)
            / measure_throughput(agent, states[index::repeats], update_count, seconds / 2)
            for index in range(repeats)
        ]
        print(
            f"| {preset} | {name} | {statistics.median(gains):.2f}x | {min(gains):.2f} to {max(gains):.2f} "
            f"| {update_count} of {config.num_updates} | {reference_seconds:.1f} s, {compile_seconds:.1f} s |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=PRESETS, help="environments whose presets are trained")
    parser.add_argument("--passes", nargs="+", help="default: every pass and rule that fires")
    parser.add_argument("--witnesses", action="store_true", help="measure each pass only where it is known to gain")
    parser.add_argument("--seconds", type=float, default=5, help="CPU time limit of a run; inf for whole runs")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of runs, each pair from other seeds")
    parser.add_argument("--quick", action="store_true", help="one pass on one preset, to check that the script runs")
    arguments = parser.parse_args()
    cases = WITNESSES if arguments.witnesses else dict.fromkeys(arguments.presets, arguments.passes)
    if arguments.quick:
        cases, arguments.seconds, arguments.repeats = {"CartPole-v1": ["outline_kernels"]}, 0.05, 1
    rj.configure(cache=False)
    print("| Preset | Pass | Gain | Range | Updates | Compilation with, without |", "| --- " * 6 + "|", sep="\n")
    for preset, names in cases.items():
        benchmark_preset(preset, names, arguments.seconds, arguments.repeats)


if __name__ == "__main__":
    main()
