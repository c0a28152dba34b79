"""Compare the TSP preset with rl4co's POMO of equal size on 50 cities: episodes per second, time to the same gap."""

import json
import subprocess
import sys
import time
from pathlib import Path

import harness
import jax
import numpy as np
import optima
import routing

import reinforce_jax as rj

MIN_EVALUATION_INTERVAL = 40  # in updates; evaluations are not timed


def run_rl4co(python, seconds, cities):
    command = [python, Path(__file__).with_name("pomo_in_rl4co.py")]
    request = json.dumps([seconds, cities.tolist()])
    output = subprocess.run(command, input=request, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def compile_agent(config):
    """Return the agent, its initial state, and the seconds spent building and compiling it."""
    start_time = time.perf_counter()
    agent = config.agent()
    state = agent.init(jax.random.key(100))
    jax.block_until_ready(agent.train(state, 0))
    return agent, state, time.perf_counter() - start_time


def time_training(agent, state, updates=MIN_EVALUATION_INTERVAL):
    return harness.time_call(lambda: agent.train(state, updates)[0])


def main(arguments):
    task = routing.TASKS["tsp50"]
    cities = np.array(routing.generate_instances(task, arguments.instances)[1])[:, 0]
    lkh_returns = np.array([optima.solve_tsp_with_lkh(coordinates, task.effort) for coordinates in cities])
    rl4co_result = run_rl4co(arguments.python, arguments.seconds, cities)
    rows = [(f"rl4co, {batch}", rl4co_result["weights"], rate, "") for batch, rate in rl4co_result["rates"].items()]
    config = rj.preset(task.env, env_kwargs=task.env_kwargs)
    for variant in (config.replace(group_size=50, episodes_per_update=400), config):
        agent, state, compile_seconds = compile_agent(variant)
        seconds = np.median([time_training(agent, state)[1] for _ in range(3)])
        rate = MIN_EVALUATION_INTERVAL * variant.episodes_per_update / seconds
        name = f"ours, {variant.episodes_per_update // variant.group_size} × {variant.group_size}"
        rows.append((name, sum(leaf.size for leaf in jax.tree.leaves(state.params)), rate, f"{compile_seconds:.1f}"))
    fastest = max(rl4co_result["rates"].values())
    harness.print_table(
        ["Instances × starts", "Weights", "Episodes/s", "Over rl4co's best", "Compile (s)"],
        [(name, f"{size:,}", f"{rate:,.0f}", f"{rate / fastest:.1f}x", seconds) for name, size, rate, seconds in rows],
    )
    train_seconds, returns = 0.0, -np.inf
    while np.mean(returns) < np.mean(rl4co_result["returns"]) and train_seconds < arguments.seconds:
        state, seconds = time_training(agent, state, max(int(state.update) // 2, MIN_EVALUATION_INTERVAL))
        train_seconds += seconds
        returns = np.array([-solution.cost for solution in rj.solve((agent, state), cities)])
    rl4co_gap, gap = (
        routing.format_gap(np.array(values), lkh_returns) for values in (rl4co_result["returns"], returns)
    )
    print(f"rl4co after {arguments.seconds} s: {rl4co_gap}")
    print(f"Ours after {train_seconds:.1f} s, and {compile_seconds:.1f} s of compiling: {gap}")


def add_arguments(parser):
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has rl4co")
    parser.add_argument("--seconds", type=float, default=120, help="the training time of rl4co")
    parser.add_argument("--instances", type=int, default=50)


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, [], add_arguments)
    if arguments.quick:
        arguments.seconds, arguments.instances = 1, 2
    main(arguments)
