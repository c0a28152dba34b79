"""Throughput of each API at a small and a large size, its scaling, and the cost of the command line."""

import functools
import os
import statistics
import sys
import tempfile
import time
from subprocess import DEVNULL
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import optax
import psutil
from harness import NEGLIGIBLE_LEARNING_RATE, make_environment, measure_temporary_mib, print_table, time_interleaved

import reinforce_jax as rj
from reinforce_jax.experiment.run_batch import RunBatch

NEGLIGIBLE_OPTIMIZER = optax.adam(NEGLIGIBLE_LEARNING_RATE)


def make_key():
    return jax.random.key(0)


def measure_returns(arguments):
    if not harness.is_installed("rlax"):
        print('To compare with rlax: pip install ".[peers]"\n')
        return
    import rlax

    def measure_row(shape):
        rewards, discounts = jax.random.normal(make_key(), shape), jnp.full(shape, 0.99)

        def make_runner(function):
            compiled = jax.jit(function)
            return lambda: compiled(rewards, discounts).block_until_ready().size

        rlax_returns = jax.vmap(lambda r, d: rlax.discounted_returns(r, d, 0.0), 1, 1)
        implementations = {"ours": make_runner(rj.discounted_returns), "rlax": make_runner(rlax_returns)}
        ours, reference = time_interleaved(implementations, arguments.repeats, 0.1).values()
        return list(shape), ours, reference, ours.format_speedup(reference)

    shapes = [(100, 1), (500, 64), (5000, 1024)][: arguments.max_cases]
    print_table(["`discounted_returns`", "Ours, steps/s", "rlax", "Ratio"], map(measure_row, shapes))


def make_training_workload(env="CartPole-v1", full_length=True, build=rj.reinforce, **settings):
    """A workload maps a batch size to the function to time, and the `(function, state)` whose memory is measured."""

    def build_workload(episodes):
        size = {"episodes_per_update": episodes, "optimizer": NEGLIGIBLE_OPTIMIZER} if build is rj.reinforce else {}
        agent = build(*make_environment(env, full_length), **size, **settings)
        state, updates = agent.init(make_key()), max(2, 160 // episodes)
        return lambda: agent.train(state, updates)[1].env_steps, (agent.update, state)

    return build_workload


def make_preset_workload(env):
    def build_workload(episodes):
        agent = rj.preset(env, episodes_per_update=episodes).agent()
        state = agent.init(make_key())
        return lambda: agent.train(state, 2)[1].env_steps, (agent.update, state)

    return build_workload


def make_inference_workload(name):
    def build_workload(count):
        env, params = make_environment("CartPole-v1", True)
        agent = rj.reinforce(env, params, normalize_observations=False)
        state, key, apply = agent.init(make_key()), make_key(), agent.network.apply
        observations, keys = jnp.zeros((count, 4)), jax.random.split(key, count)
        act = jax.jit(jax.vmap(agent.act, (None, 0, 0))) if count > 1 else agent.act
        inputs = (observations, keys) if count > 1 else (observations[0], key)
        function = {
            "rollout": lambda state: rj.rollout(apply, state.params, env, params, key, count),
            "evaluate": lambda state: agent.evaluate(state, key, count),
            "act": lambda state: act(state, *inputs),
        }[name]
        step_count = count if name == "act" else count * params.max_steps_in_episode

        def run():
            jax.block_until_ready(function(state))
            return step_count

        return run, (function, state)

    return build_workload


def measure_interfaces(arguments):
    baselines, default_sizes = rj.baselines, (16, 1024)
    per_step = functools.partial(
        make_training_workload, build=rj.per_step_reinforce, step_size=NEGLIGIBLE_LEARNING_RATE
    )
    workloads = {
        "`rollout`": (make_inference_workload("rollout"), default_sizes),
        "`evaluate`": (make_inference_workload("evaluate"), default_sizes),
        "`act`": (make_inference_workload("act"), (1, 1024)),
        "`train`, the defaults": (make_training_workload(), default_sizes),
        "no baseline": (make_training_workload(baseline=None), default_sizes),
        "`standardize`": (make_training_workload(baseline=baselines.standardize()), default_sizes),
        "`value`": (make_training_workload(baseline=baselines.value(optimizer=NEGLIGIBLE_OPTIMIZER)), default_sizes),
        "`value_head`": (make_training_workload(baseline=baselines.value_head()), default_sizes),
        "per-step loop": (per_step(), (1,)),
        "per-step loop with a baseline": (per_step(value_step_size=NEGLIGIBLE_LEARNING_RATE), (1,)),
        "Gaussian, Pendulum": (make_training_workload("Pendulum-v1", False), default_sizes),
        "convolutional, Breakout": (make_training_workload("Breakout-MinAtar", False), (16, 256)),
        "recurrent": (make_training_workload(network=rj.networks.Recurrent()), (16, 256)),
    }
    if harness.is_installed("jumanji"):
        workloads["attention, TSP"] = (make_preset_workload("jumanji/TSP-v1"), (64, 1024))

    def measure_rows():
        for name, (build_workload, sizes) in list(workloads.items())[: 3 if arguments.quick else None]:
            results = []
            for size in sizes[: arguments.max_cases]:
                run, compiled = build_workload(size)
                timing = time_interleaved({name: run}, arguments.repeats, 0.15)[name]
                mib = measure_temporary_mib(*compiled)
                results.append((f"{size:,}", timing, f"{timing.compile_seconds:.1f}", f"{mib:.1f}"))
            yield name, *(" / ".join(map(str, column)) for column in zip(*results, strict=True))

    header = ["Work (CartPole at full length, unless named)", "Episodes", "Steps/s", "Compile s", "Temporary MiB"]
    print_table(header, measure_rows())


def measure_single_calls(arguments):
    agent = rj.reinforce(*make_environment("CartPole-v1"), optimizer=NEGLIGIBLE_OPTIMIZER, episodes_per_update=16)
    state, key, observation, apply = agent.init(make_key()), make_key(), jnp.zeros(4), jax.jit(agent.network.apply)

    def run_update_loop():
        current, steps = state, []
        for _ in range(100):
            current, metrics = agent.update(current)
            steps.append(metrics.env_steps)
        return steps

    def make_call_runner(function, *args):
        return lambda: len([function(*args).block_until_ready() for _ in range(100)])

    def measure_row(label, ours, reference_label, reference):
        ours, reference = time_interleaved({"ours": ours, "reference": reference}, 3 * arguments.repeats).values()
        return label, ours, f"{reference_label}: {reference}", ours.format_speedup(reference)

    def run_train():
        return agent.train(state, 100)[1].env_steps

    run_act = make_call_runner(agent.act, state, observation, key)
    run_apply = make_call_runner(apply, state.params, observation)
    print_table(
        ["Work", "Rate", "Reference", "Ratio"],
        [
            measure_row("steps/s of a Python loop over `update`, 16 episodes", run_update_loop, "`train`", run_train),
            measure_row("calls/s of `act` on one observation", run_act, "a bare jitted `apply`", run_apply),
        ],
    )


def measure_scaling(arguments):
    def make_runner(episodes=64, limit=500, seeds=2):
        env, params = make_environment("CartPole-v1", True)
        params = params.replace(max_steps_in_episode=limit)
        agent = rj.reinforce(env, params, optimizer=NEGLIGIBLE_OPTIMIZER, episodes_per_update=episodes)
        states = jax.vmap(agent.init)(jax.random.split(make_key(), seeds))
        train = jax.jit(jax.vmap(lambda state: agent.train(state, 4)[1].env_steps))
        return lambda: train(states)

    larger = {"episodes": make_runner(episodes=640), "length": make_runner(limit=5000), "seeds": make_runner(seeds=20)}
    runners = {"base": make_runner()} | dict(list(larger.items())[: arguments.max_cases])
    timings = time_interleaved(runners, arguments.repeats)
    base = timings.pop("base")
    print_table(
        ["Ten times the", "Steps/s", "Cost of a step, relative to the base size"],
        ([name, timing, base.format_speedup(timing)] for name, timing in timings.items()),
    )


def measure_command_line(arguments):
    with tempfile.TemporaryDirectory() as directory:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": os.path.join(directory, "cache")}

        def run_python(*command):
            """Return the elapsed seconds and the peak resident MiB."""
            start_time, peak_rss = time.perf_counter(), 0
            process = psutil.Popen([sys.executable, *command], cwd=directory, env=env, stdout=DEVNULL, stderr=DEVNULL)
            while process.poll() is None:
                peak_rss = max(peak_rss, process.memory_info().rss)
                time.sleep(0.02)
            assert process.returncode == 0, command
            return time.perf_counter() - start_time, peak_rss / 2**20

        def train(*flags):
            return run_python("-m", "reinforce_jax", "train", "CartPole-v1", *map(str, flags))

        def measure_rows():
            cold_seconds = train()[0]
            seeds = range(1, arguments.repeats + 1)
            pairs = [(train("--seed", seed)[0], run_python("-c", "import gymnax")[0]) for seed in seeds]
            warm_seconds, import_seconds = map(statistics.median, zip(*pairs, strict=True))
            durations = {"first `train CartPole-v1`": cold_seconds, "again, with another seed": warm_seconds}
            for label, seconds in durations.items():
                yield label, f"{seconds:.1f} s, {seconds / import_seconds:.2f}x `import gymnax`"
            if arguments.quick:
                return
            seconds, peak_rss = train("--num-seeds", 1024)
            yield "1,024 seeds", f"{seconds:.0f} s, at most {peak_rss:,.0f} MiB"
            yield from measure_logging_overhead(directory)
            peaks = [train("--num-updates", updates)[1] for updates in (5_000, 50_000)]
            yield "peak memory at 5,000 and 50,000 updates", f"{peaks[0]:,.0f} and {peaks[1]:,.0f} MiB"

        print_table(["Command line", "Result"], measure_rows())


def measure_logging_overhead(directory):
    """Measure the fraction of a 30 s run that is spent outside the compiled program."""
    compiled_seconds, advance = [], RunBatch.advance

    def timed_advance(*args):
        start_time = time.perf_counter()
        result = advance(*args)
        compiled_seconds.append(time.perf_counter() - start_time)
        return result

    with mock.patch.object(RunBatch, "advance", timed_advance):
        run = rj.train(rj.preset("CartPole-v1", num_updates=45_000), os.path.join(directory, "logged"))
    yield (
        f"logs and checkpoints, in a run of {run.train_seconds:.0f} s",
        f"{1 - sum(compiled_seconds[1:]) / run.train_seconds:.1%} of the time",
    )


PARTS = {
    "returns": measure_returns,
    "interfaces": measure_interfaces,
    "calls": measure_single_calls,
    "growth": measure_scaling,
    "command-line": measure_command_line,
}

if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, PARTS)
    arguments.repeats, arguments.max_cases = (1, 1) if arguments.quick else (3, None)
    for part in arguments.parts:
        PARTS[part](arguments)
