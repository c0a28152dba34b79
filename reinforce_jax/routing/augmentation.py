"""Conversion of an instance to symmetry-augmented initial states, and of the policy's actions to routes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reinforce_jax.environments.registry import make_by_name
from reinforce_jax.rollouts.initial_states import InitialStates
from reinforce_jax.routing.distances import METRICS
from reinforce_jax.routing.instances import Instance, Solution

SYMMETRY_COUNT = 8
# The environment's capacity is a static integer. Scaling all demands to one capacity avoids recompilation.
_SCALED_CAPACITY = 2**30


class AugmentedInstance(NamedTuple):
    """The symmetry augmentations of one instance in the unit square, with the depot first."""

    coordinates: np.ndarray  # [augmentations, n, 2]
    demands: np.ndarray | None  # [n], relative to _SCALED_CAPACITY


def make_environment(instance: Instance) -> tuple[Any, Any]:
    if instance.has_depot:
        return make_by_name("jumanji/CVRP-v1", {"num_nodes": len(instance) - 1, "max_capacity": _SCALED_CAPACITY})
    return make_by_name("jumanji/TSP-v1", {"num_cities": len(instance)})


def augment_instance(instance: Instance) -> AugmentedInstance:
    """Apply the symmetries of the square. Both axes have one scale, which preserves the optimal routes."""
    node_order = _get_node_order(instance)
    points = METRICS[instance.metric].project_to_plane(instance.coordinates)[node_order]
    x, y = ((points - points.min(0)) / (np.ptp(points, axis=0).max() or 1)).T
    symmetries = [pair for u in (x, 1 - x) for v in (y, 1 - y) for pair in ((u, v), (v, u))]
    demands = _scale_demands(instance)[node_order] if instance.has_depot else None
    return AugmentedInstance(np.array(symmetries, np.float32).mT, demands)


def make_initial_states(env: Any, augmented: AugmentedInstance) -> InitialStates:
    def reset_to(coordinates: jax.Array) -> tuple[Any, Any]:
        observation, state = env.reset(jax.random.key(0))
        observation, state = observation._replace(coordinates=coordinates), state.replace(coordinates=coordinates)
        if (demands := augmented.demands) is None:
            return observation, state
        return observation._replace(demands=demands / _SCALED_CAPACITY), state.replace(demands=demands)

    return jax.vmap(reset_to)(jnp.asarray(augmented.coordinates))


def select_best_solution(instance: Instance, actions: np.ndarray) -> Solution:
    """Convert the cheapest episode of `actions`, which are `[N, T]` and 0 after an episode has ended."""
    cycles = _get_node_order(instance)[np.pad(actions, [(0, 0), (int(instance.has_depot), 0)])]
    lengths = instance.compute_cycle_lengths(cycles)
    cycle = cycles[lengths.argmin()]
    if instance.has_depot:
        routes = [route[1:] for route in np.split(cycle, np.flatnonzero(cycle == instance.depot))]
    else:
        routes = [np.roll(cycle, -cycle.argmin())]
    return Solution(lengths.min(), [[instance.nodes[index] for index in route] for route in routes if len(route)])


def _get_node_order(instance: Instance) -> np.ndarray:
    """Return the index in `instance` of each of the environment's nodes."""
    return np.roll(np.arange(len(instance)), -instance.depot if instance.has_depot else 0)


def _scale_demands(instance: Instance) -> np.ndarray:
    # Rounding down keeps an exact fit feasible. It is safe if the smallest overload exceeds the total rounding error.
    fractions = instance.compute_demand_fractions()
    common_denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    round_demand = math.floor if common_denominator * len(fractions) <= _SCALED_CAPACITY else math.ceil
    return np.array([round_demand(fraction * _SCALED_CAPACITY) for fraction in fractions], np.int32)
