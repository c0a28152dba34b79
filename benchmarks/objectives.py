"""The cost of custom objectives relative to the built-in one, and the cost of a long time limit."""

import multiprocessing
import resource
from typing import NamedTuple

import harness
import jax
import jax.numpy as jnp
import optax
import reference_implementations
from harness import NEGLIGIBLE_LEARNING_RATE, make_environment, print_table, time_interleaved

import reinforce_jax as rj

UPDATE_COUNT = 20


def make_core_functions_runner(env, env_params, network, params, episodes, reuse):
    """Write the agent's update with the core functions. With `reuse`, the scan carries the episode arrays."""
    optimizer = optax.adam(NEGLIGIBLE_LEARNING_RATE)

    def collect_episodes(params, key, previous_batch=None):
        return rj.rollout(network.apply, params, env, env_params, key, episodes, reuse=previous_batch)

    def compute_loss(params, batch):
        def compute_step_loss(observation, action, advantage):
            return -rj.Categorical(network.apply(params, observation)).log_prob(action) * advantage

        advantages = rj.baselines.leave_one_out()(rj.discounted_returns(batch.rewards, 0.99, batch.mask), batch.mask)
        total = rj.sum_over_steps(compute_step_loss, batch.mask, batch.observations, batch.actions, advantages)
        return total / episodes

    def update(carry, key):
        params, opt_state, previous_batch = carry
        batch = collect_episodes(params, key, previous_batch)
        updates, opt_state = optimizer.update(jax.grad(compute_loss)(params, batch), opt_state)
        return (optax.apply_updates(params, updates), opt_state, batch if reuse else None), batch.mask.sum()

    train = jax.jit(lambda carry, keys: jax.lax.scan(update, carry, keys), donate_argnums=0)
    keys = jax.random.split(jax.random.key(0), UPDATE_COUNT)
    initial_batch = collect_episodes(params, keys[0]) if reuse else None
    carry = jax.tree.map(jnp.copy, (params, optimizer.init(params), initial_batch))

    def run():
        nonlocal carry
        carry, steps = train(carry, keys)
        return steps

    return run


def compute_focal_loss(step):
    return -(1 - jnp.exp(step.log_prob)) * step.log_prob * step.advantage


def compute_soft_reward(step):
    return step.reward - 0.01 * step.log_prob


def compare_objectives(arguments):
    def measure_row(name, full_length, episodes):
        env, env_params = make_environment(name, full_length)
        network = reference_implementations.FeedForwardPolicy(env.num_actions)

        def make_runner(**hooks):
            settings = {"optimizer": optax.adam(NEGLIGIBLE_LEARNING_RATE), "episodes_per_update": episodes}
            agent = rj.reinforce(env, env_params, network=network, **settings, **hooks)
            state = agent.init(jax.random.key(0))
            return state.params, lambda: agent.train(state, UPDATE_COUNT)[1].env_steps

        params, agent = make_runner()
        implementations = {
            "agent": agent,
            "loss": make_runner(loss=compute_focal_loss)[1],
            "reward": make_runner(reward=compute_soft_reward)[1],
            "core": make_core_functions_runner(env, env_params, network, params, episodes, reuse=False),
            "reused": make_core_functions_runner(env, env_params, network, params, episodes, reuse=True),
        }
        default, *others = time_interleaved(implementations, arguments.repeats).values()
        label = f"{name.partition('-')[0]}, {'full length' if full_length else 'untrained'}, {episodes}"
        return label, default, *(other.format_speedup(default) for other in others)

    cases = [("CartPole-v1", full, episodes) for full in (False, True) for episodes in (16, 256)]
    cases = cases[:1] if arguments.quick else [*cases, ("Breakout-MinAtar", False, 64)]
    variants = ["`loss=`", "`reward=`", "Core functions", "With `reuse=`"]
    print_table(["Environment, policy, episodes", "Agent, steps/s", *variants], (measure_row(*case) for case in cases))


class EnvParams(NamedTuple):
    max_steps_in_episode: int


class LargeObservations:
    """Observations of 8 kB. An episode ends at any step with probability 1/150."""

    def action_space(self, params):
        return rj.spaces.Discrete(4)

    def observation_space(self, params):
        return rj.spaces.Box(-1.0, 1.0, (2048,))

    def reset(self, key, params):
        phase = jax.random.uniform(key)
        return self.observe(phase), phase

    def step(self, key, phase, action, params):
        phase = (phase + 0.1 * action) % 1
        return self.observe(phase), phase, phase, jax.random.uniform(key) < 1 / 150, False, {}

    def observe(self, phase):
        return phase * jnp.linspace(-1, 1, 2048)


def make_time_limit_runner(limit, episodes):
    optimizer = optax.adam(NEGLIGIBLE_LEARNING_RATE)
    agent = rj.reinforce(LargeObservations(), EnvParams(limit), optimizer=optimizer, episodes_per_update=episodes)
    state = agent.init(jax.random.key(0))
    return lambda: agent.train(state, 1)[1].env_steps


def measure_peak_gib(limit, episodes):
    jax.block_until_ready(make_time_limit_runner(limit, episodes)())
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure_time_limits(arguments):
    episodes, limits = 8 if arguments.quick else 1024, (200, 50_000)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # a fresh process for each peak
        peaks = [pool.apply(measure_peak_gib, (limit, episodes)) for limit in limits]
    runners = {limit: make_time_limit_runner(limit, episodes) for limit in limits}
    timings = time_interleaved(runners, min(arguments.repeats, 3))
    print_table(
        ["Time limit", "Steps/s", "Over the short limit", "Peak memory of the process, GiB"],
        (
            [f"{limit:,}", timing, timing.format_speedup(timings[200]), f"{peak:.2f}"]
            for (limit, timing), peak in zip(timings.items(), peaks, strict=True)
        ),
    )


PARTS = {"limit": measure_time_limits, "objectives": compare_objectives}

if __name__ == "__main__":
    arguments = harness.initialize_benchmark(__doc__, PARTS)
    arguments.repeats = 1 if arguments.quick else 5
    for part in arguments.parts:
        PARTS[part](arguments)
