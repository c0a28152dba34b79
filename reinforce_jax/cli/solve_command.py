"""The `solve` command."""

import contextlib
import itertools
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from reinforce_jax.routing import Instance, Solution, Solver, draw_solution, read_instance, write_solution

_LOG_INTERVAL_SECONDS = 10


def solve_files(solver: Solver, arguments: Namespace) -> int:
    """Validate all files, then solve the valid ones. Return the exit status, which is 2 if any file failed."""
    columns = _parse_columns(arguments.columns)
    for output_directory in filter(None, (arguments.solutions, arguments.pictures)):
        output_directory.mkdir(parents=True, exist_ok=True)
    instances: list[tuple[str, Instance]] = []
    failed_files: list[str] = []
    for file in arguments.files:
        with _report_errors(file, failed_files):
            instance = read_instance(file, capacity=arguments.capacity, metric=arguments.metric, columns=columns)
            solver.check(instance)
            instances.append((file, instance))
    for number, (file, instance) in enumerate(instances, 1):
        with _report_errors(file, failed_files):
            with _show_progress(f"{file} ({number} of {len(instances)})") as report_progress:
                solution = solver.solve(instance, report_progress)
            print((_format_json if arguments.json else _format_text)(file, instance, solution), flush=True)
            if arguments.solutions:
                path = _find_unused_path(arguments.solutions, file, ".sol" if instance.has_depot else ".tour")
                write_solution(path, instance, solution)
                print(f"Wrote {path}", file=sys.stderr)
            if arguments.pictures:
                path = _find_unused_path(arguments.pictures, file, ".png")
                draw_solution(path, instance, solution, Path(file).name)
                print(f"Wrote {path}", file=sys.stderr)
    return 2 if failed_files else 0


def _parse_columns(values: list[str]) -> dict[str, str] | list[str]:
    """Commas separate items too, except in a single NAME=ROLE, whose name may contain them."""
    items = [item for value in values for item in ([value] if value.count("=") == 1 else value.split(","))]
    if not any("=" in item for item in items):
        return items
    if not all("=" in item for item in items):
        raise ValueError(f"--columns is {items}. Give only NAME=ROLE or only roles, and put the files before the flag.")
    return {name: role for name, _, role in (item.rpartition("=") for item in items)}


@contextlib.contextmanager
def _report_errors(file: str, failed_files: list[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        hint = ". Check the path and its permissions." if isinstance(error, OSError) else ""
        print(f"error: {file}: {error}{hint}", file=sys.stderr)
        failed_files.append(file)


def _format_json(file: str, instance: Instance, solution: Solution) -> str:
    fields = {"file": file, **solution._asdict(), "unrounded_cost": instance.find_unrounded_cost(solution.routes)}
    return json.dumps({name: value for name, value in fields.items() if value is not None})


def _format_text(file: str, instance: Instance, solution: Solution) -> str:
    routes = (" ".join(map(str, route)) for route in solution.routes)
    return "\n  ".join([f"{file}: cost {instance.format_cost(solution)}", *routes])


def _find_unused_path(output_directory: Path, file: str, suffix: str) -> Path:
    """Avoid existing files, which may be best known solutions or belong to another instance with the same name."""
    counters = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (output_directory / f"{Path(file).stem}{counter}{suffix}" for counter in counters)
    return next(path for path in paths if not os.path.lexists(path))


@contextlib.contextmanager
def _show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Write to standard error: a transient bar on a terminal, and otherwise a periodic log line."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    description = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TaskProgressColumn(), description
    bar = progress.Progress(*columns, console=console, disable=not console.is_terminal, transient=True)
    task, last_log_time = bar.add_task(title, total=None), time.monotonic()

    def report_progress(fraction: float) -> None:
        nonlocal last_log_time
        bar.update(task, total=1, completed=fraction)
        if not console.is_terminal and time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            print(f"{fraction:4.0%}  {title}", file=sys.stderr)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report_progress
