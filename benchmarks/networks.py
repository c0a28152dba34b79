"""Steps per second with common networks, compared with the windowed reference on the same network."""

import functools

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import optax
from harness import NEGLIGIBLE_LEARNING_RATE, make_environment, print_table, time_interleaved
from reference_implementations import FeedForwardPolicy, GRUPolicy, build_windowed

import reinforce_jax as rj

NETWORKS = {
    "dense 128": FeedForwardPolicy,
    "64×64 tanh": functools.partial(FeedForwardPolicy, hidden=(64, 64), activation=nn.tanh),
    "256×256": functools.partial(FeedForwardPolicy, hidden=(256, 256)),
    "16 filters, dense 128": functools.partial(FeedForwardPolicy, filters=16),
    "GRU 64": GRUPolicy,
}
CASES = {
    "seaquest": ("Seaquest-MinAtar", "dense 128"),
    "invaders": ("SpaceInvaders-MinAtar", "dense 128"),
    "asterix": ("Asterix-MinAtar", "dense 128"),
    "breakout": ("Breakout-MinAtar", "dense 128"),
    "cartpole": ("CartPole-v1", "64×64 tanh"),
    "acrobot": ("Acrobot-v1", "64×64 tanh"),
    "cartpole-wide": ("CartPole-v1", "256×256"),
    "breakout-conv": ("Breakout-MinAtar", "16 filters, dense 128"),
    "asterix-conv": ("Asterix-MinAtar", "16 filters, dense 128"),
    "cartpole-gru": ("CartPole-v1", "GRU 64"),
}


def measure_peak_flops():
    """Return the operations per second of a large float32 matmul."""
    matrix, square = jnp.ones((1024, 1024)), jax.jit(lambda x: x @ x)
    return 2 * 1024**3 / min(harness.time_call(square, matrix)[1] for _ in range(8))


def count_flops_per_step(network, params, observation):
    """Count the operations of one dense forward and backward pass."""

    def sum_outputs(params):
        if isinstance(network, GRUPolicy):
            return network.apply(params, network.initial_carry(observation), observation)[1].sum()
        return network.apply(params, observation).sum()

    return jax.jit(jax.value_and_grad(sum_outputs)).lower(params).cost_analysis()["flops"]


def measure_row(case, episodes, arguments, peak_flops):
    name, network_name = CASES[case]
    env, env_params = make_environment(name)
    network = NETWORKS[network_name](env.num_actions)
    updates = 1 if arguments.quick else 4 if "MinAtar" in name else 40
    carry, train = build_windowed(env, env_params, episodes, updates, NEGLIGIBLE_LEARNING_RATE, network)
    settings = {"optimizer": optax.adam(NEGLIGIBLE_LEARNING_RATE), "baseline": None, "episodes_per_update": episodes}
    agent = rj.reinforce(env, env_params, network=network, **settings)
    state = agent.init(jax.random.key(0)).replace(params=carry.params)  # for equal episode lengths
    implementations = {
        "ours": lambda: agent.train(state, updates)[1].env_steps,
        "window": lambda: jax.block_until_ready(train(carry))[1],
    }
    ours, window = time_interleaved(implementations, arguments.repeats).values()
    peak_fraction = ours.median * count_flops_per_step(network, carry.params, carry.envs.observations[0]) / peak_flops
    compile_seconds = f"{ours.compile_seconds:.1f} / {window.compile_seconds:.1f}"
    label = f"{name.partition('-')[0]}, {network_name}"
    return label, episodes, ours, window, ours.format_speedup(window), f"{peak_fraction:.0%}", compile_seconds


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(
        __doc__, CASES, lambda parser: parser.add_argument("--episodes", type=int, nargs="+", default=[24, 96])
    )
    arguments.repeats = 1 if arguments.quick else 3
    cases = [(case, episodes) for case in arguments.parts for episodes in arguments.episodes]
    peak_flops = measure_peak_flops()
    print(f"A large matmul reaches {peak_flops / 1e9:.0f} GFLOP/s.\n")
    print_table(
        ["Work", "Episodes", "Ours", "Window", "Over window", "Fraction of that peak", "Compile s, ours / window"],
        (measure_row(*case, arguments, peak_flops) for case in (cases[-1:] if arguments.quick else cases)),
    )
