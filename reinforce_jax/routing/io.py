"""Reading of instance files and writing of solution files."""

import os
import re
from pathlib import Path

from reinforce_jax.experiment.storage.atomic import replace_atomically
from reinforce_jax.routing.csv_format import Columns, parse_csv
from reinforce_jax.routing.instances import Instance, Solution
from reinforce_jax.routing.tsplib import format_routes, format_tour, is_tsplib, parse_tsplib


def read_instance(
    path: str | os.PathLike, *, capacity: float | None = None, metric: str | None = None, columns: Columns = ()
) -> Instance:
    """Read a TSPLIB, CVRPLIB or CSV file.

    Args:
        path: the file. Its content determines the format, not its extension.
        capacity: the vehicle capacity, for a CSV with a demand column.
        metric: overrides the file's metric.
        columns: for a CSV, a mapping from header names to roles, or the roles of all columns in order. The roles
            are "x", "y", "latitude", "longitude", "id", "demand", "capacity", "depot" and "ignore".

    Returns:
        The `Instance`, with the file's node ids. An invalid or ambiguous file raises `ValueError`.
    """
    text = Path(path).read_text("utf-8-sig", "surrogateescape")  # ids must be UTF-8, and all other text is unused
    if "\0" in text:
        raise ValueError("It is not UTF-8 text. Save it as UTF-8, and a spreadsheet as CSV.")
    if not is_tsplib(text):
        return parse_csv(text, metric, capacity, columns)
    if columns:
        raise ValueError("--columns applies to CSV, and this is a TSPLIB file. Omit --columns.")
    instance = parse_tsplib(text, metric)
    if capacity not in (None, instance.capacity):
        raise ValueError(f"capacity is {capacity:g}, which differs from the file's. Change its CAPACITY instead.")
    return instance


def write_solution(path: str | os.PathLike, instance: Instance, solution: Solution) -> None:
    """Write a tour in TSPLIB's `.tour` format, or vehicle routes in CVRPLIB's `.sol` format, atomically.

    Args:
        path: the output file. An existing file is replaced only if it contains a solution.
        instance: the solved instance. A `.sol` file numbers its customers from 1.
        solution: feasible routes. Their cost is recomputed.
    """
    path = Path(path)
    if path.is_file() and not re.search(rb"\A\Z|^(Route #|Cost |TOUR_SECTION)", path.read_bytes(), re.MULTILINE):
        raise ValueError(f"{path} exists and does not contain a solution, so it is not replaced. Give another path.")
    solution = instance.checked(solution.routes)
    lines = format_routes(instance, solution) if instance.has_depot else format_tour(instance, solution, path.name)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", "utf-8")
