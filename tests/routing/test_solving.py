"""Tests of `solve` against exhaustive search and reference costs, with small untrained policies."""

import itertools
import json
import math
import types
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from test_files import CVRP, TSP
from toy_environments import KEY

import reinforce_jax as rj
from reinforce_jax.routing import Instance, Solver, solver

SMALL_SETTINGS = {
    "network_kwargs": {"width": 8, "layers": 0, "heads": 1},
    "episodes_per_update": 16,
    "optimizer": "sgd",
}


def make_untrained_run(env, **settings):
    agent = rj.preset(env, **SMALL_SETTINGS | settings).agent()
    return agent, agent.init(KEY)


def compute_tour_length(points, order):
    return sum(math.dist(points[a], points[b]) for a, b in zip(order, [*order[1:], order[0]], strict=True))


@pytest.fixture(scope="module")
def tsp_solver():
    return Solver(make_untrained_run("jumanji/TSP-v1"))


@pytest.fixture(scope="module")
def cvrp_run():
    return make_untrained_run("jumanji/CVRP-v1")


def test_tours_are_optimal_in_any_unit_and_compile_once(tsp_solver, caplog):
    tsp_solver.solve(Instance(np.eye(6, 2)))
    with jax.log_compiles():
        for points in np.random.default_rng(0).random((5, 6, 2)):
            optimal_cost = min(
                compute_tour_length(points, [0, *order]) for order in itertools.permutations(range(1, 6))
            )
            cost, (tour,) = tsp_solver.solve(Instance(points))
            assert sorted(tour) == list(range(6)) and cost == pytest.approx(compute_tour_length(points, tour))
            assert cost <= 1.03 * optimal_cost
            assert tsp_solver.solve(Instance(points * 4096 + 2**23)).cost == pytest.approx(4096 * cost)
    assert not caplog.records


@pytest.mark.parametrize(
    ("points", "cost"),
    [([[1, 2]], 0), ([[0, 0], [3, 4]], 10), ([[0, 0], [3, 0], [3, 4]], 12), ([[5, 5]] * 6, 0),
     ([[x, 7] for x in (3, 0, 5, 1, 4, 2)], 10), ([[0, 0], [3, 0], [3, 4]] * 2, 12)],
)  # fmt: skip
def test_few_repeated_or_collinear_points(tsp_solver, points, cost):
    solution = tsp_solver.solve(Instance(points))
    assert solution.cost == pytest.approx(cost) and sorted(solution.routes[0]) == list(range(len(points)))


@pytest.mark.slow
def test_a_large_instance_is_decoded_one_symmetry_at_a_time(tsp_solver, monkeypatch):
    instance, fractions = Instance(np.random.default_rng(1).random((6, 2))), []
    batched = tsp_solver.solve(instance)
    monkeypatch.setattr(solver, "_MAX_NODES_FOR_BATCHED_SYMMETRIES", 5)
    assert tsp_solver.solve(instance, fractions.append).cost == pytest.approx(batched.cost)
    assert fractions == [i / 8 for i in range(1, 9)]


def test_only_the_most_recently_used_sizes_stay_compiled(tsp_solver, monkeypatch):
    created, cleared_at = [], []

    class FakeDecoder:
        def __init__(self, *arguments):
            self.cycle = self
            created.append(weakref.ref(self))

        def decode(self, augmented):
            return np.arange(augmented.coordinates.shape[1])[None], True

    monkeypatch.setattr(solver, "RoutingDecoder", FakeDecoder)
    monkeypatch.setattr(solver, "make_environment", lambda instance: (None, None))
    monkeypatch.setattr(tsp_solver, "_decoders", {})
    monkeypatch.setattr(solver, "_compilation_counter", itertools.count(30))
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared_at.append(len(created)))
    for size in (4, 5, 6, 7, 4, 8, 4):
        tsp_solver.solve(Instance(np.eye(size, 2)))
    assert [reference() is not None for reference in created] == [True, False, True, True, True]
    assert cleared_at == [2]


@pytest.mark.slow
def test_search_improves_feasible_routes_without_changing_the_policy(cvrp_run, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=itertools.count(1).__next__)  # one second for each update
    monkeypatch.setattr(solver, "time", clock)
    monkeypatch.setattr(solver, "_MAX_UPDATES_WITHOUT_IMPROVEMENT", 20)
    rng = np.random.default_rng(0)
    points, demands = rng.normal(0, 50, (13, 2)), [*rng.integers(1, 9, 4), 0, *rng.integers(1, 9, 8)]
    instance, search_solver, fractions = Instance(points, demands, 17, depot=4), Solver(cvrp_run, seconds=60), []
    cost, routes = search_solver.solve(instance, fractions.append)
    assert sorted(sum(routes, [4])) == list(range(13))
    assert all(sum(demands[node] for node in route) <= 17 for route in routes)
    assert cost == pytest.approx(sum(compute_tour_length(points, [4, *route]) for route in routes))
    assert len(fractions) == 61 and fractions == sorted(fractions) and fractions[-1] == 1
    assert search_solver.solve(instance) == (cost, routes)
    monkeypatch.setattr(search_solver, "_search_seconds", 0)
    assert cost < search_solver.solve(instance).cost


def test_a_batch_of_arrays_with_a_capacity_for_each(cvrp_run):
    points = [[0, 0], [10, 0], [10, 0], [10, 0]]
    solutions = rj.solve(cvrp_run, [points] * 3, [0, 0.1, 0.1, 0.1], [0.1, 0.2, 0.29])
    assert [solution.cost for solution in solutions] == [60, 40, 40]


def test_unsupported_inputs_are_rejected_before_compilation(tsp_solver, cvrp_run):
    with pytest.raises(ValueError, match="CVRP instance.*trained on TSP"):
        tsp_solver.solve(Instance(np.eye(2), [0, 1], 1))
    with pytest.raises(ValueError, match="TSP instance.*trained on CVRP"):
        rj.solve(cvrp_run, np.eye(2))
    with pytest.raises(ValueError, match="300,000 nodes do not fit in memory"):
        tsp_solver.solve(Instance(np.zeros((300_000, 2))))
    with pytest.raises(ValueError, match=r"shape \[2, 5\]"):
        rj.solve(cvrp_run, np.zeros((2, 5)))
    with pytest.raises(ValueError, match="does not build routes"):
        Solver(make_untrained_run("jumanji/Knapsack-v1"))
    with pytest.raises(ValueError, match="only the size"):
        rj.solve(make_untrained_run("jumanji/TSP-v1", network="mlp", network_kwargs={}, hidden=[2]), np.eye(6, 2))


def test_the_command_continues_after_an_invalid_file_and_overwrites_nothing(cli, capsys):
    from reinforce_jax.cli import main

    rj.train(rj.preset("jumanji/TSP-v1", env_kwargs={"num_cities": 4}, num_updates=1, **SMALL_SETTINGS), "run")
    square = "x,y\n0,0\n2,2\n0,2\n2,0\n1,0\n2,1\n"
    for name, text in {"a.tsp": TSP, "b.vrp": CVRP, "a.csv": square}.items():
        Path(name).write_text(text)
    files = ["a.tsp", "b.vrp", "missing.tsp", "a.csv"]
    assert main(["solve", "run", *files, "--json", "--solutions", "out", "--pictures", "out"]) == 2
    out, err = capsys.readouterr()
    first, second = map(json.loads, out.splitlines())
    assert first == {"file": "a.tsp", "cost": 2406, "routes": [[7, 3, 9]]}
    assert second["cost"] == 8 and second["routes"][0] in ([1, 5, 4, 6, 2, 3], [1, 3, 2, 6, 4, 5])
    assert "error: b.vrp: This is a CVRP" in err and "error: missing.tsp" in err
    assert Path("out/a.tour").read_text().endswith("TOUR_SECTION\n7\n3\n9\n-1\nEOF\n")
    assert "DIMENSION : 6" in Path("out/a-2.tour").read_text()
    assert np.asarray(Image.open("out/a-2.png")).std() > 0
    assert cli("solve", "run", "a.tsp") == "a.tsp: cost 2406\n  7 3 9\n"
    Path("c.csv").write_text("0,1,2\n0,0,a\n1,1,b\n")
    for columns in (["0=x", "1=y", "2=id"], ["0=x,1=y,2=id"]):
        output = cli("solve", "run", "c.csv", "--metric", "EUC_2D", "--columns", *columns)
        assert output == "c.csv: cost 2 (unrounded 2.828427)\n  a b\n"
    Path("d.csv").write_text("0,1\n1,2\n")
    output = cli("solve", "run", "d.csv", "--metric", "EUC_2D", "--json", "--columns", "x,y")
    assert json.loads(output) == {"file": "d.csv", "cost": 2, "routes": [[1, 2]], "unrounded_cost": 8**0.5}
