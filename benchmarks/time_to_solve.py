"""Seconds and steps until the evaluated return reaches a threshold, compared with rejax at its published settings.

Evaluation time is excluded, and compilation is timed separately. Each learner is evaluated on 100 episodes after every
training interval, which is at most about 2,500 steps for rejax and one or two updates for reinforce_jax.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import harness
import jax
import numpy as np
from suite_peers import make_legacy_gymnax_environment

import reinforce_jax as rj

THRESHOLDS = {"CartPole-v1": 475, "Acrobot-v1": -100}
EVALUATION_EPISODES = 100


class Learner(NamedTuple):
    init: Callable  # key -> state
    train_interval: Callable  # state -> state
    evaluate: Callable  # state, key -> mean return
    count_steps: Callable  # state -> steps so far
    interval_count: int  # the training budget


def build_learner(name):
    config = rj.preset(name)
    agent, updates = config.agent(), 1 if name == "CartPole-v1" else 2
    return Learner(
        agent.init,
        lambda state: agent.train(state, updates)[0],
        lambda state, key: agent.evaluate(state, key, EVALUATION_EPISODES).returns.mean(),
        lambda state: int(state.env_steps),
        config.num_updates // updates,
    )


def build_rejax_learners(name):
    import rejax
    from rejax.evaluate import evaluate

    env, params = make_legacy_gymnax_environment(name)

    def build(algorithm_class, iterations, steps_per_iteration, **settings):
        algorithm = algorithm_class.create(env=env, env_params=params, **settings)
        structure = jax.tree.structure(algorithm.init_state(jax.random.key(0)))
        init_leaves = jax.jit(lambda key: jax.tree.leaves(algorithm.init_state(key)))  # as in `jit(algorithm.train)`

        def compute_mean_return(state, key):
            act = algorithm.make_act(state)
            _, returns = evaluate(act, key, env, params, EVALUATION_EPISODES, params.max_steps_in_episode)
            return returns.mean()

        return Learner(
            # rejax makes a new class for every state, which would compile again for every seed.
            lambda key: structure.unflatten(init_leaves(key)),
            jax.jit(lambda state: jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)),
            jax.jit(compute_mean_return),
            lambda state: int(state.global_step),
            math.ceil(settings["total_timesteps"] / (iterations * steps_per_iteration)),
        )

    normalize = name == "Acrobot-v1"
    return {
        "rejax PPO": build(
            rejax.PPO, 2, 500, agent_kwargs={"activation": "tanh"}, num_envs=5, num_steps=100, num_epochs=5,
            num_minibatches=5, learning_rate=7.5e-4, max_grad_norm=0.5, ent_coef=0.01, total_timesteps=100_000,
            normalize_observations=normalize,
        ),
        "rejax PQN": build(
            rejax.PQN, 1, 2048, num_envs=16, num_steps=128, num_epochs=5, num_minibatches=16, learning_rate=3e-4,
            max_grad_norm=10, eps_start=1.0, eps_end=0.05, exploration_fraction=0.5, td_lambda=0.9,
            total_timesteps=524_288,
        ),
        "rejax DQN": build(
            rejax.DQN, 100, 10, agent="DuelingQNetwork", agent_kwargs={"activation": "swish"}, ddqn=True, num_envs=10,
            buffer_size=50_000, fill_buffer=5_000, batch_size=100, num_epochs=5, learning_rate=1e-3, polyak=0.98,
            total_timesteps=100_000,
        ),
    }  # fmt: skip


def measure_time_to_solve(learner, seed, threshold):
    """Return the seconds and the steps, which are infinite if the budget is exhausted first."""
    state, seconds = jax.block_until_ready(learner.init(jax.random.key(seed))), 0.0
    for interval in range(learner.interval_count):
        state, elapsed = harness.time_call(learner.train_interval, state)
        seconds += elapsed
        if learner.evaluate(state, jax.random.key(10_000 + interval)) >= threshold:
            return seconds, learner.count_steps(state)
    return math.inf, math.inf


def warm_up(learner):
    return jax.block_until_ready(learner.train_interval(learner.train_interval(learner.init(jax.random.key(0)))))


def measure_compile_seconds(learner):
    jax.clear_caches()  # no learner may reuse another's traces
    return harness.time_call(warm_up, learner)[1]


def measure_rows(name, arguments):
    compile_samples = []
    for _ in range(1 if arguments.quick else 3):  # new learners, because a used agent has allocated its buffer
        learners = {"reinforce_jax": build_learner(name)}
        learners |= build_rejax_learners(name) if harness.is_installed("rejax") else {}
        compile_samples.append([measure_compile_seconds(learner) for learner in learners.values()])
    compile_seconds = dict(zip(learners, np.median(compile_samples, 0), strict=True))
    for learner in learners.values():
        warm_up(learner)
    if arguments.quick:
        for label, learner in learners.items():
            learners[label] = learner._replace(interval_count=min(learner.interval_count, 20))
    seeds = range(1 if arguments.quick else arguments.seeds)
    results = np.array(
        [[measure_time_to_solve(learner, seed, THRESHOLDS[name]) for learner in learners.values()] for seed in seeds]
    )
    medians = np.median(results, 0)
    for label, (seconds, steps), seed_seconds in zip(learners, medians, results[:, :, 0].T, strict=True):
        solved = f"{np.isfinite(seed_seconds).sum()} of {len(seed_seconds)}"
        ratio = f"{seconds / medians[0, 0]:.1f}x" if np.isfinite(medians[0, 0]) else ""
        median_and_range = f"{seconds:.3g} ({seed_seconds.min():.3g} to {seed_seconds.max():.3g})"
        totals = f"{compile_seconds[label]:.1f}", f"{compile_seconds[label] + seconds:.1f}"
        yield f"{name} to {THRESHOLDS[name]}", label, solved, f"{steps:,.0f}", median_and_range, ratio, *totals


if __name__ == "__main__":
    arguments = harness.initialize_benchmark(
        __doc__, THRESHOLDS, lambda parser: parser.add_argument("--seeds", type=int, default=10)
    )
    if not harness.is_installed("rejax"):
        print('To compare with rejax: pip install ".[peers]"\n')
    harness.print_table(
        ["Task", "Learner", "Seeds solved", "Steps", "Training s (range)", "Over ours", "Compile s", "Total, s"],
        (row for name in arguments.parts[: 1 if arguments.quick else None] for row in measure_rows(name, arguments)),
    )
