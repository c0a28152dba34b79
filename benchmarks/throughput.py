"""Steps per second of complete training updates, compared with the reference implementations. Padding is excluded."""

import functools
from typing import NamedTuple

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import NEGLIGIBLE_LEARNING_RATE, make_environment, print_table, time_interleaved
from reference_implementations import FeedForwardPolicy, build_padded, build_windowed

import reinforce_jax as rj


class Case(NamedTuple):
    env: str
    episodes: int
    full_length: bool = False
    width: int = 128

    def __str__(self):
        kind = "full length" if self.full_length else "untrained"
        suffix = "" if self.width == 128 else f", width {self.width}"
        return f"{self.env.partition('-')[0]}, {kind}, {self.episodes:,}{suffix}"


class GaussianPolicy(FeedForwardPolicy):
    def __call__(self, observation):
        return rj.Gaussian(super().__call__(observation), 0.0)


def build_agent(case):
    env, params = make_environment(case.env, case.full_length)
    policy_class = FeedForwardPolicy if hasattr(env.action_space(params), "n") else GaussianPolicy
    network, optimizer = policy_class(env.num_actions, (case.width,)), optax.adam(NEGLIGIBLE_LEARNING_RATE)
    return rj.reinforce(
        env, params, network=network, optimizer=optimizer, baseline=None, episodes_per_update=case.episodes
    )


def make_agent_runner(agent, update_count, params=None):
    state = agent.init(jax.random.key(0))
    state = state if params is None else state.replace(params=params)
    return lambda: agent.train(state, update_count)[1].env_steps


def build_reference(build, case, update_count):
    env, params = make_environment(case.env, case.full_length)
    network = FeedForwardPolicy(env.num_actions, (case.width,))
    return build(env, params, case.episodes, update_count, NEGLIGIBLE_LEARNING_RATE, network)


def make_reference_runner(build, case, update_count):
    carry, train = build_reference(build, case, update_count)
    return lambda: jax.block_until_ready(train(carry))[1]


def list_cases(quick):
    cart_pole = functools.partial(Case, "CartPole-v1")
    if quick:
        return [cart_pole(16, True), cart_pole(16), Case("Pendulum-v1", 4)]
    if not harness.is_cpu_backend():
        sizes = (1, 16, 256, 4096, 65536)
        other_cases = [Case("Pendulum-v1", 4096), Case("Breakout-MinAtar", 1024)]
        return [*(cart_pole(n, True) for n in sizes), *(cart_pole(n) for n in sizes[1::2] + sizes[-1:]), *other_cases]
    return [
        *(cart_pole(n, True) for n in (1, 16, 256)),
        *(cart_pole(n) for n in (16, 256)),
        *(Case(env, 64) for env in ("Catch-bsuite", "Breakout-MinAtar", "Asterix-MinAtar", "Pendulum-v1")),
        # Held out when the size heuristics were fitted:
        cart_pole(100, True, 32),
        cart_pole(1000, True, 512),
        Case("Acrobot-v1", 48, width=64),
        Case("FourRooms-misc", 200, width=256),
    ]


def compare_with_references(arguments):
    def measure_rows():
        measured = {}
        for case in list_cases(arguments.quick):
            # Each call is long enough to amortise its dispatch overhead, in all three implementations.
            episodes_per_call, max_updates = (512, 100) if harness.is_cpu_backend() else (65536, 10)
            update_count = 2 if arguments.quick else int(np.clip(episodes_per_call // case.episodes, 2, max_updates))
            # Equal initial parameters give the untrained policies equal episode lengths.
            params = build_reference(build_padded, case._replace(episodes=1), 1)[0].params
            implementations = {
                "ours": make_agent_runner(build_agent(case), update_count * (1 if case.full_length else 10), params),
                "padded": make_reference_runner(build_padded, case, update_count),
                "window": make_reference_runner(build_windowed, case, 16 * update_count),
            }
            ours, padded, window = time_interleaved(implementations, arguments.repeats).values()
            measured[str(case)] = ours, padded, window
            compile_seconds = f"{ours.compile_seconds:.1f} / {padded.compile_seconds:.1f}"
            yield case, ours, padded, window, ours.format_speedup(padded), ours.format_speedup(window), compile_seconds
        if arguments.plot:
            plot_throughput(measured, arguments.plot)

    header = ["Environment, policy, episodes", "Ours", "Padded", "Window", "Over padded", "Over window"]
    print_table([*header, "Compile s, ours / padded"], measure_rows())


def plot_throughput(measured, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.42 * len(measured) + 1.2), dpi=110, layout="constrained")
    axes, labels = figure.subplots(), ("reinforce_jax", "padded reference", "window reference")
    for index, (name, marker) in enumerate(zip(labels, "os^", strict=True)):
        axes.plot([timings[index].median for timings in measured.values()], list(measured), marker, label=name)
    axes.set(xscale="log", xlabel=f"Valid steps per second of training, on {harness.describe_hardware()}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path)


def compare_with_pytorch(arguments):
    if not (harness.is_installed("torch") and harness.is_cpu_backend()):
        print('The PyTorch loop is for a CPU, and needs: pip install ".[peers]"\n')
        return
    import torch_loop

    # The agent restarts in every call, so each call includes the short early episodes.
    agent = rj.preset("CartPole-v1", "vanilla").agent()
    implementations = {
        "ours": make_agent_runner(agent, 10 if arguments.quick else 1000),
        "torch": torch_loop.make_trainer(5000),
    }
    ours, torch = time_interleaved(implementations, arguments.repeats).values()
    row = "`vanilla` on CartPole", ours, torch, ours.format_speedup(torch)
    print_table(["Work", "Ours", "PyTorch loop", "Ratio"], [row])


def measure_memory(arguments):
    def measure_rows():
        for env in ["CartPole-v1"] + ["Breakout-MinAtar"] * (not arguments.quick):
            case = Case(env, 256)
            agent, (carry, train) = build_agent(case), build_reference(build_padded, case, 1)
            ours = harness.measure_temporary_mib(agent.update, agent.init(jax.random.key(0)))
            padded = harness.measure_temporary_mib(train, carry)
            yield f"{env}, 256 episodes", f"{ours:.1f}", f"{padded:.1f}", f"{ours / padded:.3f}"

    print_table(["Temporary memory of one update", "Ours, MiB", "Padded, MiB", "Ratio"], measure_rows())


def measure_seed_batching(arguments):
    def compare(case, seed_count, update_count, reference_name, parallelize):
        agent = build_agent(case)
        states = jax.vmap(agent.init)(jax.random.split(jax.random.key(0), seed_count))

        def train(state):
            return agent.train(state, update_count)[1].env_steps

        single_states = [rj.select_run(states, index) for index in range(seed_count)]
        train_parallel, mapped = parallelize(train), jax.jit(jax.vmap(train))
        references = {
            "sequential": lambda: [train(state) for state in single_states],
            "one device": lambda: mapped(states),
        }
        implementations = {"ours": lambda: train_parallel(states), "reference": references[reference_name]}
        ours, reference = time_interleaved(implementations, arguments.repeats).values()
        return ours, f"{reference_name}: {reference}", ours.format_speedup(reference)

    def measure_rows():
        seed_count, update_count = (2, 2) if arguments.quick else (16, 50)
        for env in ["CartPole-v1"] + ["Breakout-MinAtar"] * (not arguments.quick):
            case = Case(env, 16)
            cells = compare(case, seed_count, update_count, "sequential", lambda train: jax.jit(jax.vmap(train)))
            yield f"{seed_count} seeds under `jax.vmap`: {case}", *cells
        for episodes in (16, 256) if harness.is_cpu_backend() and not arguments.quick else ():
            case = Case("CartPole-v1", episodes, True)
            yield f"64 seeds under `rj.spread`: {case}", *compare(case, 64, 256 // episodes, "one device", rj.spread)

    print_table(["Work", "Steps/s", "Reference", "Ratio"], measure_rows())


def measure_solved_seeds(arguments):
    """Train the CartPole preset on many seeds in parallel, until 99% of them have a return of 475."""
    seed_count = 4 if arguments.quick else 1024
    agent = rj.preset("CartPole-v1").agent()
    states = rj.spread(agent.init)(jax.random.split(jax.random.key(0), seed_count))
    train = rj.spread(lambda state: agent.train(state, 5)[0])
    evaluate = rj.spread(lambda state: agent.evaluate(state, jax.random.key(1), 16).returns.mean())
    jax.block_until_ready(train(train(states)))
    seconds, solved_fraction = 0.0, 0.0
    while solved_fraction < 0.99 and states.update[0] < 100:
        states, elapsed = harness.time_call(train, states)
        seconds += elapsed
        solved_fraction = float(jnp.mean(evaluate(states) >= 475))
    row = seed_count, f"{solved_fraction:.1%}", states.update[0], f"{seconds:.2f}"
    print_table(["CartPole seeds", "Solved", "Updates", "Seconds"], [row])


PARTS = {
    "references": compare_with_references,
    "pytorch": compare_with_pytorch,
    "memory": measure_memory,
    "seeds": measure_seed_batching,
    "solved": measure_solved_seeds,
}

if __name__ == "__main__":
    arguments = harness.initialize_benchmark(
        __doc__, PARTS, lambda parser: parser.add_argument("--plot", metavar="FILE.png")
    )
    arguments.repeats = 1 if arguments.quick else 5
    for part in arguments.parts:
        PARTS[part](arguments)
