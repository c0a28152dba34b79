"""An evaluation's report as text."""

import statistics
from typing import Any

from reinforce_jax.experiment.reports.logs import flatten_field
from reinforce_jax.experiment.sweeps import format_label, format_value

type Report = dict[str, Any]
_MAX_ENTRIES = 8


def format_report(report: Report) -> str:
    lines = [
        _format_heading(report),
        *(_format_table(report["sweep"]) if "sweep" in report else _format_summary(report)),
    ]
    for failure in report["failed"]:
        label = format_label({name: value for name, value in failure.items() if name not in ("update", "cause")})
        lines.append(f"Excluded: {label}, with a non-finite {failure['cause']} at update {failure['update']}")
    return "\n".join(lines)


def _format_heading(report: Report) -> str:
    updates = report["seed_updates"] or [report["update"]]
    update_range = f"{min(updates):,} to " * (min(updates) < max(updates)) + f"{max(updates):,}"
    envs = dict.fromkeys(
        point["settings"].get("env", report["env"]) for point in report.get("sweep", [{"settings": {}}])
    )
    modes = [{True: "greedy", False: "sampled", None: "greedy or sampled"}[report["greedy"]]]
    modes += [f"best of {report['best_of']}"] * (report["best_of"] > 1) + ["multistart"] * report["multistart"]
    episodes = f", {report['episodes']:,} episodes a seed" if report["episodes"] else ""
    policy_text = ", best policies," * (report["policy"] == "best")
    return f"{', '.join(envs)}{policy_text} after {update_range} updates{episodes} ({', '.join(modes)})"


def _format_summary(report: Report) -> list[str]:
    if report["mean_return"] is None:
        return ["Evaluated return: no finite run"]
    over = f"{len(report['seeds'])} seeds" if report["over"] == "seeds" else "episodes"
    interval = f", 95% interval {_format_interval(report)} over {over}" if report["interval"] else ""
    lines = [f"Evaluated return: mean {report['mean_return']:.5g}, IQM {report['iqm_return']:.5g}{interval}"]
    if report["truncated"]:
        lines.append(f"Truncated by the time limit: {_format_percentage(report['truncated'])} of episodes")
    return lines + [f"{name}: mean {value}" for name, value in _format_tracked_entries(report).items()]


def _format_table(points: list[Report]) -> list[str]:
    """One row for each point, the best first. It is also a Markdown table."""
    envs = list(dict.fromkeys(point["settings"].get("env") for point in points))
    points = sorted(
        points, key=lambda point: (envs.index(point["settings"].get("env")), point["rank"] or len(points) + 1)
    )
    rows = [_format_cells(point) for point in points]
    header = list(dict.fromkeys(name for row in rows for name in row))
    table = [header, *([row.get(name, "") for name in header] for row in rows)]
    table = [[cell.replace("|", r"\|") for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in table]


def _format_cells(point: Report) -> dict[str, str]:
    cells = {"rank": str(point["rank"] or "")}
    cells |= {name: format_value(value) for name, value in point["settings"].items()}
    if point["mean_return"] is None:
        return cells | {"mean": "no finite run"}
    return cells | {
        "mean": f"{point['mean_return']:.5g}",
        "95% interval": _format_interval(point) + " over episodes" * (point["over"] == "episodes")
        if point["interval"]
        else "",
        "IQM": f"{point['iqm_return']:.5g}",
        "seeds": str(len(point["seeds"])),
        "steps": f"{statistics.fmean(point['seed_steps']):,.0f}",
        "truncated": _format_percentage(point["truncated"]),
        **_format_tracked_entries(point),
    }


def _format_interval(point: Report) -> str:
    return "[{:.5g}, {:.5g}]".format(*point["interval"])


def _format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def _format_tracked_entries(point: Report) -> dict[str, str]:
    cells = {}
    for field in (name for name in point if name.startswith("info.")):
        numbers = flatten_field(point, field)
        if len(numbers) > _MAX_ENTRIES:
            cells[field] = f"of {len(numbers)} entries: see --json"
        else:
            cells |= {name: "not finite" if value is None else f"{value:.5g}" for name, value in numbers.items()}
    return {format_value(name): text for name, text in cells.items()}
