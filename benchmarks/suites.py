"""Gymnasium, the JAX suites and MinAtar, compared with PPO or PQN; and training throughput on Gymnasium.

`solve` trains reinforce_jax to completion, and the peer library until it reaches the last target or times out. Its
seconds include construction, compilation with no cache and training, and exclude imports and evaluations.
`rate` reports training steps per second. A suite or peer that is not installed is skipped.
"""

import dataclasses
import functools
import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium
import harness
import jax
import numpy as np
import suite_peers
from harness import is_installed
from suite_peers import Learner, ReportFn, count_evaluation_episodes

import reinforce_jax as rj
from reinforce_jax.environments import registry
from reinforce_jax.experiment.config.agent_factory import build_agent
from reinforce_jax.experiment.config.presets import resolve_config
from reinforce_jax.experiment.run_batch import select_batch_devices


class Task(NamedTuple):
    targets: tuple[float, ...]
    max_seconds: float
    evaluate_every: int  # steps
    peer: str | None = None  # the package to compare with
    updates_per_call: int = 1
    config: str = ""  # a file, instead of the preset


TASKS = {
    "gymnasium/CartPole-v1": Task((475,), 120, 2048, "stable_baselines3"),
    "gymnasium/LunarLander-v3": Task((200, 240), 600, 2**17, "stable_baselines3"),
    "navix/Navix-DoorKey-5x5-v0": Task((0.9,), 30, 2**15, "rejax", 10),
    "navix/Navix-DoorKey-8x8-v0": Task((0.9,), 300, 2**21, "rejax", 10),
    "xminigrid/MiniGrid-DoorKey-5x5": Task((0.9,), 30, 2**15, "rejax", 10),
    "xminigrid/MiniGrid-DoorKey-8x8": Task((0.9,), 300, 2**18, "rejax", 10),
    "pgx/2048": Task((10_000,), 600, 2**22, updates_per_call=10),
    "brax/hopper": Task((2000,), 600, 2**19, "rejax"),
    "craftax/Craftax-Classic-Symbolic-v1": Task((6,), 600, 2**19),
    "playground/CartpoleBalance": Task((900,), 600, 2**19),
    "Breakout-MinAtar": Task((104,), 600, 2**23, "rejax", 10, "configs/breakout.toml"),
    "SpaceInvaders-MinAtar": Task((163, 180), 600, 2**20, "rejax", 10, "configs/space_invaders.toml"),
    "Asterix-MinAtar": Task((50,), 600, 2**21, "rejax", 10, "configs/asterix.toml"),
    "Freeway-MinAtar": Task((65,), 600, 2**24, "rejax", 10, "configs/freeway.toml"),
    "Seaquest-MinAtar": Task((50,), 600, 2**21, "rejax", 10),
}


def build_learner(config: rj.Config, updates_per_call: int) -> Learner:
    """On Gymnasium, evaluation is greedy, as it is for Stable-Baselines3."""
    agent = build_agent(dataclasses.asdict(config), *config.environment(), select_batch_devices(config, 1))
    greedy = config.env.startswith("gymnasium/")

    def compute_mean_return(state: rj.State) -> float:
        key = jax.random.key(int(state.update))
        return agent.evaluate(state, key, count_evaluation_episodes(config.env), greedy).returns.mean()

    def train(seed: int, report: ReportFn) -> None:
        state = agent.init(jax.random.key(seed))
        for _ in range(config.num_updates // updates_per_call):
            state = agent.update(state)[0] if updates_per_call == 1 else agent.train(state, updates_per_call)[0]
            if not report(int(state.env_steps), functools.partial(compute_mean_return, state)):
                return

    train(0, lambda *_: False)
    return train


class RunResult(NamedTuple):
    seconds_to_target: list[float]
    last_return: float
    steps: int
    seconds: float


def measure_run(learner: Learner, seed: int, task: Task, setup_seconds: float, trains_to_completion: bool) -> RunResult:
    """`setup_seconds` is the construction time of `learner`, which is added to every seed."""
    seconds_to_target: dict[float, float] = {}
    start_time, last_evaluation_step, last_report = time.perf_counter() - setup_seconds, 0, None

    def record_evaluation(seconds: float, evaluate: Callable[[], float]) -> float:
        value = float(evaluate())
        for target in task.targets:
            if value >= target:
                seconds_to_target.setdefault(target, seconds)
        return value

    def report(steps: int, evaluate: Callable[[], float]) -> bool:
        nonlocal start_time, last_evaluation_step, last_report
        seconds = time.perf_counter() - start_time
        evaluate = functools.cache(evaluate)
        last_report = steps, seconds, evaluate
        if steps - last_evaluation_step >= task.evaluate_every and len(seconds_to_target) < len(task.targets):
            record_evaluation(seconds, evaluate)
            start_time, last_evaluation_step = time.perf_counter() - seconds, steps
        return seconds < task.max_seconds and (trains_to_completion or len(seconds_to_target) < len(task.targets))

    learner(seed, report)
    steps, seconds, evaluate = last_report
    last_return = record_evaluation(seconds, evaluate)
    return RunResult([seconds_to_target.get(target, math.inf) for target in task.targets], last_return, steps, seconds)


def get_learner_factories(name: str, selected: list[str]) -> dict[str, Callable[[], Learner]]:
    task = TASKS[name]
    config = resolve_config({}, harness.DOCS_DIRECTORY.parent / task.config) if task.config else rj.preset(name)
    factories = {"ours": functools.partial(build_learner, config, task.updates_per_call)} if "ours" in selected else {}
    if "peer" not in selected or not task.peer or not is_installed(task.peer):
        return factories
    importlib.import_module(task.peer)
    if name.endswith("MinAtar"):
        return factories | {"rejax's PQN": functools.partial(suite_peers.build_rejax_pqn, name)}
    if task.peer == "rejax":
        return factories | {"rejax's PPO": functools.partial(suite_peers.build_rejax_ppo, name)}
    import torch

    torch.set_num_threads(1)  # the fastest setting for a network this small
    torch.optim.Adam([torch.zeros(1)])  # its first use imports more
    factories["Stable-Baselines3's PPO"] = functools.partial(suite_peers.build_stable_baselines_ppo, name)
    if name == "gymnasium/CartPole-v1":
        factories["the same, untuned"] = functools.partial(suite_peers.build_stable_baselines_ppo, name, tuned=False)
    return factories


def measure_solving(names: list[str], arguments) -> Iterator[list]:
    def format_median_and_values(values, digits: int = 3) -> str:
        median, *each = ("never" if math.isinf(x) else f"{x:.{digits}g}" for x in (statistics.median(values), *values))
        return f"{median} ({', '.join(each)})" if len(each) > 1 else median

    for name in names:
        task = TASKS[name]._replace(max_seconds=arguments.seconds or TASKS[name].max_seconds)
        registry.list_environments(get_suite_name(name))  # imports it
        for label, factory in get_learner_factories(name, arguments.learners).items():
            jax.clear_caches()
            start_time = time.perf_counter()
            learner = factory()
            setup_seconds = time.perf_counter() - start_time
            seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
            runs = [measure_run(learner, seed, task, setup_seconds, label == "ours") for seed in seeds]
            seconds_to_target, returns, steps, seconds = zip(*runs, strict=True)
            times = zip(task.targets, map(format_median_and_values, zip(*seconds_to_target, strict=True)), strict=True)
            yield [
                name,
                label,
                len(runs),
                "; ".join(f"{target:,}: {text}" for target, text in times),
                format_median_and_values(returns, 5 if name == "pgx/2048" else 4 if name == "brax/hopper" else 3),
                harness.format_si(statistics.median(steps)),
                f"{statistics.median(seconds):.3g}",
                f"{setup_seconds:.1f}",
            ]


def make_random_action_runner(name: str, num_envs: int) -> Callable[[], int]:
    """Random actions, sampled beforehand, in Gymnasium's `SyncVectorEnv`."""
    envs = gymnasium.make_vec(name.partition("/")[2], num_envs, vectorization_mode="sync")
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(envs.single_action_space.n, size=(100, num_envs))

    def step() -> int:
        for row in actions:
            envs.step(row)
        return actions.size

    return step


def make_training_runner(name: str, size: int, warm_updates: int) -> Callable[[], int]:
    """Train for `warm_updates` first, because the earliest episodes are unusually short."""
    agent = rj.preset(name, episodes_per_update=size).agent()
    state, _ = agent.train(agent.init(jax.random.key(0)), warm_updates)

    def update() -> int:
        nonlocal state
        state, metrics = agent.update(state)
        return int(metrics.env_steps)

    return update


def measure_rates(names: list[str], arguments) -> Iterator[list]:
    quick = arguments.quick
    for name in (name for name in names if name.startswith("gymnasium/")):
        for size in sorted({rj.preset(name).episodes_per_update, *([] if quick else [32])}):
            implementations = {
                "ours": make_training_runner(name, size, 1 if quick else 20),
                "bare": make_random_action_runner(name, size),
            }
            if name == "gymnasium/CartPole-v1" and is_installed("torch") and not quick:
                import torch_loop

                implementations["torch"] = torch_loop.make_trainer(2000)
            timings = harness.time_interleaved(implementations, 1 if quick else 5, 0 if quick else 0.5)
            row = [name, size, timings["ours"]]
            for reference in timings.get("bare"), timings.get("torch"):
                row += [reference, timings["ours"].format_speedup(reference)] if reference else ["", ""]
            yield row


def get_suite_name(name: str) -> str:
    return name.rpartition("/")[0] or "gymnax"


def is_available(name: str) -> bool:
    return is_installed("Box2D") if "LunarLander" in name else registry.is_installed(get_suite_name(name))


def add_arguments(parser) -> None:
    parser.add_argument("--env", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    parser.add_argument("--learners", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    parser.add_argument("--seeds", type=int, default=3, help="default: 3")
    parser.add_argument("--first-seed", type=int, default=0, help="default: 0; tuning uses those from 1,000 on")
    parser.add_argument("--seconds", type=float, help="stop each run after this long, instead of the task's limit")


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, ["solve", "rate"], add_arguments)
    if arguments.quick:
        arguments.env, arguments.learners, arguments.seeds = ["gymnasium/CartPole-v1"], ["ours"], 1
    names = list(filter(is_available, arguments.env))
    if "solve" in arguments.parts:
        header = ["Task", "Learner", "Seeds", "Seconds to a return of", "Last return", "Steps", "Seconds", "Compiling"]
        harness.print_table(header, measure_solving(names, arguments))
    if "rate" in arguments.parts:
        header = ["Task", "Episodes per batch", "Ours", "Bare vector stepping", "Ratio", "PyTorch loop", "Ratio"]
        harness.print_table(header, measure_rates(names, arguments))
