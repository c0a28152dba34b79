"""Train each preset on seeds that no tuning used, and write its row of the table in docs/scores.md."""

import multiprocessing
import re
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optima

import reinforce_jax as rj
from reinforce_jax.experiment.config.preset_tables import load_preset_tables
from reinforce_jax.experiment.config.presets import read_settings
from reinforce_jax.experiment.reports.statistics import summarize_returns

EVALUATION_EPISODES = 1000
HEADER = [
    "Environment",
    "Median seed",
    "Worst seed",
    "Mean, 95% interval",
    "Seeds",
    "Steps",
    "Seconds",
    "Random",
    "Reference",
    "Hardware",
]
# The PPO figures are those of gymnax's table of baselines.
REFERENCES = {
    "CartPole-v1": "solved at 475",
    "Acrobot-v1": "PPO −80",
    "Pendulum-v1": "PPO −130",
    "MountainCarContinuous-v0": "PPO 92",
    "MountainCar-v0": "PPO −118",
    "Catch-bsuite": "optimum 1",
    "FourRooms-misc": "optimum 1",
    "DiscountingChain-bsuite": "optimum 1.1",
    "MemoryChain-bsuite": "optimum 1; 0 without memory",
    "DeepSea-bsuite": "optimum 0.99",
}
# The exact solver, the heuristic, its name, and a function from an observation to their arguments.
SOLVERS = {
    "jumanji/Knapsack-v1": (
        optima.solve_knapsack_exactly,
        optima.solve_knapsack_greedily,
        "value per weight",
        lambda observation: (observation.weights, observation.values, 12.5),
    ),
    "jumanji/TSP-v1": (
        optima.solve_tsp_exactly,
        optima.solve_tsp_greedily,
        "nearest neighbour",
        lambda observation: (observation.coordinates,),
    ),
}
TUNED_ENVIRONMENTS = [
    name
    for name, settings in load_preset_tables()["environments"].items()
    if "num_updates" in settings and ("/" not in name or name.startswith("jumanji/"))  # suites.py has the others
]


def evaluate_fixed_policy(config, policy, key, episodes):
    network = (lambda *_: jnp.zeros(()), policy)
    agent = rj.reinforce(*config.environment(), network=network, max_steps=config.max_steps or None)
    return agent.evaluate(agent.init(key), key, episodes).returns.mean()


def evaluate_random_policy(config, key, episodes):
    """Uniform actions at every step, among those that a mask allows."""
    env, params = config.environment()
    space = env.action_space(params)

    class Uniform:
        def sample(self, seed):
            return space.sample(seed)

        log_prob = None

    def policy(_, observation):
        return jnp.zeros(space.n) if hasattr(space, "n") else Uniform()

    return evaluate_fixed_policy(config, policy, key, episodes)


def describe_optimality_gaps(name, agent, state, key, episodes, returns):
    """Compare the policy, its best of 64 samples and the heuristic with the optimum, on the same instances."""
    exact, heuristic, heuristic_name, get_arguments = SOLVERS[name]
    first_observations = jax.tree.map(
        lambda steps: np.asarray(steps[0], float), agent.play(state, key, episodes).observations
    )
    instances = [get_arguments(rj.select_run(first_observations, index)) for index in range(episodes)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        best = np.mean(pool.starmap(exact, instances))
    sampled = agent.evaluate(state, key, episodes, best_of=64).returns.mean()
    others = {"ours": returns, "best of 64": sampled, heuristic_name: np.mean([heuristic(*x) for x in instances])}
    descriptions = (f"{label} {(best - value) / abs(best):.3%}" for label, value in others.items())
    return f"optimum {best:.5g}; gaps: {', '.join(descriptions)}"


def train_run(config):
    run = harness.train_in_temporary_directory(config)
    assert not run.failures, run.failures
    return run


def measure_scores(name, arguments):
    config = rj.preset(name, **({"num_updates": 2} if arguments.quick else {}), **arguments.settings)
    episodes, key = 10 if arguments.quick else EVALUATION_EPISODES, jax.random.key(2**20)
    agent, results, states, seconds = config.agent(), [], [], []
    for seed in range(arguments.seeds):  # sequentially, to time each run separately
        run = train_run(config.replace(seed=seed))
        states.append(run.select()[1])
        results.append(agent.evaluate(states[-1], key, episodes, config.eval_greedy).returns)
        seconds.append(run.train_seconds)
    summary = summarize_returns(np.array(results, float))
    means = summary["seed_returns"]
    reference = REFERENCES.get(name, "")
    if (
        name == "UmbrellaChain-bsuite"
    ):  # its rewards are mostly noise, so evaluate the optimal policy on the same episodes
        best = evaluate_fixed_policy(config, lambda _, obs: jnp.array([1, -1]) * (50 - 100 * obs[0]), key, episodes)
        reference = f"optimum {best:.4g} on these episodes"
    if name in SOLVERS:
        median_seed = np.argsort(means)[(len(means) - 1) // 2]
        reference = describe_optimality_gaps(name, agent, states[median_seed], key, episodes, means[median_seed])
    return [
        name + " (greedy)" * config.eval_greedy,
        f"{np.median(means):.5g}",
        f"{min(means):.5g}",
        "{:.5g} [{:.5g}, {:.5g}]".format(summary["mean_return"], *summary["interval"]),
        len(means),
        harness.format_si(np.median([state.env_steps for state in states])),
        f"{np.median(seconds):.3g}",
        f"{evaluate_random_policy(config, key, episodes):.4g}",
        reference,
        harness.describe_hardware(),
    ]


def write_row(path: Path, cells):
    """Insert a row into the page's table, replacing the one for the same environment and hardware."""
    head = harness.format_row(HEADER) + "\n" + harness.format_row(["---"] * len(HEADER)) + "\n"
    before, _, after = (path.read_text("utf-8") if path.exists() else "").partition(head)
    old_rows = re.match(r"(\|.*\n)*", after).group()
    rows = {
        (row[0].split()[0], row[-1]): row
        for row in [*(line[2:-2].split(" | ") for line in old_rows.splitlines()), cells]
    }
    ordered = sorted(rows.items(), key=lambda item: (TUNED_ENVIRONMENTS.index(item[0][0]), item[0][1]))
    path.write_text(
        before + head + "".join(harness.format_row(row) + "\n" for _, row in ordered) + after[len(old_rows) :], "utf-8"
    )


def compare_baselines(arguments):
    """Knapsack with each baseline, on the same number of episodes."""
    updates = 2 if arguments.quick else 200
    config = rj.preset("jumanji/Knapsack-v1", num_seeds=arguments.seeds, num_updates=updates, schedule_updates=updates)
    for label, settings in {
        "shared-start leave-one-out": {},
        "value head": {"baseline": "value_head"},
        "none": {"baseline": "none"},
    }.items():
        run = train_run(config.replace(**settings))
        report = run.evaluate(10 if arguments.quick else EVALUATION_EPISODES)
        interval = "{:.5g} [{:.5g}, {:.5g}]".format(report["mean_return"], *report["interval"])
        yield label, interval, harness.format_si(run.states.env_steps.mean())


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, default=5, help="seeds 0, 1, ...; tuning uses those from 1,000 on")
    parser.add_argument(
        "--out", type=Path, default=harness.DOCS_DIRECTORY / "scores.md", help="the page that holds the table"
    )
    parser.add_argument("--config", type=Path, help="a TOML file of settings on top of the presets")


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(
        __doc__, [*TUNED_ENVIRONMENTS, "knapsack-baselines"], add_arguments, cache=True
    )
    arguments.settings = read_settings(arguments.config) if arguments.config else {}
    if arguments.quick:
        arguments.seeds, arguments.parts = 1, ["CartPole-v1", "jumanji/Knapsack-v1"]

    def measure_rows():
        for name in (part for part in arguments.parts if part in TUNED_ENVIRONMENTS):
            yield (cells := measure_scores(name, arguments))
            if not arguments.quick:
                write_row(arguments.out, cells)

    harness.print_table(HEADER, measure_rows())
    if "knapsack-baselines" in arguments.parts:
        harness.print_table(["Baseline", "Greedy return, 95% interval", "Steps"], compare_baselines(arguments))
