"""Routing instances, and the cost and feasibility of their solutions."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from reinforce_jax.routing.distances import METRICS
from reinforce_jax.utils.validation import make_unknown_name_error

type Routes = Sequence[Sequence[Hashable]]  # of node ids

_MAX_COORDINATE = 1e12  # keeps sums of rounded lengths within int64


class Solution(NamedTuple):
    """A feasible solution of an `Instance`.

    Attributes:
        cost: the total length in the instance's metric; an int if that metric rounds.
        routes: lists of the instance's `nodes`. A tour does not repeat its first city, and a route omits the depot.
    """

    cost: float
    routes: list[list[Hashable]]


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """A TSP instance or, with `demands` and a `capacity`, a CVRP instance.

    Attributes:
        coordinates: `[n, 2]`, in any unit. For a spherical metric, the latitude comes first.
        demands: `[n]`, with 0 for the depot.
        capacity: the capacity of each vehicle. The number of vehicles is unlimited.
        depot: the index of the depot.
        metric: "euclidean", "great_circle" for kilometres from degrees, or one of TSPLIB's, such as "EUC_2D".
        nodes: the `n` ids that routes use for the points. Default: their indices.

    >>> Instance([[0, 0], [3, 0], [3, 4]]).checked([[0, 2, 1]])
    Solution(cost=12.0, routes=[[0, 2, 1]])
    """

    coordinates: Any  # array-like arguments are converted to NumPy arrays
    demands: Any = None
    capacity: Any = None
    depot: int = 0
    metric: str = "euclidean"
    nodes: Sequence[Hashable] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "coordinates", _to_float_array("coordinates", self.coordinates))
        if self.coordinates.shape[1:] != (2,) or not len(self):
            raise ValueError(f"coordinates has shape {list(self.coordinates.shape)}. Give [n, 2], with n at least 1.")
        object.__setattr__(self, "nodes", np.asarray(self.nodes).tolist() or list(range(len(self))))
        if len(self.nodes) != len(self):
            raise ValueError(f"nodes has {len(self.nodes)} ids for {len(self)} points. Give one for each.")
        if duplicates := [node for node, count in collections.Counter(self.nodes).items() if count > 1]:
            raise ValueError(f"Node {duplicates[0]} is listed more than once. Give each node a unique id.")
        if self.metric not in METRICS:
            raise make_unknown_name_error("metric", str(self.metric), METRICS)
        is_in_range = (np.abs(self.coordinates) < _MAX_COORDINATE).all(1)
        self._reject_nodes(~is_in_range, "coordinates", f"Give numbers within ±{_MAX_COORDINATE:g}.")
        if self.metric == "great_circle":
            self._reject_nodes(abs(self.coordinates[:, 0]) > 90, "coordinates", "Give the latitude first, in degrees.")
        if (self.demands is None) != (self.capacity is None):
            raise ValueError("Only one of demands and capacity is set. Give both for a CVRP, or neither for a TSP.")
        if self.has_depot:
            self._validate_demands()

    def _validate_demands(self) -> None:
        object.__setattr__(self, "demands", _to_float_array("demands", self.demands))
        if (capacity := _to_float_array("capacity", self.capacity)).shape or not 0 < capacity < np.inf:
            raise ValueError(f"capacity is {self.capacity}. Give one finite number above 0.")
        object.__setattr__(self, "capacity", float(capacity))
        if self.demands.shape != (len(self),):
            raise ValueError(f"demands has shape {list(self.demands.shape)}. Give [{len(self)}], with 0 for the depot.")
        if not isinstance(self.depot, int | np.integer) or not 0 <= self.depot < len(self):
            raise ValueError(f"depot is {self.depot}. Give an index from 0 to {len(self) - 1}.")
        self._reject_nodes(~(self.demands >= 0), "demands", "Give a demand of 0 or more.")
        is_depot = np.arange(len(self)) == self.depot
        self._reject_nodes(is_depot & (self.demands > 0), "demands", "It is the depot, whose demand must be 0.")
        hint = f"That demand is above the capacity of {self.capacity:.15g}. Split it, or raise the capacity."
        self._reject_nodes(self.demands > self.capacity, "demands", hint)

    def _reject_nodes(self, is_invalid: np.ndarray, field: str, hint: str) -> None:
        if is_invalid.any():
            index = int(is_invalid.argmax())
            values = ", ".join(f"{value:.15g}" for value in np.ravel(getattr(self, field)[index]))
            raise ValueError(f"Node {self.nodes[index]} has {values} in the {field}. {hint}")

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def has_depot(self) -> bool:
        return self.demands is not None

    def checked(self, routes: Routes) -> Solution:
        """Return the `Solution` with `routes`, which are lists of `nodes`. Infeasible routes raise `ValueError`."""
        cycles = self.to_cycles(routes)
        visit_counts = collections.Counter(node for route in routes for node in route)
        for index, node in enumerate(self.nodes):
            if visit_counts[node] != (0 if self.has_depot and index == self.depot else 1):
                raise ValueError(f"The routes are not feasible: they list node {node} {visit_counts[node]} times.")
        if self.has_depot:
            fractions = self.compute_demand_fractions()
            for number, cycle in enumerate(cycles, 1):
                if sum(fractions[index] for index in cycle) > 1:
                    raise ValueError(f"The routes are not feasible: the load of route {number} exceeds the capacity.")
        elif len(routes) != 1:
            raise ValueError(f"The routes are not feasible: a tour is one route, and these are {len(routes)}.")
        return Solution(self._compute_cost(routes), [list(route) for route in routes])

    def find_unrounded_cost(self, routes: Routes) -> float | None:
        """Return the cost of `routes` without the rounding of each edge, or None if it is within 0.5% of the cost."""
        cost, unrounded_cost = self._compute_cost(routes), self._compute_cost(routes, rounded=False)
        return unrounded_cost if abs(cost - unrounded_cost) > 0.005 * min(cost, unrounded_cost) else None

    def format_cost(self, solution: Solution) -> str:
        """Return the cost of `solution` as text, with the unrounded cost where that differs."""
        unrounded_cost = self.find_unrounded_cost(solution.routes)
        return f"{solution.cost:.12g}" + ("" if unrounded_cost is None else f" (unrounded {unrounded_cost:.7g})")

    def to_cycles(self, routes: Routes) -> list[list[int]]:
        """Convert each route from node ids to point indices, starting with the depot if there is one."""
        index_by_node = {node: index for index, node in enumerate(self.nodes)}
        if unknown_nodes := [node for route in routes for node in route if node not in index_by_node]:
            raise ValueError(f"The routes are not feasible: the instance has no node {unknown_nodes[0]}.")
        prefix = [self.depot] if self.has_depot else []
        return [prefix + [index_by_node[node] for node in route] for route in routes]

    def compute_cycle_lengths(self, cycles: np.ndarray, rounded: bool = True) -> np.ndarray:
        """Return the lengths `[...]` of `cycles`, which are point indices `[..., T]`. A self-loop has length 0."""
        successors = np.roll(cycles, -1, -1)
        lengths = METRICS[self.metric].compute_lengths(self.coordinates[cycles], self.coordinates[successors], rounded)
        return np.where(cycles == successors, 0, lengths).sum(-1)

    def compute_demand_fractions(self) -> list[Fraction]:
        """Divide each demand by the capacity in exact decimal arithmetic, so that 0.1 + 0.2 fits in 0.3."""
        return [Fraction(str(demand)) / Fraction(str(self.capacity)) for demand in self.demands.tolist()]

    def _compute_cost(self, routes: Routes, rounded: bool = True) -> float:
        return sum(self.compute_cycle_lengths(np.array(cycle), rounded).item() for cycle in self.to_cycles(routes))


def _to_float_array(name: str, values: object) -> np.ndarray:
    try:
        return np.array(values, np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not numeric ({error}). Give numbers, in rows of equal length.") from error
