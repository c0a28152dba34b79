"""Instance files, metrics and feasibility. No test here compiles a JAX program."""

import errno
import io
import math
import os

import numpy as np
import pytest
import vrplib

from reinforce_jax.routing import Instance, Solution, draw_solution, read_instance, write_solution
from reinforce_jax.routing.augmentation import augment_instance
from reinforce_jax.routing.distances import METRICS

TSP = """NAME : GEOFF
COMMENT : no EOF here, and no DEMAND_SECTION
TYPE : TSP
DIMENSION : 3
EDGE_WEIGHT_TYPE : EUC_2D
NODE_COORD_SECTION
7 0 0
3 1200.5 0
9 1200.5 4.25
EOF
"""
CVRP = """TYPE : CVRP
DIMENSION : 4
EDGE_WEIGHT_TYPE : EUC_2D
CAPACITY : 10
NODE_COORD_SECTION
1 3 0
2 0 0
3 3 4
4 0 -5
DEMAND_SECTION
4 7
3 6
2 0
1 4
DEPOT_SECTION
2
-1
EOF
"""
POINTS = [[0, 0], [1200.5, 0], [1200.5, 4.25]]


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (path := tmp_path / "file").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_instance(path, **options)

    return read_text


@pytest.mark.parametrize(
    ("metric", "a", "b", "length"),
    [
        ("euclidean", (0, 0), (1.5, 2), 2.5),
        ("EUC_2D", (0, 0), (1.5, 2), 3),  # rounds half up
        ("EUC_2D", (0, 0), (1, 1), 1),
        ("CEIL_2D", (0, 0), (1, 1), 2),
        ("FLOOR_2D", (0, 0), (2, 2), 2),
        ("EXACT_2D", (0, 0), (1, 1), 1414),
        ("MAN_2D", (0, 0), (-3, 4), 7),
        ("MAX_2D", (0, 0), (3, -4), 4),
        ("ATT", (0, 0), (30, 40), 16),  # √250 is 15.8
        ("ATT", (0, 0), (10, 30), 10),
        ("great_circle", (0, 179.5), (0, -179.5), 6371.0088 * math.pi / 180),
    ],
)
def test_metrics(metric, a, b, length):
    assert Instance([a, b], metric=metric).checked([[0, 1]]).cost == pytest.approx(2 * length)


def test_geo_follows_the_formula_of_tsplib():
    def to_radians(x):
        return 3.141592 * (int(x) + 5 * (x - int(x)) / 3) / 180

    for a, b in np.random.default_rng(0).uniform(-80, 80, (50, 2, 2)).round(2):
        (north, east), (other_north, other_east) = map(to_radians, a), map(to_radians, b)
        q1, q2, q3 = math.cos(east - other_east), math.cos(north - other_north), math.cos(north + other_north)
        assert METRICS["GEO"].compute_lengths(a, b) == int(
            6378.388 * math.acos(((1 + q1) * q2 - (1 - q1) * q3) / 2) + 1
        )


def test_projection_preserves_distances_across_the_antimeridian():
    points = np.array([[70, 179], [70, -179], [71, 180], [69.5, 179.5]])
    metric = METRICS["great_circle"]
    projected = 6371.0088 * metric.project_to_plane(points)
    assert np.linalg.norm(projected[:, None] - projected, axis=-1) == pytest.approx(
        metric.compute_lengths(points[:, None], points), 1e-3
    )


@pytest.mark.parametrize("text", [TSP, TSP.lower(), "\ufeff" + TSP.replace(" ", "\t").replace("\n", "\t\r\n")])
def test_tsplib_node_ids_and_metric_are_preserved(read_text, text):
    assert read_text(text).checked([[9, 7, 3]]).cost == 1201 + 1201 + 4
    assert read_text(text, metric="euclidean").checked([[9, 7, 3]]).cost == pytest.approx(2405.2575)


def test_demands_match_node_ids_for_any_depot_index(read_text, tmp_path):
    instance = read_text(CVRP)
    assert instance.demands.tolist() == [4, 0, 6, 7] and instance.depot == 1
    solution = instance.checked([[1, 3], [4]])
    assert solution.cost == 12 + 10
    write_solution(tmp_path / "out.sol", instance, solution)
    assert vrplib.read_solution(tmp_path / "out.sol") == {"routes": [[1, 2], [3]], "cost": 22}


@pytest.mark.parametrize(
    ("routes", "message"),
    [([[1, 3]], "node 4 0 times"), ([[1, 3], [4, 1]], "node 1 2 times"), ([[1, 4], [3]], "capacity"),
     ([[1, 2, 3], [4]], "node 2 1 times"), ([[1, 3], [4], [5]], "no node 5")],
)  # fmt: skip
def test_infeasible_routes_are_not_written(read_text, tmp_path, routes, message):
    with pytest.raises(ValueError, match=message):
        write_solution(tmp_path / "out.sol", read_text(CVRP), Solution(0, routes))
    assert not (tmp_path / "out.sol").exists()


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("0,0\n1200.5,0\n1200.5,4.25", [1, 2, 3]),
        ("# metres, from the gate\n0 0\n1.2005e3   0\n1200.5 4.25\n", [1, 2, 3]),
        ("0,0,0\n1,1200.5,0\n2,1200.5,4.25", [0, 1, 2]),
        ("0;0\n1200,5;0\n1200,5;4,25", [1, 2, 3]),
        ("\ufeffStops of May\r\n\r\nY (m);X (m);ID;;\r\n0;0;7;;\r\n;;\r\n0;1.200,5;3\r\n4,25;1.200,5;9", [7, 3, 9]),
        ('name,x,y\n"Gate, north",0,0\nCafé,"1,200.5",0\n#3,1200.5,4.25\n'.encode("cp1252"), [1, 2, 3]),
        ("# x y\n0 0\n1200.5 0\n1200.5 4.25\n", [1, 2, 3]),
        ("# x y\n1 0 0\n2 1200.5 0\n3 1200.5 4.25\n", [1, 2, 3]),
        (
            'sep=,\n# the "new" stops, "May\n"x\n(m)",y,note\n0,0,"a\nb" \n1200.5,0\n"x\n(m)",y,note\n1200.5,4.25',
            [1, 2, 3],
        ),
        ("x,y,weight,timezone\n0,0,5,CET\n1200.5,0,6,CET\n1200.5,4.25,7,CET", [1, 2, 3]),
        ("street,number,id,x,y\nA,5,7,0,0\nB,5,3,1200.5,0\nC,6,9,1200.5,4.25", [7, 3, 9]),
        ("No.,x,y\n7,0,0\n3,1200.5,0\n9,1200.5,4.25", [7, 3, 9]),
        ("id,x,y\nZürich,0,0\nB,1200.5,0\nC,1200.5,4.25", ["Zürich", "B", "C"]),
        ("id\tx\ty\nA\t0\t0\nB\t1200.5\t0\n007\t1200.5\t4.25\n", ["A", "B", "007"]),
    ],
)
def test_csv_dialects_give_the_same_points(read_text, text, nodes):
    instance = read_text(text)
    assert (instance.coordinates.tolist(), instance.nodes, instance.metric) == (POINTS, nodes, "euclidean")


def test_csv_with_degrees_and_demands(read_text):
    instance = read_text("lon,lat,demand\n10,0,0\n11,0,0.1\n12,0,0.2\n", capacity=0.3)
    assert instance.checked([[2, 3]]).cost == pytest.approx(4 * 111.195, 1e-5)
    assert read_text("lat;lon\n52,520;13,405").coordinates.tolist() == [[52.52, 13.405]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CVRP.replace("DEPOT_SECTION", "TIME_WINDOW_SECTION\n1 0 9\nDEPOT_SECTION"), "time windows"),
        ("DISTANCE : 20\n" + CVRP, "limit on a route's length"),
        ("VEHICLES : 2\n" + CVRP, "number of vehicles"),
        (CVRP.replace("CVRP", "OVRP"), "TYPE is OVRP"),
        (CVRP.replace("4 7", "4 11"), "Node 4 has 11.*above the capacity of 10"),
        (CVRP.replace("4 7", "4 -1"), "Node 4 has -1"),
        (CVRP.replace("4 7\n", ""), "different nodes"),
        (CVRP.replace("2\n-1", "2\n3\n-1"), "one depot"),
        (CVRP.replace("CAPACITY : 10\n", ""), "CAPACITY"),
        ("DIMENSION: 2\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_SECTION\n0 1 0\nEOF", "no coordinates"),
        (TSP.replace("9 1200.5 4.25\n", ""), "truncated"),
        (TSP.replace("4.25", "4,25"), "the row '9 1200.5 4,25'"),
        (TSP.replace("4.25", "nan"), "Node 9"),
        (TSP.replace("9 1200", "3 1200"), "Node 3 is listed more than once"),
        (TSP.replace("EUC_2D", "XRAY1"), "XRAY1"),
        (TSP + TSP, "Another instance"),
        (TSP.encode("utf-16"), "UTF-8"),
        ("", "no coordinates"),
        ("x,y\n", "no coordinates"),
        ("x,y,due date\n0,0,5", "time windows"),
        ("x,y,demand\n0,0,0\n1,1,1", "--capacity"),
        ("x,y\n0,0\n1,\n", "Line 3 has '' for y"),
        ("#N/A,1\n0,0\n1,1\n", "Line 1 has '#N/A' for x"),
        ("x,y\n0,0\n1,5,2,5\n", "Line 3 has 4 cells"),
        ("x;y\n0;0\n1,200;5\n", "thousands or decimals"),
        ("name,x,y\na,1,2\nb,3,4\nTotal,4,6", "Line 4 looks like a total"),
        ("5,1,2\n3,4,9\n", "does not identify.*--columns"),
        ("a,b\n3,4\n", r"\['a', 'b'\].*--columns"),
        ("0,1\n565,575\n25,185\n", r"\['0', '1'\].*--columns"),
        (",0,1\n0,565,575\n1,25,185\n", "--columns"),
        ("0,1,2\n1,565,575\n2,25,185\n", "--columns"),
        ("1,2\n565.0,575.0\n25.0,185.0\n", "--columns"),
        ("stop id x y weight\n1 0 0 5\n2 3 4 5\n", "Line 2 has 4 cells"),
        ("# x y\n5 6 1\n7 8 1\n", "Line 2 has 3 cells"),
        ("1,2\nx,y\n3,4\n", "above its header"),
        ("id,x,y\n1,0,0\n# 2,3,4\n", "Line 3 looks like a total or a comment"),
        ('x,y,note\n0,0,a\n1,1,"b\n2,2,c\n3,3,d\n', "Line 3 is not CSV"),
        ('x,y,note\n0,0,a\n1,1,"\n2,2,"\n3,3,d\n', "Line 3 is not CSV"),
        ("x,y,x\n0,0,1\n", "'x' is ambiguous.*--columns"),
        ("node,customer id,x,y\n1,5,0,0\n", "'customer id' is ambiguous.*--columns"),
        ("street,number,x,y\nA,5,0,0\n", "'number' is ambiguous.*--columns"),
        ("id,x,y\nZürich,0,0\n".encode("cp1252"), "Line 2.*UTF-8"),
        ("x,y,z\n0,0,1\n", "'z'.*--columns"),
        ("x,y,demand,capacity\n0,0,0,5\n1,1,1,6\n", "capacities"),
        ('lat,lon,demand,capacity\n1,2,0,"1,200"\n', "thousands or decimals"),
        ("VEHICLES : 2\n" + TSP, "number of vehicles"),
        ("VEHICLES : 1\n" + CVRP, "number of vehicles"),
        ("lat,lon\n120,30\n", "latitude first"),
    ],
)
def test_invalid_files_raise_specific_errors(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


CITIES = [[565, 575], [25, 185], [345, 750]]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("names", [["x", "y"], ["x", "y", "weight"], ["id", "x", "y"], ["weight", "y", "x"]])
def test_the_header_of_savetxt_names_the_columns(read_text, names, delimiter):
    values = {"x": [565, 25, 345], "y": [575, 185, 750], "weight": [1, 2, 3], "id": [1, 2, 3]}
    for number_format in ("%.18e", "%d"):
        table = np.transpose([values[name] for name in names])
        np.savetxt(file := io.StringIO(), table, number_format, delimiter, header=delimiter.join(names))
        assert read_text(file.getvalue()).coordinates.tolist() == CITIES


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("0,1\n5,6\n0,1\n", {0: "x", 1: "y"}, [[5, 6], [0, 1]]),
        ("0,1\n5,6\n", ["x", "y"], [[0, 1], [5, 6]]),
        (",0,1\n0,5,6\n1,7,8\n", {"0": "x", "1": "y"}, [[5, 6], [7, 8]]),
        ("Report\nRechts;Hoch\n5,5;6\n", {"Rechts": "x", "Hoch": "y"}, [[5.5, 6]]),
        ("# a,b\n5,6\n", {"a": "y", "b": "x"}, [[6, 5]]),
        ("# x y\n5,6\n", ["x", "y"], [[5, 6]]),
        ("x,y,x\n5,6,7\n", ["ignore", "y", "x"], [[7, 6]]),
        ("x,y,z\n5,6,7\n", {"z": "ignore"}, [[5, 6]]),
        ("x,y,a,b\n5,6,7,8\n", {"a": "longitude", "b": "latitude"}, [[8, 7]]),
    ],
)
def test_columns_assign_roles(read_text, text, columns, expected):
    assert read_text(text, columns=columns).coordinates.tolist() == expected


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("x,y,kg\n5,6,7\n", {"kilos": "ignore"}, "kilos"),
        ("x,y,kg\n5,6,7\n", {"kg": "load"}, "load.*The roles are"),
        ("5,6\n7,8\n", {"a": "x", "b": "y"}, "does not identify"),
        ("5,6,7\n", ["x", "y"], "3 cells"),
        (TSP, ["x", "y"], "applies to CSV"),
    ],
)
def test_invalid_columns_are_rejected(read_text, text, columns, message):
    with pytest.raises(ValueError, match=message):
        read_text(text, columns=columns)


def make_table(name, cells, demands=(0, 0, 2)):
    rows = zip(CITIES, demands, cells, strict=True)
    return f"x,y,demand,{name}\n" + "".join(f"{x},{y},{demand},{cell}\n" for (x, y), demand, cell in rows)


@pytest.mark.parametrize(
    ("name", "cells"),
    [("open", [0, 8, 9]), ("end", ["", "", 9]), ("vehicles", [2, "n/a", "-"]), ("max_distance", ["90 km"] * 3),
     ("until", ["", "08:00", "9:30 PM"]), ("start", ["2024-05-01 08:00"] * 3), ("", [1, 2, 3])],
)  # fmt: skip
def test_an_unrecognised_numeric_column_of_a_vehicle_table_needs_a_role(read_text, name, cells):
    text = make_table(f"{name},note", cells)
    with pytest.raises(ValueError, match=f"'{name}'.*--columns"):
        read_text(text, capacity=5)
    assert read_text(text, capacity=5, columns={name: "ignore"}).demands.tolist() == [0, 0, 2]


@pytest.mark.parametrize("index_name", ["", "#", "Unnamed: 0"])
def test_a_vehicle_table_may_have_a_row_index_and_other_names(read_text, index_name):
    text = f"{index_name},x,y,kg,address\n0,0,0,0,1 High Street\n1,3,4,2,2 Depot Road\n"
    with pytest.raises(ValueError, match="'kg'.*--columns"):
        read_text(text, capacity=5)
    assert read_text(text, capacity=5, columns={"kg": "demand"}).checked([[2]]).cost == 10


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [("is_depot", [0, 1, 0], 1), ("Depot", [False, True, False], 1), ("depot", ["", "x", ""], 1),
     ("type", ["customer", "Depot", "customer"], 1), ("id", ["A", "depot", "B"], 1),
     ("name", ["Main depot", "Mill", "Home Depot"], 0), ("visited", ["2024-05-01"] * 3, 0)],
)  # fmt: skip
def test_the_marked_depot_is_used(read_text, name, cells, expected):
    assert read_text(make_table(name, cells), capacity=5).depot == expected


@pytest.mark.parametrize(
    ("name", "cells"),
    [("type", ["depot", "depot", "stop"]), ("is_depot", [1, 1, 0]), ("name", ["Depot North", "Depot South", "Mill"]),
     ("name", ["Mill", "Warehouse", "School"])],
)  # fmt: skip
def test_several_possible_depots_are_rejected(read_text, name, cells):
    with pytest.raises(ValueError, match=r"Lines \[2, 3\]"):
        read_text(make_table(name, cells), capacity=5)


def test_x_is_the_longitude_on_a_great_circle(read_text):
    expected = 2 * 6371.0088 * math.acos(0.75)  # a quarter of the way around the 60th parallel, and back
    for text in ("X,Y\n0,60\n90,60\n", "x,y,lat,lon\n1,2,60,0\n3,4,60,90\n"):
        assert read_text(text, metric="great_circle").checked([[1, 2]]).cost == pytest.approx(expected)
    with pytest.raises(ValueError, match="--columns"):
        read_text("0,60\n90,60\n", metric="great_circle")


def test_tsplib_accepts_non_binding_vehicle_limits_and_comments_in_any_encoding(read_text):
    assert len(read_text("VEHICLES : 1\n" + TSP)) == 3 and len(read_text("VEHICLES : 3\n" + CVRP)) == 4
    assert len(read_text(TSP.replace("GEOFF", "Grötschel").encode("cp1252"))) == 3


@pytest.mark.parametrize(
    ("metric", "point", "expected"),
    [("EUC_2D", (1, 1), 8**0.5), ("CEIL_2D", (1, 1), 8**0.5), ("MAN_2D", (1, 0.25), 2.5), ("ATT", (30, 40), 1000**0.5),
     ("EUC_2D", (0, 100.49), None), ("EUC_2D", (0, 97.49), 194.98), ("euclidean", (1, 1), None)],
)  # fmt: skip
def test_the_unrounded_cost_is_reported_where_it_differs(tmp_path, metric, point, expected):
    instance = Instance([(0, 0), point], [0, 1], 1, metric=metric)
    assert instance.find_unrounded_cost([[1]]) == pytest.approx(expected)
    write_solution(tmp_path / "out.sol", instance, instance.checked([[1]]))
    assert vrplib.read_solution(tmp_path / "out.sol").get("unrounded_cost") == pytest.approx(expected)


def test_a_solution_replaces_only_a_solution(read_text, tmp_path):
    instance = read_text(TSP)
    with pytest.raises(ValueError, match="not replaced"):
        write_solution(tmp_path / "file", instance, instance.checked([[7, 3, 9]]))
    assert (tmp_path / "file").read_text() == TSP
    for tour in ([7, 3, 9], [9, 3, 7]):
        write_solution(tmp_path / "out.tour", instance, instance.checked([tour]))
    assert "9\n3\n7" in (tmp_path / "out.tour").read_text()


@pytest.mark.parametrize(("write", "name"), [(write_solution, "out.tour"), (draw_solution, "out.png")])
def test_a_failed_write_keeps_the_previous_file(tmp_path, monkeypatch, write, name):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / name).write_text("TOUR_SECTION")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write(path, Instance(POINTS), Solution(0, [[0, 1, 2]]))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "TOUR_SECTION"


def test_augmentations_are_distinct_and_preserve_relative_distances():
    points = np.random.default_rng(0).normal(5e6, (300, 20), (9, 2))
    augmentations = augment_instance(Instance(points)).coordinates
    assert (
        len({augmentation.tobytes() for augmentation in augmentations}) == 8
        and augmentations.min() == 0
        and augmentations.max() == 1
    )
    for augmentation in augmentations:
        actual, expected = (
            np.linalg.norm(coordinates[:, None] - coordinates, axis=-1) for coordinates in (augmentation, points)
        )
        assert actual == pytest.approx(expected / np.ptp(points[:, 0]), abs=1e-6)


@pytest.mark.parametrize("capacity", [3, 7, 206, 10**6 + 3, 10**12 + 1])
def test_scaled_demands_fit_only_if_the_original_demands_fit(capacity):
    for first in np.random.default_rng(0).integers(1, capacity, 20).tolist():
        demands = [0, first, capacity - first, capacity - first + 1]
        _, first_load, exact_remainder, excess = augment_instance(
            Instance(np.zeros((4, 2)), demands, capacity)
        ).demands.tolist()
        assert first_load + excess > 2**30
        assert first_load + exact_remainder <= 2**30 or capacity > 2**30  # above 2**30, an exact fit may be rejected
