"""On a GPU: check the kernels against XLA, and then measure each target. It ends within eight minutes.

Each row is a process. Rows compile at the same time and are then timed one at a time, except those that count their
compiling, which run alone. A row that is still running at the deadline is reported as such.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
import traceback
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import harness  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
import optima  # noqa: E402
import throughput  # noqa: E402
import time_to_solve  # noqa: E402
from reference_implementations import FeedForwardPolicy, GRUPolicy, build_windowed  # noqa: E402

import reinforce_jax as rj  # noqa: E402

TIMEOUT_SECONDS = 470
TSP_SECONDS = 300


class Workload(NamedTuple):
    env: str
    episode_count: int
    target: float
    kind: str = "full length"


WORKLOADS = [
    *(
        Workload(env, count, 5 if count > 4096 else 10)
        for env in ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")
        for count in (32, 4096, 65536)
    ),
    *(Workload("CartPole-v1", count, 2, "untrained") for count in (4096, 65536)),
    Workload("Breakout-MinAtar", 4096, 2, "whole run"),
    Workload("CartPole-v1", 4096, 2, "GRU"),
]


def check_kernels(name):
    """One update under each implementation, from one state. Full precision keeps the sampled actions the same."""
    with jax.default_matmul_precision("highest"):
        settings = {"optimizer": optax.sgd(1.0), "episodes_per_update": 256, "max_steps": 50}
        agents = [rj.reinforce(*rj.make(name), implementation=x, **settings) for x in ("triton", "xla")]
        state = agents[0].init(jax.random.key(0))
        (actual, actual_metrics), (expected, expected_metrics) = (agent.update(state) for agent in agents)
    error = optax.tree.norm(optax.tree.sub(actual.params, expected.params)) / expected_metrics.grad_norm
    has_kernels = getattr(agents[0].estimator.backend, "has_gradient_kernel", False)
    is_correct = has_kernels and error < 0.02 and abs(actual_metrics.env_steps / expected_metrics.env_steps - 1) < 0.01
    return (
        name,
        f"{actual_metrics.env_steps} / {expected_metrics.env_steps}",
        f"{error:.1e}",
        "yes" if is_correct else "NO",
    )


def make_implementations(workload):
    env, params = harness.make_environment(workload.env, workload.env == "CartPole-v1" and workload.kind != "untrained")
    is_discrete = hasattr(env.action_space(params), "n")
    learning_rate, update_count = harness.NEGLIGIBLE_LEARNING_RATE, 8
    network = GRUPolicy(2) if workload.kind == "GRU" else FeedForwardPolicy(env.num_actions, (64, 64), jax.nn.tanh)
    if workload.kind == "whole run":
        network, learning_rate, update_count = FeedForwardPolicy(env.num_actions), 3e-3, 40
    carry, train = build_windowed(env, params, workload.episode_count, 2 * update_count, learning_rate, network)
    implementations = {"window": lambda: train(carry)[1]}
    network = network if is_discrete else throughput.GaussianPolicy(env.num_actions, (64, 64), jax.nn.tanh)
    settings = {"optimizer": optax.adam(learning_rate), "baseline": None, "episodes_per_update": workload.episode_count}
    for implementation in (None, "triton")[: 1 if workload.kind in ("whole run", "GRU") else 2]:
        agent = rj.reinforce(env, params, network=network, implementation=implementation, **settings)
        implementations[f"{implementation or 'default'} {agent.implementation}"] = throughput.make_agent_runner(
            agent, update_count, carry.params
        )
    return implementations


def measure_throughput(workload, barrier, lock):
    try:
        implementations = make_implementations(workload)
        jax.block_until_ready([run() for run in implementations.values()])
    finally:
        barrier.wait()
    with lock:
        timings = harness.time_interleaved(implementations, 3, seconds=0.1)
    window, (name, default), *requested = timings.pop("window"), *timings.items()
    cells = [
        f"{default} on {name.split()[1]}, {default.format_speedup(window)}",
        *(f"{x}, {x.format_speedup(window)}" for _, x in requested),
    ]
    title = f"{workload.env}, {workload.kind}, {workload.episode_count:,}"
    return title, window, *[*cells, ""][:2], f"{workload.target}x"


def measure_seeds(label, seed_count):
    """Seconds, compiling included and evaluating left out, until the median seed scores 475 on CartPole."""
    if label == "rejax PPO":
        learner = time_to_solve.build_rejax_learners("CartPole-v1")[label]
    start_time = time.perf_counter()
    if label == "reinforce_jax":
        agent = rj.reinforce(*rj.make("CartPole-v1"))
        learner = time_to_solve.Learner(
            agent.init,
            lambda state: agent.train(state, 10)[0],
            lambda *args: agent.evaluate(*args, 32).returns.mean(),
            None,
            100,
        )
    init, train, evaluate = (jax.jit(jax.vmap(function)) for function in learner[:3])
    keys, seconds = jax.random.split(jax.random.key(0), seed_count), 0.0
    states = init(keys)
    for _ in range(learner.interval_count):
        states = jax.block_until_ready(train(states))
        seconds += time.perf_counter() - start_time
        if np.median(evaluate(states, keys)) >= 475:
            return label, seed_count, f"{seconds:.1f}"
        start_time = time.perf_counter()
    return label, seed_count, f"not in {seconds:.1f}"


def measure_tsp(instances, optimal_returns, seconds, overrides):
    start_time = time.perf_counter()
    config = rj.preset("jumanji/TSP-v1", env_kwargs={"num_cities": len(instances[0])}, **overrides)
    with tempfile.TemporaryDirectory() as directory:
        run = rj.train(config, directory, callback=lambda *_: time.perf_counter() - start_time > seconds)
        elapsed, solver = time.perf_counter() - start_time, rj.routing.Solver(run)
        costs = np.array([solver.solve(rj.routing.Instance(points)).cost for points in instances])
    return (
        f"TSP {len(instances[0])}",
        f"{elapsed:.0f}",
        run.update,
        f"{np.mean(-costs / optimal_returns - 1):.3%}",
        "0.1% in 300 s",
    )


def run_rows(header, functions, deadline):
    """Print a table with a row for each of `functions`, which all run at once."""

    def wait_for_row(result):
        try:
            return result.get(max(deadline - time.monotonic(), 0))
        except multiprocessing.TimeoutError:
            return ["not finished at the deadline"]
        except Exception as error:
            traceback.print_exception(error)
            return [f"failed with {type(error).__name__}"]

    with multiprocessing.get_context("spawn").Pool(len(functions)) as pool:
        rows = [wait_for_row(result) for result in [pool.apply_async(function) for function in functions]]
    harness.print_table(header, rows)
    return rows


def main(parts, is_quick):
    deadline, partial = time.monotonic() + TIMEOUT_SECONDS, functools.partial
    names = ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Catch-bsuite", "FourRooms-misc"][: 1 if is_quick else None]
    if "check" in parts:
        header = ["Environment", "Steps, kernels / XLA", "Relative error of the gradient", "Correct"]
        if any(
            row[-1] != "yes" for row in run_rows(header, [partial(check_kernels, name) for name in names], deadline)
        ):
            raise SystemExit("The kernels differ from XLA, so nothing was timed.")
    if "throughput" in parts:
        workloads = [Workload("CartPole-v1", 2, 2, "untrained")] if is_quick else WORKLOADS
        with multiprocessing.get_context("spawn").Manager() as manager:
            shared = manager.Barrier(len(workloads)), manager.Lock()
            header = ["Work", "Window, steps/s", "Default", 'implementation="triton"', "Target"]
            run_rows(header, [partial(measure_throughput, workload, *shared) for workload in workloads], deadline)
    if "seeds" in parts:
        for label in ["reinforce_jax", "rejax PPO"][: 2 if harness.is_installed("rejax") else 1]:
            header = ["Learner", "Seeds", "Seconds to 475; the target is a fifth of PPO's"]
            run_rows(header, [partial(measure_seeds, label, 2 if is_quick else 1024)], deadline)
    if "tsp" in parts:
        instances = np.random.default_rng(0).random((2, 8, 2) if is_quick else (100, 50, 2))
        with multiprocessing.get_context("spawn").Pool() as pool:
            optimal_returns = np.array(pool.map(optima.solve_tsp_exactly, instances))
        seconds = min(TSP_SECONDS, deadline - time.monotonic() - 30)
        overrides = {"num_updates": 2, "episodes_per_update": 16} if is_quick else {"episodes_per_update": 1024}
        header = ["Task", "Seconds", "Updates", "Gap to the optimum", "Target"]
        run_rows(header, [partial(measure_tsp, instances, optimal_returns, seconds, overrides)], deadline)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    all_parts = ["check", "throughput", "seeds", "tsp"]
    parser.add_argument("parts", nargs="*", choices=all_parts, help="default: all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; without a GPU, set TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    print(f"{harness.describe_platform()}\n", flush=True)
    main(arguments.parts or all_parts, arguments.quick)
