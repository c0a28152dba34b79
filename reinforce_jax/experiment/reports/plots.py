"""Learning curves as a figure."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.reports.curves import Curve, read_curves
from reinforce_jax.experiment.reports.statistics import compute_confidence_interval
from reinforce_jax.experiment.storage.atomic import replace_atomically
from reinforce_jax.experiment.storage.run_directory import RunDirectory
from reinforce_jax.experiment.sweeps import format_label

if TYPE_CHECKING:  # Matplotlib is slow to import
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

X_LABELS = {"env_steps": "Environment steps", "update": "Updates"}
_Y_LABELS = {"mean_return": "Evaluation return", "mean_length": "Evaluation episode length"}
_MAX_PANELS, _MAX_COLUMNS, _MAX_BANDS = 12, 3, 4
# Okabe and Ito's colours, which are distinguishable with common color vision deficiencies.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is literal
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.6,
}


class _Panel(NamedTuple):
    env: str
    entry: str  # of the metric
    setting: str  # the swept setting and its value, if each value has a panel


class _Line(NamedTuple):
    name: str
    curve: Curve


def plot_learning_curves(
    directories: Sequence[Path], metric: str | None = None, x: str = "env_steps", evaluations: bool | None = None
) -> Figure:
    """The mean over seeds of each run and setting, with its 95% interval, in a panel for each environment.

    By default it shows the return: that of the evaluations if every directory has some, and otherwise that of training.
    """
    import matplotlib
    from matplotlib.figure import Figure

    run_directories = [RunDirectory(Path(directory)) for directory in directories]
    configs = [directory.read_config() for directory in run_directories]
    if evaluations is None:
        all_evaluated = all(next(directory.read_log("evaluations"), None) for directory in run_directories)
        evaluations = metric in (*_Y_LABELS, "truncated") if metric else all_evaluated
    metric = metric or ("mean_return" if evaluations else "episode_return")
    panels = _group_into_panels(run_directories, configs, "evaluations" if evaluations else "metrics", metric, x)
    columns = min(len(panels), _MAX_COLUMNS if len(panels) != 4 else 2)
    rows, (width, height) = -(-len(panels) // columns), (6.4, 4.0) if len(panels) == 1 else (4.2, 3.4)
    lines = [line for panel_lines in panels.values() for line in panel_lines]
    styles = _assign_styles(lines)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(dpi=200, layout="constrained")
        grid_spec = figure.add_gridspec(rows, columns)
        some_end_early = any(np.isnan(line.curve.values).any() for line in lines)
        main_axes: dict[_Panel, Axes] = {}
        for index, (panel, panel_lines) in enumerate(panels.items()):
            heights = [5, 1] if some_end_early else [1]
            panel_spec = grid_spec[divmod(index, columns)].subgridspec(len(heights), 1, height_ratios=heights)
            axes_stack = list(panel_spec.subplots(sharex=True, squeeze=False)[:, 0])
            _draw_panel(axes_stack, panel_lines, styles)
            axes_stack[0].set(title=", ".join(filter(None, [panel.env, panel.setting])))
            axes_stack[0].set(ylabel=_get_y_label(panel.entry, evaluations))
            axes_stack[-1].set(xlabel=X_LABELS[x])
            main_axes[panel] = axes_stack[0]
        for key in {(panel.env, panel.entry) for panel in panels}:
            group = [panel for panel in panels if (panel.env, panel.entry) == key]
            _share_limits([main_axes[panel] for panel in group], [line for panel in group for line in panels[panel]])
        legend_rows = _add_legend(figure, lines, styles, width * columns)
        figure.set_size_inches(width * columns, height * rows + 0.2 * (legend_rows + 1))
    return figure


def write_figure(figure: Figure, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context(_STYLE), replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, bbox_inches="tight")


def _group_into_panels(
    run_directories: list[RunDirectory], configs: list[Config], log: str, metric: str, x: str
) -> dict[_Panel, list[_Line]]:
    names = [directory.path.resolve().name for directory in run_directories]
    if len(set(names)) < len(names):
        names = [str(directory.path) for directory in run_directories]
    panels: dict[_Panel, list[_Line]] = {}
    panel_setting = _choose_panel_setting(configs)
    for name, directory, config in zip(names, run_directories, configs, strict=True):
        for curve in read_curves(directory, config, log, metric, x):
            line_point = {key: value for key, value in curve.point.items() if key not in ("env", panel_setting)}
            setting = format_label(line_point)
            text = f"{name} {setting}".strip() if len(run_directories) > 1 or not setting else setting
            title = format_label({panel_setting: curve.point[panel_setting]}) if panel_setting else ""
            panel = _Panel(curve.point.get("env", config.env), curve.metric, title)
            panels.setdefault(panel, []).append(_Line(text, curve))
    if len(entries := list(dict.fromkeys(panel.entry for panel in panels))) > _MAX_PANELS:
        raise ValueError(f"{metric} has {len(entries)} entries, too many to draw. Choose one: --metric '{entries[0]}'.")
    return panels


def _choose_panel_setting(configs: list[Config]) -> str | None:
    """Many bands in one panel hide each other. The last swept setting then gets a panel for each value."""
    sweeps = [{name: values for name, values in config.sweep.items() if name != "env"} for config in configs]
    line_count = sum(math.prod(map(len, sweep.values())) for sweep in sweeps)
    shared = [name for name in sweeps[0] if all(1 < len(sweep.get(name, ())) <= _MAX_PANELS for sweep in sweeps)]
    return shared[-1] if shared and line_count > max(_MAX_BANDS, len(sweeps[0][shared[-1]])) else None


def _draw_panel(axes_stack: list[Axes], lines: list[_Line], styles: dict[str, Any]) -> None:
    """The curves in the first axes, and in the second, if there is one, the number of active seeds."""
    from matplotlib import ticker

    axes = axes_stack[0]
    for name, curve in lines:
        style, seed_counts = styles[name], np.sum(~np.isnan(curve.values), 0)
        mean = np.nansum(curve.values, 0) / np.where(seed_counts, seed_counts, np.nan)
        axes.plot(curve.xs, mean, marker="o" if len(curve.xs) == 1 else None, **style)
        low, high = compute_confidence_interval(curve.values)
        axes.fill_between(curve.xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
        for count_axes in axes_stack[1:]:
            count_axes.step(curve.xs, seed_counts, where="pre", linewidth=1, **style)
    for count_axes in axes_stack[1:]:
        max_count = max(1, *(len(curve.values) for _, curve in lines))
        count_axes.set(ylabel="Seeds", ylim=(0, 1.1 * max_count), yticks=[0, max_count])
    for subplot in axes_stack:
        subplot.grid(alpha=0.25, linewidth=0.5)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def _share_limits(group: list[Axes], lines: list[_Line]) -> None:
    """Give the panels of one environment and metric the same limits."""
    low, high = min(axes.get_ylim()[0] for axes in group), max(axes.get_ylim()[1] for axes in group)
    # The interval of the last two seeds can be many times wider than the range of the data.
    values = np.concatenate([line.curve.values[np.isfinite(line.curve.values)] for line in lines])
    if len(values) and (margin := 0.25 * np.ptp(values)):
        low, high = max(low, values.min() - margin), min(high, values.max() + margin)
    right = max(axes.get_xlim()[1] for axes in group)
    for axes in group:
        axes.set(xlim=(0, right), ylim=(low, high))


def _add_legend(figure: Figure, lines: list[_Line], styles: dict[str, Any], figure_width: float) -> int:
    """One legend below all panels. Returns its row count."""
    from matplotlib.lines import Line2D

    counts = list(dict.fromkeys(_format_seed_count(line.curve) for line in lines))
    labels = list(styles)
    if len(counts) > 1:  # each label then lists its seed count in each panel
        for index, name in enumerate(styles):
            panel_counts = [_format_seed_count(line.curve) for line in lines if line.name == name]
            labels[index] += f" ({panel_counts[0] if len(set(panel_counts)) == 1 else '; '.join(panel_counts)})"
    columns = int(np.clip(figure_width // (0.6 + 0.065 * max(map(len, labels))), 1, len(labels)))
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        title=f"Mean of {counts[0] if len(counts) == 1 else 'seeds'}"
        + " with its 95% interval" * (counts != ["1 seed"]),
        loc="outside lower center",
        ncols=columns,
        fontsize="small",
        title_fontsize="small",
    )
    return -(-len(labels) // columns)


def _assign_styles(lines: list[_Line]) -> dict[str, Any]:
    """By name, so that a line looks the same in every panel."""
    pairs = zip(dict.fromkeys(line.name for line in lines), itertools.cycle(itertools.product(_LINE_STYLES, _COLORS)))
    return {name: {"color": color, "linestyle": line_style} for name, (line_style, color) in pairs}


def _format_seed_count(curve: Curve) -> str:
    count = len(curve.values)
    return f"{count} seed{'s' * (count != 1)}" + f", {curve.failed_count} non-finite excluded" * bool(
        curve.failed_count
    )


def _get_y_label(metric: str, evaluations: bool) -> str:
    if metric.startswith(("info.", "(info.")):  # a user-supplied name
        return metric + " in evaluation" * evaluations
    return _Y_LABELS.get(metric, metric.replace("_", " ").capitalize())
