"""Train the routing and packing presets, and measure their gaps to the best solvers on fresh instances."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness
import jax
import numpy as np
import optima

import reinforce_jax as rj
from reinforce_jax.experiment.config.presets import read_settings


class Task(NamedTuple):
    env: str
    env_kwargs: dict[str, int]
    solver: str
    effort: int  # runs of LKH, or iterations of PyVRP
    warm_start_task: str = ""  # the task whose policy this one starts from


TASKS = {
    "tsp20": Task("jumanji/TSP-v1", {"num_cities": 20}, "LKH", 5),
    "tsp50": Task("jumanji/TSP-v1", {"num_cities": 50}, "LKH", 2),
    "tsp100": Task("jumanji/TSP-v1", {"num_cities": 100}, "LKH", 1, warm_start_task="tsp50"),
    "cvrp20": Task("jumanji/CVRP-v1", {"num_nodes": 20}, "PyVRP", 200),
    "cvrp50": Task("jumanji/CVRP-v1", {"num_nodes": 50}, "PyVRP", 300),
    "cvrp100": Task("jumanji/CVRP-v1", {"num_nodes": 100}, "PyVRP", 500),
    "knapsack50": Task("jumanji/Knapsack-v1", {"num_items": 50}, "exact", 1),
    "knapsack100": Task("jumanji/Knapsack-v1", {"num_items": 100}, "exact", 1),
}


def generate_instances(task, count):
    """Return the first `count` instances of a fixed sequence, as initial states and as solver arguments."""
    env, params = rj.make(task.env, **task.env_kwargs)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(2**31 - 1), np.arange(count))
    starts = jax.jit(jax.vmap(lambda key: env.reset(key, params)))(keys)
    state = jax.tree.map(lambda x: np.asarray(x, np.float64), starts[1])
    if "Knapsack" in task.env:
        return starts, list(zip(state.weights, state.values, state.remaining_budget, strict=True))
    fields = (state.coordinates, state.demands, state.capacity) if "CVRP" in task.env else (state.coordinates,)
    return starts, list(zip(*fields, strict=True))


def load_or_solve_references(name, count, directory, effort=None):
    """Return the reference solver's returns and its seconds per instance, which are cached in `directory`."""
    task = TASKS[name]
    effort = effort or task.effort
    if not (path := directory / f"{name}-{count}-{effort}.npz").exists():
        solve = {
            "LKH": lambda *instance: optima.solve_tsp_with_lkh(*instance, effort),
            "PyVRP": lambda *instance: optima.solve_cvrp_with_pyvrp(*instance, effort),
            "exact": optima.solve_knapsack_exactly,
        }[task.solver]
        instances, start_time = generate_instances(task, count)[1], time.perf_counter()
        returns = [solve(*instance) for instance in instances]
        np.savez(path, returns=returns, seconds=(time.perf_counter() - start_time) / count)
    with np.load(path) as cached:
        return cached["returns"], float(cached["seconds"])


def load_or_train_run(name, arguments):
    """Return the task's run and a description of its training. An existing run in `--keep` is reused."""
    task, directory = TASKS[name], arguments.keep / name
    if directory.exists():
        return rj.load_run(directory), "cached"
    settings = {"env": task.env, "env_kwargs": task.env_kwargs, "seed": arguments.seed}
    if task.warm_start_task:
        settings["init_from"] = str(load_or_train_run(task.warm_start_task, arguments)[0].directory)
    if arguments.config:
        settings |= read_settings(arguments.config)
    if arguments.updates:
        settings |= {"num_updates": arguments.updates, "schedule_updates": arguments.updates}
    if arguments.learning_rate:
        settings |= {"learning_rate": arguments.learning_rate}
    run = rj.train(rj.preset(**settings), directory)
    return run, f"{run.update:,} updates in {run.train_seconds:.0f} s, after {run.compile_seconds:.0f} s of compiling"


def evaluate_run(run, task, count):
    """Return the best returns over all first actions and symmetries, and the seconds per instance."""
    starts, instances = generate_instances(task, count)
    if "Knapsack" in task.env:
        agent, state = run.select()
        options = {"greedy": True, "best_of": task.env_kwargs["num_items"], "starts": starts, "multistart": True}
        evaluate = jax.jit(lambda: agent.evaluate(state, jax.random.key(0), count, **options).returns)
        compute_returns = evaluate.lower().compile()
    else:
        solver = rj.routing.Solver(run)
        solver.solve(rj.routing.Instance(*instances[0]))

        def compute_returns():
            return [-solver.solve(rj.routing.Instance(*instance)).cost for instance in instances]

    returns, seconds = harness.time_call(compute_returns)
    return np.asarray(returns, np.float64), seconds / count


def format_gap(returns, reference_returns):
    """Format the mean gap over instances, with its standard error."""
    gaps = 100 * (reference_returns - returns) / np.abs(reference_returns)
    return f"{gaps.mean():.3f}% ± {gaps.std(ddof=1) / len(gaps) ** 0.5:.3f}"


def measure_rows(arguments):
    for name in arguments.parts:
        task = TASKS[name]
        reference_returns, reference_seconds = load_or_solve_references(name, arguments.instances, arguments.keep)
        count = arguments.solved or arguments.instances
        if arguments.effort:
            training = f"none: {task.solver} × {arguments.effort}"
            returns, seconds = load_or_solve_references(name, count, arguments.keep, arguments.effort)
        else:
            run, training = load_or_train_run(arguments.policy or name, arguments)
            returns, seconds = evaluate_run(run, task, count)
        mean_cost = abs(reference_returns.mean())
        reference = f"{task.solver} × {task.effort}: {mean_cost:.4f} in {1000 * reference_seconds:.0f} ms"
        yield name, training, count, format_gap(returns, reference_returns[:count]), f"{1000 * seconds:.1f}", reference


def add_arguments(parser):
    parser.add_argument("--keep", type=Path, help="a directory for the runs and references, which later calls reuse")
    parser.add_argument("--instances", type=int, default=1000)
    parser.add_argument("--solved", type=int, help="solve only this many of the instances")
    parser.add_argument("--seed", type=int, default=100, help="the training seed; the presets were tuned on seed 0")
    parser.add_argument("--config", type=Path, help="a TOML file of settings on top of the preset")
    parser.add_argument("--updates", type=int, help="overrides the preset's num_updates")
    parser.add_argument("--learning-rate", type=float, help="overrides the preset's learning_rate")
    parser.add_argument("--policy", choices=TASKS, help="use this task's policy, to measure its generalisation")
    parser.add_argument("--effort", type=int, help="instead of a policy, try the reference solver with this effort")


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, TASKS, add_arguments, cache=True)
    if arguments.quick:
        arguments.parts, arguments.instances, arguments.updates = ["cvrp20"], 2, 2
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments.keep = arguments.keep or Path(temporary_directory)
        arguments.keep.mkdir(parents=True, exist_ok=True)
        harness.print_table(
            ["Task", "Training", "Instances", "Gap", "ms per instance", "Reference"], measure_rows(arguments)
        )
