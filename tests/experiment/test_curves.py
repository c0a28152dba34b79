"""Intervals and figures, from logs whose expected values are known."""

import numpy as np
import pytest

import reinforce_jax as rj
from reinforce_jax.experiment.reports.plots import plot_learning_curves
from reinforce_jax.experiment.reports.statistics import summarize_returns
from reinforce_jax.experiment.storage.run_directory import RunDirectory


def create_run_directory(path, rows, evaluations=(), **settings):
    path.mkdir()
    directory = RunDirectory(path)
    directory.create(rj.preset("CartPole-v1", **settings))
    directory.append_log("metrics", rows)
    directory.append_log("evaluations", evaluations)
    return path


def make_rows(seed, steps, values, metric="episode_return"):
    pairs = enumerate(zip(np.asarray(steps).tolist(), np.asarray(values).tolist(), strict=True), 1)
    return [{"seed": seed, "update": update, "env_steps": x, metric: y} for update, (x, y) in pairs]


def get_band_at(axes, x):
    vertices = axes.collections[0].get_paths()[0].vertices
    return vertices[vertices[:, 0] == x, 1].min(), vertices[vertices[:, 0] == x, 1].max()


def test_summaries():
    report = summarize_returns(np.array([[0, 2], [2, 2], [3, 3], [100, 88]], float))
    assert (report["mean_return"], report["iqm_return"]) == (25, 2.5)
    assert summarize_returns(np.array([[1.0], [3.0]]))["interval"] == pytest.approx([2 - 12.7062, 2 + 12.7062])
    assert summarize_returns(np.ones((1, 1)))["interval"] is None


@pytest.mark.parametrize("shape", [(2, 4), (3, 4), (5, 4), (10, 4), (1, 3), (1, 30)])
def test_the_interval_of_eval_has_95_percent_coverage(shape):
    rng = np.random.default_rng(0)
    seed_effects = rng.normal(size=(2000, shape[0], 1)) * (shape[0] > 1)
    intervals = np.array(
        [summarize_returns(returns)["interval"] for returns in 7 + seed_effects + rng.normal(size=(2000, *shape))]
    )
    assert np.mean((intervals[:, 0] < 7) & (intervals[:, 1] > 7)) == pytest.approx(0.95, abs=0.015)  # 3 standard errors


@pytest.mark.parametrize("seeds", [2, 5])
def test_the_band_of_plot_has_95_percent_coverage(tmp_path, seeds):
    rng, covered = np.random.default_rng(0), []
    for repetition in range(6):
        rows = [row for seed in range(seeds) for row in make_rows(seed, range(1, 151), rng.normal(size=150))]
        axes = plot_learning_curves([create_run_directory(tmp_path / str(repetition), rows)]).axes[0]
        covered += [low < 0 < high for low, high in (get_band_at(axes, x) for x in range(1, 151))]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.022)  # 3 standard errors


def test_the_entire_run_is_shown_with_the_seeds_that_remain(tmp_path):
    steps = np.arange(1, 401)
    rows = [
        row
        for seed, steps_per_update in enumerate([10, 500, 500])
        for row in make_rows(seed, steps_per_update * steps, [steps_per_update] * 400)
    ]
    curves, count_axes = plot_learning_curves([create_run_directory(tmp_path / "run", rows)]).axes
    (xs, mean), remaining = curves.lines[0].get_data(), count_axes.lines[0].get_ydata()
    assert xs[-1] == 200_000 and 4000 in xs
    assert mean == pytest.approx(np.where(xs <= 4000, 1010 / 3, 500))
    assert remaining.tolist() == np.where(xs <= 4000, 3, 2).tolist()


def test_evaluations_at_unequal_steps_share_an_axis_that_ends_at_the_budget(tmp_path):
    steps = [np.array([100, 400, 900]), np.array([200, 300, 950])]
    evaluations = [
        row for seed in (0, 1) for row in make_rows(seed, steps[seed], (seed + 1) * steps[seed], "mean_return")
    ]
    last = [row for seed in (0, 1) for row in make_rows(seed, [1010 + seed], [0])]
    directory = create_run_directory(tmp_path / "run", last, evaluations, total_steps=1000, eval_every=1)
    (axes,) = plot_learning_curves([directory]).axes
    assert axes.lines[0].get_xydata().tolist() == [
        [200, 300],
        [300, 450],
        [400, 600],
        [900, 1350],
        [950, 1400],
        [1000, 1400],
    ]
    assert axes.get_ylabel() == "Evaluation return"
    assert plot_learning_curves([directory], evaluations=False).axes[0].get_ylabel() == "Episode return"


def test_each_entry_of_an_array_gets_a_panel(cli, tmp_path):
    directory = create_run_directory(tmp_path / "run", make_rows(0, [1, 2], [[1, 5], [2, 6]], "info.cost"))
    panels = plot_learning_curves([directory], "info.cost").axes
    assert {axes.get_ylabel(): axes.lines[0].get_ydata().tolist() for axes in panels} == {
        "info.cost[0]": [1, 2],
        "info.cost[1]": [5, 6],
    }
    assert [axes.get_ylabel() for axes in plot_learning_curves([directory], "info.cost[1]").axes] == ["info.cost[1]"]
    assert "Did you mean 'info.cost[" in cli("plot", directory, "--metric", "info.cost[2]", fails=True)
    assert "Set eval_every" in cli("plot", directory, "--metric", "mean_return", fails=True)
    for name, start in {"a.pdf": b"%PDF", "a.svg": b"<?xml", "a.png": b"\x89PNG"}.items():
        cli("plot", directory, "--metric", "info.cost[0]", "--out", name)
        assert (tmp_path / name).read_bytes().startswith(start)


def test_a_large_sweep_gets_a_panel_for_each_value_of_its_last_setting(tmp_path):
    sweep = {"gamma": [0.1, 0.2, 0.3], "hidden": [[1], [9]]}
    rows = [
        {"gamma": gamma, "hidden": hidden} | row
        for gamma in sweep["gamma"]
        for hidden in sweep["hidden"]
        for row in make_rows(0, [1, 2 * hidden[0]], [gamma * hidden[0]] * 2)
    ]
    figure = plot_learning_curves([create_run_directory(tmp_path / "run", rows, sweep=sweep)])
    narrow, wide = figure.axes
    assert (narrow.get_title(), wide.get_title()) == ("CartPole-v1, hidden [1]", "CartPole-v1, hidden [9]")
    assert [line.get_ydata()[0] for line in wide.lines] == pytest.approx([0.9, 1.8, 2.7])
    assert narrow.axis() == wide.axis()
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.texts] == ["gamma 0.1", "gamma 0.2", "gamma 0.3"]
    colors = [[line.get_color() for line in lines] for lines in (narrow.lines, wide.lines, legend.get_lines())]
    assert colors[0] == colors[1] == colors[2] and len(set(colors[0])) == 3
