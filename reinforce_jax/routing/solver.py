"""Solving of instances with a trained policy: multistart greedy decoding, then optional active search."""

import gc
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from reinforce_jax.agents.agent import Agent
from reinforce_jax.agents.state import State
from reinforce_jax.experiment.experiment import Experiment, load_run
from reinforce_jax.routing.augmentation import SYMMETRY_COUNT, augment_instance, make_environment, select_best_solution
from reinforce_jax.routing.decoding import SEARCH_EPISODES, RoutingDecoder
from reinforce_jax.routing.instances import Instance, Solution
from reinforce_jax.utils.memory import get_free_memory
from reinforce_jax.utils.tree_paths import get_leaves_by_name
from reinforce_jax.utils.validation import check_count, check_range

type TrainedRun = str | os.PathLike | Experiment | tuple[Agent, State]

_TSP_FIELDS = {"coordinates", "position", "trajectory", "action_mask"}
_CVRP_FIELDS = _TSP_FIELDS | {"demands", "unvisited_nodes", "capacity"}
_MAX_NODES_FOR_BATCHED_SYMMETRIES = 200  # larger instances are decoded one symmetry at a time
_MAX_CACHED_DECODERS = 4  # each holds about 40 MiB
# JAX's internal caches retain 7 MiB for each size, without a bound. Clearing them recompiles every function.
_CLEAR_CACHES_PERIOD = 32
_compilation_counter = itertools.count(1)
_MAX_UPDATES_WITHOUT_IMPROVEMENT = 150
_BYTES_PER_NODE_PAIR, _BYTES_PER_EPISODE_NODE = 150, 350  # upper estimates


class Solver:
    """Solves instances with a policy trained on Jumanji's TSP or CVRP. The last four sizes stay compiled.

    Args:
        run: a run directory, the result of `train` or `load_run`, or a pair `(agent, state)`.
        seconds: the duration of active search (Bello et al. 2017) on each instance, excluding compilation.
        starts: the maximum number of first nodes to decode from. Default: all.
    """

    def __init__(self, run: TrainedRun, *, seconds: float = 0.0, starts: int | None = None) -> None:
        check_range("seconds", seconds, 0)
        if starts is not None:
            check_count("starts", starts, 2)
        if not isinstance(run, tuple):
            run = (run if isinstance(run, Experiment) else load_run(run)).select()
        self._agent, state = run
        self._variables, self._search_seconds, self._max_starts = state.weights, seconds, starts
        fields = set(get_leaves_by_name(self._agent.estimator.policy.environment.observation))
        if fields not in (_TSP_FIELDS, _CVRP_FIELDS):
            raise ValueError("This policy does not build routes. Train one on jumanji/TSP-v1 or jumanji/CVRP-v1.")
        self._problem_type = "CVRP" if fields == _CVRP_FIELDS else "TSP"
        self._decoders: dict[int, RoutingDecoder] = {}

    def check(self, instance: Instance) -> None:
        """Raise `ValueError` if `instance` does not match the policy or does not fit in memory. Compiles nothing."""
        if (problem_type := "CVRP" if instance.has_depot else "TSP") != self._problem_type:
            raise ValueError(
                f"This is a {problem_type} instance, {'with' if instance.has_depot else 'without'} demands and a "
                f"capacity, but the policy was trained on {self._problem_type}. Use a jumanji/{problem_type}-v1 run."
            )
        size = len(instance)
        required_bytes = (_BYTES_PER_NODE_PAIR * size + _BYTES_PER_EPISODE_NODE * self._count_starts(instance)) * size
        if self._search_seconds:  # search stores every observation, and the encoder's activations for the gradient
            required_bytes = max(required_bytes, (4 * _BYTES_PER_NODE_PAIR + 60 * SEARCH_EPISODES) * size**2)
        if required_bytes > (free_bytes := get_free_memory()):
            raise ValueError(
                f"Its {size:,} nodes do not fit in memory: they need {required_bytes / 2**30:,.1f} GiB, and "
                f"{free_bytes / 2**30:,.1f} GiB is free. Reduce starts and omit seconds, or use LKH or PyVRP."
            )

    def solve(self, instance: Instance, progress: Callable[[float], None] = lambda fraction: None) -> Solution:
        """Return the best feasible `Solution` of `instance`. `progress` receives the completed fraction of the work."""
        self.check(instance)
        if len(instance) <= (2 if instance.has_depot else 3):  # there is only one solution
            route = [node for i, node in enumerate(instance.nodes) if not instance.has_depot or i != instance.depot]
            return instance.checked([route] if route else [])
        best = Solution(math.inf, [])
        for fraction, candidate in self._generate_candidates(instance):
            best = candidate if candidate.cost < best.cost else best
            progress(fraction)
        return instance.checked(best.routes)

    def _get_decoder(self, instance: Instance) -> RoutingDecoder:
        """Look the decoder up in a least-recently-used cache, by the size of `instance`."""
        decoder = self._decoders.pop(len(instance), None)
        if decoder is None:
            if len(self._decoders) == _MAX_CACHED_DECODERS:
                del self._decoders[next(iter(self._decoders))]
                gc.collect()  # decoders are in reference cycles, and the collector cannot see the size of compiled code
            if next(_compilation_counter) % _CLEAR_CACHES_PERIOD == 0:
                jax.clear_caches()
            env, env_params = make_environment(instance)
            decoder = RoutingDecoder(self._agent, self._variables, env, env_params, self._count_starts(instance))
        self._decoders[len(instance)] = decoder
        return decoder

    def _count_starts(self, instance: Instance) -> int:
        return min(len(instance) - instance.has_depot, self._max_starts or len(instance))

    def _generate_candidates(self, instance: Instance) -> Iterator[tuple[float, Solution]]:
        """Yield the completed fraction of the work and the best solution of each compiled call."""
        decoder, augmented = self._get_decoder(instance), augment_instance(instance)
        decoding_fraction = 0.1 if self._search_seconds else 1.0
        call_count = 1 if len(instance) <= _MAX_NODES_FOR_BATCHED_SYMMETRIES else SYMMETRY_COUNT
        for call_number, coordinates in enumerate(np.split(augmented.coordinates, call_count), 1):
            actions, is_finite = jax.device_get(decoder.decode(augmented._replace(coordinates=coordinates)))
            if not is_finite:
                raise ValueError("The policy outputs NaN on this instance. Use another run, or train again.")
            yield decoding_fraction * call_number / call_count, select_best_solution(instance, actions)
        if not self._search_seconds:
            return
        start_time = None
        for solution in _run_active_search(decoder, instance):
            start_time = start_time or time.perf_counter()  # excludes the first update, which compiles
            search_fraction = min((time.perf_counter() - start_time) / self._search_seconds, 1)
            yield decoding_fraction + (1 - decoding_fraction) * search_fraction, solution
            if search_fraction == 1:
                return


def _run_active_search(decoder: RoutingDecoder, instance: Instance) -> Iterator[Solution]:
    """Yield the best solution of each update indefinitely, restarting from the trained policy on convergence."""
    augmented = augment_instance(instance)
    for attempt in itertools.count():
        buffer, state = decoder.begin_search(attempt)
        best_cost, updates_without_improvement = math.inf, 0
        while updates_without_improvement < _MAX_UPDATES_WITHOUT_IMPROVEMENT:
            buffer, state, actions = decoder.search(buffer, state, augmented)
            solution = select_best_solution(instance, np.asarray(actions))
            updates_without_improvement += 1
            if solution.cost < best_cost * (1 - 1e-9):
                best_cost, updates_without_improvement = solution.cost, 0
            yield solution


def solve(
    run: TrainedRun,
    coordinates: Any,
    demands: Any = None,
    capacity: Any = None,
    *,
    metric: str = "euclidean",
    seconds: float = 0.0,
    starts: int | None = None,
) -> Any:
    """Solve TSP or CVRP instances by decoding from every first node under the eight symmetries of the square.

    Args:
        run, seconds, starts: as for `routing.Solver`, which keeps its compiled programs between calls.
        coordinates: `[n, 2]` or `[instances, n, 2]`, in any unit.
        demands: `[n]` or `[instances, n]`, for a CVRP. The first point is then the depot, with a demand of 0.
        capacity: a scalar or `[instances]`.
        metric: as for `routing.Instance`.

    Returns:
        The best `Solution`, or a list of them for a batch. Routes are lists of point indices.
    """
    solver = Solver(run, seconds=seconds, starts=starts)
    if np.ndim(coordinates) != 3:
        return solver.solve(Instance(coordinates, demands, capacity, metric=metric))

    def broadcast(name: str, value: Any, rank: int) -> Any:
        if np.ndim(value) <= rank:
            return [value] * len(coordinates)
        if len(value) != len(coordinates):
            raise ValueError(f"{name} has {len(value)} rows, for {len(coordinates)} instances. Give one for each.")
        return value

    batch = zip(coordinates, broadcast("demands", demands, 1), broadcast("capacity", capacity, 0), strict=True)
    instances = [Instance(*fields, metric=metric) for fields in batch]
    return [solver.solve(instance) for instance in instances]
