"""The progress bar."""

import contextlib
import statistics
from collections.abc import Iterator
from typing import Any

from reinforce_jax.experiment.experiment import Experiment
from reinforce_jax.experiment.intervals import get_progress
from reinforce_jax.experiment.training import Callback

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def open_progress_bar() -> Iterator[Callback]:
    """A callback that shows the return and the speed on standard error: as a bar, or without a terminal as lines."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=False, auto_refresh=False
    )
    task = bar.add_task("compiling", total=None)
    return_text, last_print_time = "", 0.0

    def show_progress(run: Experiment, rows: list[dict[str, Any]]) -> None:
        nonlocal return_text, last_print_time
        if returns := [row["episode_return"] for row in rows[-max(len(run.labels), 10) :] if "skipped" not in row]:
            return_text = f"return {statistics.fmean(returns):.5g}  "
        fraction = get_progress(run)
        text = f"update {run.update}  {return_text}{run.steps_played / run.train_seconds:,.0f} steps/s"
        bar.update(task, total=1, completed=fraction, description=text, refresh=True)
        is_due = run.train_seconds - last_print_time >= _SECONDS_BETWEEN_LINES or fraction == 1
        if is_due and not console.is_terminal:
            last_print_time = run.train_seconds
            console.print(f"{fraction:4.0%}  {text}")

    with bar:
        yield show_progress
