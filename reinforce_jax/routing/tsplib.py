"""The TSPLIB and CVRPLIB formats for instances and solutions."""

import re
from typing import Any

import numpy as np

from reinforce_jax.routing.distances import METRICS
from reinforce_jax.routing.instances import Instance, Solution

# Any other field may be a constraint, and is rejected.
_SUPPORTED_FIELDS = {
    "type", "dimension", "capacity", "edge_weight_type", "edge_weight_format", "node_coord_type", "display_data_type",
    "node_coord", "demand", "depot", "display_data",
}  # fmt: skip
_CONSTRAINT_DESCRIPTIONS = {
    "distance": "a limit on a route's length",
    "vehicles_max_distance": "a limit on a route's length",
    "service_time": "service times",
    "time_window": "time windows",
    "vehicles": "a limit on the number of vehicles",
    "fixed_edges": "edges that must be used",
}
_FREE_TEXT = re.compile(r"^\s*(NAME|COMMENT)\s*:.*$", re.MULTILINE)
_SIGNATURE = re.compile(r"^\s*((DIMENSION|EDGE_WEIGHT_TYPE)\s*:|NODE_COORD_SECTION)", re.MULTILINE | re.IGNORECASE)


def is_tsplib(text: str) -> bool:
    return bool(_SIGNATURE.search(text))


def parse_tsplib(text: str, metric: str | None = None) -> Instance:
    # Comments are removed first, because vrplib stops at the letters EOF even within one.
    text, _, remainder = _FREE_TEXT.sub("", text.upper()).partition("EOF")
    if is_tsplib(remainder):
        raise ValueError("Another instance follows EOF. Put each instance in a separate file.")
    if "NODE_COORD_SECTION" not in text:
        raise ValueError("It has no coordinates, which the policy requires. Add a NODE_COORD_SECTION.")
    if "EDGE_WEIGHT_SECTION" in text:
        raise ValueError(
            "The policy does not support a distance matrix. To use the coordinates, "
            "remove the EDGE_WEIGHT_SECTION and set EDGE_WEIGHT_TYPE : EUC_2D."
        )
    fields = _parse_fields(text)
    has_demands = "CVRP" in str(fields.get("type")) or bool(fields.keys() & {"demand", "capacity"})
    nodes = _parse_node_ids(text, "NODE_COORD_SECTION", "x", "y")
    # One vehicle for a tour, or one for each customer, is not a binding constraint.
    if isinstance(count := fields.get("vehicles"), int) and (count >= len(nodes) - 1 if has_demands else count == 1):
        del fields["vehicles"]
    _reject_constraints(fields)
    metric = metric or str(fields.get("edge_weight_type", "missing"))
    if metric not in METRICS:
        raise ValueError(f"Its EDGE_WEIGHT_TYPE is {metric}. Give one of {', '.join(filter(str.isupper, METRICS))}.")
    if (dimension := fields.get("dimension", len(nodes))) != len(nodes):
        raise ValueError(f"Its DIMENSION is {dimension}, but it lists {len(nodes)} nodes. Is the file truncated?")
    if not has_demands:
        return Instance(fields["node_coord"], metric=metric, nodes=nodes)
    if not fields.keys() >= {"demand", "capacity"}:
        raise ValueError("A CVRP needs both a CAPACITY and a DEMAND_SECTION. Add the missing one.")
    demand_nodes = _parse_node_ids(text, "DEMAND_SECTION", "demand")
    if sorted(demand_nodes) != sorted(nodes):
        raise ValueError("DEMAND_SECTION and NODE_COORD_SECTION list different nodes. Give each node one row in both.")
    demand_by_node = dict(zip(demand_nodes, fields["demand"], strict=True))
    depots = (fields["depot"] + 1).tolist() if "depot" in fields else nodes[:1]  # vrplib has subtracted 1
    if len(depots) != 1 or depots[0] not in nodes:
        raise ValueError(f"Its DEPOT_SECTION lists {depots}. The policy supports one depot: give one node id.")
    demands = [demand_by_node[node] for node in nodes]
    return Instance(fields["node_coord"], demands, fields["capacity"], nodes.index(depots[0]), metric, nodes)


def format_tour(instance: Instance, solution: Solution, name: str) -> list[str]:
    """Return the lines of a `.tour` file. Its ids must be positive integers, so others become 1-based indices."""
    has_valid_ids = all(isinstance(node, int) and node > 0 for node in instance.nodes)
    tour = solution.routes[0] if has_valid_ids else [index + 1 for index in instance.to_cycles(solution.routes)[0]]
    unrounded_cost = instance.find_unrounded_cost(solution.routes)
    comment = f"Length = {solution.cost}" + ("" if unrounded_cost is None else f", unrounded {unrounded_cost}")
    header = [f"NAME : {name}", f"COMMENT : {comment}", "TYPE : TOUR", f"DIMENSION : {len(tour)}"]
    return [*header, "TOUR_SECTION", *map(str, tour), "-1", "EOF"]


def format_routes(instance: Instance, solution: Solution) -> list[str]:
    """Return the lines of a `.sol` file, which numbers the customers from 1 and skips the depot."""
    cycles = instance.to_cycles(solution.routes)
    routes = [[index + (index < instance.depot) for index in cycle[1:]] for cycle in cycles]
    lines = [f"Route #{number}: {' '.join(map(str, route))}" for number, route in enumerate(routes, 1)]
    unrounded_cost = instance.find_unrounded_cost(solution.routes)
    return [*lines, f"Cost {solution.cost}"] + ([] if unrounded_cost is None else [f"Unrounded_cost {unrounded_cost}"])


def _parse_fields(text: str) -> dict[str, Any]:
    try:
        from vrplib.parse import parse_vrplib
    except ImportError as error:
        raise ValueError('TSPLIB files are read by vrplib. Run: pip install "reinforce-jax[routing]"') from error
    try:
        return parse_vrplib(text, compute_edge_weights=False)
    except (ValueError, RuntimeError, TypeError) as error:
        raise ValueError(f"It is not valid TSPLIB ({error}). Write KEY : VALUE lines, then the sections.") from error


def _reject_constraints(fields: dict[str, Any]) -> None:
    if unsupported := [name for name in fields if name not in _SUPPORTED_FIELDS]:
        text = " and ".join(f"{_CONSTRAINT_DESCRIPTIONS.get(name, 'a field')} ({name.upper()})" for name in unsupported)
        raise ValueError(f"It has {text}, which the policy does not support. Remove non-binding fields, or use PyVRP.")
    if not re.match(r"(TSP|CVRP)\b", problem_type := str(fields.get("type", "TSP"))):
        raise ValueError(f"Its TYPE is {problem_type}, which the policy does not support. Give a TSP or a CVRP.")


def _parse_node_ids(text: str, section: str, *columns: str) -> list[int]:
    """Validate the rows of `section` and return their first column, which vrplib drops."""
    nodes = []
    for line in map(str.strip, text.partition(section)[2].splitlines()[1:]):
        if "_SECTION" in line:
            break
        if line and not line.startswith("#"):
            try:
                np.array(line.split(), float).reshape(1 + len(columns))
                nodes.append(int(line.split()[0]))
            except ValueError as error:
                hint = f"Give a node id and its {' and '.join(columns)}, with a point as the decimal mark."
                raise ValueError(f"{section} has the row {line!r}. {hint}") from error
    return nodes
