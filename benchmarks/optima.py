"""Exact solvers, LKH, PyVRP and greedy heuristics for Knapsack, TSP and CVRP. Each gives one instance's return."""

import numpy as np
from scipy import optimize, sparse
from scipy.spatial import distance_matrix

_EXACT_OPTIONS = {"mip_rel_gap": 0}
_LENGTH_SCALE = 10**6  # LKH and PyVRP require integer lengths


def solve_knapsack_exactly(weights, values, budget):
    constraint = optimize.LinearConstraint(weights[None], ub=budget)
    return -optimize.milp(-values, constraints=constraint, integrality=1, bounds=(0, 1), options=_EXACT_OPTIONS).fun


def solve_knapsack_greedily(weights, values, budget):
    """Take items by value per weight, skipping those that no longer fit."""
    total = 0.0
    for item in np.argsort(-values / weights):
        if weights[item] <= budget:
            budget, total = budget - weights[item], total + values[item]
    return total


def solve_tsp_exactly(coordinates):
    """Solve an integer program with degree constraints, and add subtour constraints until one tour remains."""
    city_count = len(coordinates)
    first, second = np.triu_indices(city_count, 1)
    lengths, cities = distance_matrix(coordinates, coordinates)[first, second], np.arange(city_count)[:, None]
    constraints = [optimize.LinearConstraint((first == cities) | (second == cities), 2, 2)]
    while True:
        result = optimize.milp(lengths, constraints=constraints, integrality=1, bounds=(0, 1), options=_EXACT_OPTIONS)
        is_selected = result.x > 0.5
        graph = sparse.coo_array(
            (np.ones(city_count), (first[is_selected], second[is_selected])), (city_count, city_count)
        )
        tour_count, tour_labels = sparse.csgraph.connected_components(graph, directed=False)
        if tour_count == 1:
            return -result.fun
        for inside in tour_labels == np.arange(tour_count)[:, None]:
            constraints.append(optimize.LinearConstraint(inside[first] & inside[second], ub=inside.sum() - 1))


def solve_tsp_greedily(coordinates):
    """The nearest neighbour heuristic."""
    distances, tour = distance_matrix(coordinates, coordinates), [0]
    while len(tour) < len(coordinates):
        tour.append(min(set(range(len(coordinates))) - set(tour), key=lambda city: distances[tour[-1], city]))
    return -distances[tour, np.roll(tour, 1)].sum()


def _compute_tour_length(points):
    return np.linalg.norm(points - np.roll(points, 1, 0), axis=1).sum()


def solve_tsp_with_lkh(coordinates, runs):
    import elkai

    cities = {str(city): tuple(point) for city, point in enumerate((coordinates * _LENGTH_SCALE).tolist())}
    return -_compute_tour_length(coordinates[[int(city) for city in elkai.Coordinates2D(cities).solve_tsp(runs)]])


def solve_cvrp_with_pyvrp(coordinates, demands, capacity, iterations):
    """The first point is the depot."""
    import pyvrp.stop

    distances = np.rint(distance_matrix(coordinates, coordinates) * _LENGTH_SCALE / 100).astype(np.int64)
    # Its penalty for a unit of overload is bounded, so loads are scaled as lengths are.
    problem = pyvrp.ProblemData(
        [pyvrp.Location(x, y) for x, y in coordinates.tolist()],
        [pyvrp.Client(node, delivery=[100 * int(demands[node])]) for node in range(1, len(demands))],
        [pyvrp.Depot(0)],
        [pyvrp.VehicleType(len(demands) // 2, capacity=[100 * int(capacity)])],
        [distances],
        [np.zeros_like(distances)],
    )
    best = pyvrp.solve(problem, pyvrp.stop.MaxIterations(iterations), collect_stats=False).best
    return -best.distance() * 100 / _LENGTH_SCALE if best.is_feasible() else np.nan
