"""Plots of solutions."""

import os
from pathlib import Path

from reinforce_jax.experiment.storage.atomic import replace_atomically
from reinforce_jax.routing.distances import METRICS
from reinforce_jax.routing.instances import Instance, Solution


def draw_solution(path: str | os.PathLike, instance: Instance, solution: Solution, title: str = "") -> None:
    """Plot the routes of a solution, and write the figure atomically.

    Args:
        path: the output file. Its extension selects PNG (the default), PDF or SVG.
        instance: the solved instance.
        solution: its routes and cost.
        title: text that precedes the cost in the figure's title.
    """
    from matplotlib.figure import Figure  # slow to import

    metric = METRICS[instance.metric]
    points = metric.project_to_plane(instance.coordinates)
    figure = Figure(figsize=(6, 6), dpi=150)
    axes = figure.add_subplot()
    for cycle in instance.to_cycles(solution.routes):
        axes.plot(*points[[*cycle, cycle[0]]].T, marker="o", markersize=3, linewidth=1)
    if instance.has_depot:
        axes.plot(*points[instance.depot], marker="s", markersize=8, color="black")
    axes.set_aspect("equal", "datalim")
    if metric.to_radians is not None:  # projected coordinates have no meaningful unit
        axes.set_axis_off()
    prefix = f"{title}: " if title else ""
    axes.set_title(f"{prefix}cost {instance.format_cost(solution)}", parse_math=False, usetex=False)
    with replace_atomically(path if Path(path).suffix else f"{path}.png") as temporary_path:
        figure.savefig(temporary_path, bbox_inches="tight")
