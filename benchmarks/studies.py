"""The cost of a study's evaluations, and of a run that has reached its step budget."""

import statistics

import harness
import jax
import numpy as np
from harness import train_in_temporary_directory

import reinforce_jax as rj
from reinforce_jax.agents.state import to_step_words

compile_events = []


def record_compile_event(event, _, **__):
    if event == "/jax/core/compile/backend_compile_duration":
        compile_events.append(event)


def measure_median_seconds(function, repeats):
    jax.block_until_ready(function())  # may compile
    return statistics.median(harness.time_call(function)[1] for _ in range(repeats))


def measure_evaluation_row(name, settings, arguments):
    """Compare the time that evaluations add to training with the same calls to `agent.evaluate`."""
    config = rj.preset(name, **settings)
    without_evaluation, with_evaluation, recompile_count = [], [], 0
    for _ in range(arguments.repeats):
        counts = []
        without_evaluation.append(train_in_temporary_directory(config).train_seconds)
        run = train_in_temporary_directory(
            config.replace(eval_every=10), lambda *_, counts=counts: counts.append(len(compile_events))
        )
        with_evaluation.append(run.train_seconds)
        recompile_count += counts[-1] - counts[0]
    added_seconds = statistics.median(np.subtract(with_evaluation, without_evaluation))

    agent, key, standalone_seconds = config.agent(), jax.random.key(0), 0.0
    state = agent.init(key)
    for _ in range(config.num_updates // 10):
        state = agent.train(state, 10)[0]
        standalone_seconds += measure_median_seconds(
            lambda state=state: agent.evaluate(state, key, config.eval_episodes), arguments.repeats
        )
    durations = f"{added_seconds:.3g}", f"{standalone_seconds:.3g}"
    return name, config.eval_episodes, *durations, f"{added_seconds / standalone_seconds:.2f}", recompile_count


def measure_evaluations(arguments):
    cases = [
        ("CartPole-v1", {"num_updates": 1000}),
        ("CartPole-v1", {"num_updates": 300, "eval_episodes": 1000}),
        ("Breakout-MinAtar", {"num_updates": 100, "eval_episodes": 1000}),
    ]
    if arguments.quick:
        cases = [("CartPole-v1", {"num_updates": 20})]
    header = ["Environment", "Episodes", "Seconds added", "Seconds alone", "Ratio", "Compiles after the first"]
    harness.print_table(header, (measure_evaluation_row(*case, arguments) for case in cases))


def measure_budgets(arguments):
    """Time one program of eight runs, in which only the active runs are updated and evaluated."""
    config = rj.preset("Pendulum-v1", num_seeds=8, total_steps=2**32, num_updates=1, eval_every=1)
    run = train_in_temporary_directory(config)
    (run_batch,), counts = run.study.batches, np.full(8, 2 if arguments.quick else 20)

    def time_interval(active_count):
        is_finished = np.arange(8) >= active_count
        states = run.states.replace(
            step_words=np.where(is_finished[:, None], to_step_words(2**32), run.states.step_words)
        )
        return measure_median_seconds(
            lambda: run_batch.evaluate(
                run_batch.advance(states, counts)[0], run_batch.evaluation_options, ~is_finished
            ),
            arguments.repeats,
        )

    times = {active_count: time_interval(active_count) for active_count in (8, 4, 1, 0)}
    rows = (
        (f"{active_count} of 8", f"{seconds:.3g}", f"{seconds / times[8]:.1%}")
        for active_count, seconds in times.items()
    )
    harness.print_table(["Active runs", "Seconds", "Fraction"], rows)


PARTS = {"evaluations": measure_evaluations, "budgets": measure_budgets}

if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, PARTS, cache=True)
    arguments.repeats = 1 if arguments.quick else 3
    jax.monitoring.register_event_duration_secs_listener(record_compile_event)
    for part in arguments.parts:
        PARTS[part](arguments)
