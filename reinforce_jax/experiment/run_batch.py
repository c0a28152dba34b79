"""The runs that share one compiled program: every seed, at the sweep points that differ only in traced values."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.evaluator import Evaluation, EvaluationOptions
from reinforce_jax.agents.sharded_map import ShardedMap, select_run, vmap_over_runs
from reinforce_jax.agents.state import Metrics, State
from reinforce_jax.agents.trainer import HISTORY_CAPACITY
from reinforce_jax.experiment.config.agent_factory import build_agent
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.sweeps import Point, convert_swept_values, get_env_params_at, list_seeds
from reinforce_jax.rollouts.memory_budget import check_batch_memory
from reinforce_jax.utils.batching import vmap_sequentially
from reinforce_jax.utils.memory import count_bytes, get_free_memory
from reinforce_jax.utils.platform import is_cpu_backend
from reinforce_jax.utils.prng import wrap_threefry_key


class RunBatch:
    """States, metrics and evaluations have the runs on axis 0, and are NumPy arrays between calls."""

    def __init__(self, config: Config, points: list[Point], study_run_count: int) -> None:
        self.config, self.points = config, points
        self.size = len(points) * config.num_seeds
        self.env, self.env_params = config.environment()
        self._batch_devices = select_batch_devices(config, self.size)
        for point in points:  # validate the values now, since they are tracers inside the program
            get_env_params_at(point, self.env_params)
        self._first_agent = self.make_agent(points[0], self._batch_devices)
        self.implementation, self.fallback_reason = self._first_agent.implementation, self._first_agent.fallback_reason
        is_traceable = self._first_agent.estimator.backend.is_traceable
        if not is_traceable and jax.process_count() > 1:
            raise ValueError(
                f"{config.env} runs in Python, so processes cannot share its runs. "
                "Omit --distributed, and start each process with its own --seed and --out."
            )
        self.run_template: State = jax.eval_shape(self._first_agent.init, jax.random.key(0))
        self._check_memory(study_run_count)
        self.capacity = int(np.clip(2**16 // self.size, 16, HISTORY_CAPACITY))
        self._seeds = np.tile(np.array(list_seeds(config), np.uint32), len(points))
        self._swept_values = {
            name: convert_swept_values(name, [point[name] for point in points], self.env_params) for name in points[0]
        }
        make_program = functools.partial(_CompiledProgram if is_traceable else _HostProgram, self)
        self._init = make_program(lambda agent, seed: agent.init(jax.random.key(seed)))
        self._advance = make_program(self._advance_run)
        self._get_evaluation_program = functools.cache(
            lambda options: make_program(functools.partial(_evaluate_run, options))
        )

    def make_agent(self, point: Point, devices: list | None = None) -> Agent:
        settings = self.config.get_values() | point
        return build_agent(settings, self.env, get_env_params_at(point, self.env_params), devices)

    def get_point(self, row: int) -> Point:
        return self.points[row // self.config.num_seeds]

    @property
    def template(self) -> State:
        """The shapes and dtypes of the states."""
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((self.size, *leaf.shape), leaf.dtype), self.run_template)

    @property
    def evaluation_options(self) -> EvaluationOptions:
        """The options of the evaluations during training."""
        return EvaluationOptions(self.config.eval_episodes, self.config.eval_greedy, best_of=1, multistart=False)

    def check_evaluation_options(self) -> None:
        """Reject evaluations that would not fit in memory, before training starts."""
        try:
            self._first_agent.evaluator.make_spec(None, self.evaluation_options)
        except ValueError as error:
            raise ValueError(f"eval_episodes is too high. {error}") from error

    def lower_programs(self, will_evaluate: bool) -> Iterator[jax.stages.Lowered]:
        """The programs of a new run that can be compiled ahead of time, the slowest to compile first."""
        all_runs = np.ones(self.size, bool)
        yield from self._advance.lower(self.template, np.zeros(self.size, np.int32))
        if will_evaluate or self.config.eval_every:
            states = self.template.replace(opt_state=None)
            yield from self._get_evaluation_program(self.evaluation_options).lower(states, all_runs, all_runs)
        yield from self._init.lower()

    def init_states(self) -> State:
        return self._init()

    def advance(self, states: State, counts: np.ndarray) -> tuple[State, Metrics]:
        """Apply `counts[i]` updates to run i, at most `capacity`.

        A run stops after the update that reaches its step budget, and at a non-finite update.
        """
        return self._advance(states, counts.astype(np.int32))

    def evaluate(self, states: State, options: EvaluationOptions, due: np.ndarray | None = None) -> Evaluation:
        """Evaluate every run. During training, `due` masks the runs to evaluate, and the others get zeros."""
        all_runs = np.ones(self.size, bool)
        states = states.replace(opt_state=None)
        in_training = all_runs & (due is not None)
        return self._get_evaluation_program(options)(states, all_runs if due is None else due, in_training)

    def _advance_run(self, agent: Agent, _: jax.Array, state: State, count: jax.Array) -> tuple[State, Metrics]:
        return agent.trainer.advance(state, count, self.capacity, halt=True, step_budget=self.config.total_steps)

    @functools.cached_property
    def _agents(self) -> list[Agent]:
        return [self._first_agent, *map(self.make_agent, self.points[1:])]

    def _check_memory(self, study_run_count: int) -> None:
        estimator = self._first_agent.estimator
        device_count = 1 if self._batch_devices else min(self.size, jax.device_count())
        # CPU devices share one memory and each processes one run at a time. An accelerator holds all its runs at once.
        if is_cpu_backend():
            concurrent_runs, devices_per_memory = min(device_count, jax.local_device_count()), jax.local_device_count()
        else:
            concurrent_runs, devices_per_memory = -(-self.size // device_count), 1
        check_batch_memory(estimator.policy, estimator.layout, concurrent_runs)
        state_copies = 4 + 2 * devices_per_memory
        max_runs = int(0.8 * get_free_memory() / (state_copies * count_bytes(self.run_template) + 1000))
        if study_run_count > max_runs:
            hint = f"At most {max_runs:,} fit: lower num_seeds" if max_runs else "None fits: use a smaller network"
            raise ValueError(f"The states of {study_run_count:,} runs do not fit in memory. {hint}.")


class _CompiledProgram:
    """`function(agent, seed, *args)` of one run, as one compiled program of all runs of `batch`."""

    def __init__(self, batch: RunBatch, function: Callable) -> None:
        def call_for_run(point: Point, *args: Any) -> Any:
            return function(batch.make_agent(point, batch._batch_devices) if point else batch._first_agent, *args)

        swept_values = {name: values.repeat(batch.config.num_seeds) for name, values in batch._swept_values.items()}
        options, self._run_arguments = batch._first_agent.trainer.options, (swept_values, batch._seeds)
        self._program: Any = (
            jax.jit(vmap_over_runs(call_for_run), compiler_options=options)
            if batch._batch_devices
            else ShardedMap(options, call_for_run)
        )

    def __call__(self, *args: Any) -> Any:
        results = self._program(*self._run_arguments, *args)
        # np.asarray reads a CPU array without a copy, which is faster than device_get.
        return jax.tree.map(np.asarray, results) if is_cpu_backend() else jax.device_get(results)

    def lower(self, *args: Any) -> list[jax.stages.Lowered]:
        """Only on a CPU: GPU compilation benchmarks kernels, so it must not run concurrently."""
        return [self._program.lower(*self._run_arguments, *args)] if is_cpu_backend() else []


class _HostProgram:
    """Like `_CompiledProgram` for a host environment. The runs execute sequentially, with an agent for each point."""

    def __init__(self, batch: RunBatch, function: Callable) -> None:
        self._grid, self._function = batch, function

    def __call__(self, *args: Any) -> Any:
        batch = self._grid
        results = [
            self._function(batch._agents[row // batch.config.num_seeds], *select_run((batch._seeds, *args), row))
            for row in range(batch.size)
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    def lower(self, *args: Any) -> list[jax.stages.Lowered]:
        return []


def select_batch_devices(config: Config, run_count: int) -> list | None:
    devices = jax.devices()
    if jax.process_count() == 1:  # a device with only a few episodes adds more overhead than throughput
        devices = devices[: config.episodes_per_update // max(8, config.group_size)]
    return devices if config.split_episodes and not config.per_step and run_count < len(devices) else None


def _evaluate_run(
    options: EvaluationOptions, agent: Agent, seed: jax.Array, state: State, due: jax.Array, in_training: jax.Array
) -> Evaluation:
    # Training, each evaluation within it, and the evaluation after it all use different keys.
    root_key = jax.random.key(seed, impl="threefry2x32")
    training_key = jax.random.key_data(jax.random.fold_in(jax.random.fold_in(root_key, 2), state.update))
    final_key = jax.random.key_data(jax.random.fold_in(root_key, 1))
    key = wrap_threefry_key(jnp.where(in_training, training_key, final_key))

    def evaluate_state(state: State, key: jax.Array) -> Evaluation:
        return agent.evaluate(state, key, **options._asdict())

    def skip_evaluation(*_: Any) -> Evaluation:
        return agent.evaluator.make_empty_evaluation(options.num_episodes)

    if not agent.estimator.backend.is_traceable:
        return evaluate_state(state, key) if due else skip_evaluation()

    def evaluate_if_due(_: object, due: jax.Array, state: State, key: jax.Array) -> tuple[tuple, Evaluation]:
        return (), jax.lax.cond(due, evaluate_state, skip_evaluation, state, key)

    _, evaluation = vmap_sequentially(evaluate_if_due, (), due, state, key)
    return evaluation
