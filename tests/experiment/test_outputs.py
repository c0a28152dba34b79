"""What the commands write: never over a user's file, never partially, and with users' text kept distinct."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pytest
from conftest import TESTS
from helpers import snapshot_directory
from test_curves import create_run_directory, make_rows

import reinforce_jax as rj
from reinforce_jax.cli.tables import format_report
from reinforce_jax.experiment.reports.plots import plot_learning_curves
from reinforce_jax.experiment.reports.tensorboard import TensorBoardWriter
from reinforce_jax.experiment.storage.run_directory import RunDirectory
from reinforce_jax.experiment.sweeps import format_value


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(TESTS / "stored_runs/format_1", tmp_path / "run")


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("command", "name"),
    [("export", "policy.jaxexport"), ("plot", "curves.png"), ("render --max-frames 2", "episode.gif")],
)
def test_a_full_disk_keeps_the_previous_output(cli, run_directory, monkeypatch, command, name):
    (run_directory / name).write_text("previous")
    before = snapshot_directory(run_directory)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    message = cli(*command.split(), run_directory, fails=True)
    assert "No space left" in message and name in message and snapshot_directory(run_directory) == before


@pytest.mark.parametrize(
    ("command", "name"), [("export", "policy.onnx"), ("export", "train.py"), ("render", "a.mp4"), ("plot", "notes.txt")]
)
def test_an_output_whose_suffix_is_not_its_format_is_rejected(cli, run_directory, command, name):
    Path(name).write_text("user data")
    assert f"a suffix that {command} does not write" in cli(command, run_directory, "--out", name, fails=True)
    assert Path(name).read_text() == "user data"


@pytest.mark.parametrize("name", ["run.json", "config.toml", "curves.png", "tensorboard"])
def test_train_rejects_a_directory_with_a_file_that_it_would_replace(cli, tmp_path, name):
    (tmp_path / name).write_text('{"format": 2}')
    before = snapshot_directory(tmp_path)
    assert f"{name} exists" in cli("train", "CartPole-v1", "--out", ".", fails=True)
    assert snapshot_directory(tmp_path) == before


def test_a_directory_whose_config_could_not_be_written_can_be_used_again(tmp_path):
    directory, config = RunDirectory(tmp_path), rj.Config("CartPole-v1")
    directory.create(config)
    (tmp_path / "config.toml").unlink()
    directory.create(config)
    assert directory.read_config() == config


def test_tensorboard_keeps_names_distinct_and_starts_no_thread(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    threads = set(threading.enumerate())
    for update, name in enumerate(["a+b", "a b"], 1):  # as a run that is resumed within the same second does
        writer = TensorBoardWriter(tmp_path, update - 1, {"name": name})
        writer.write([{"name": name, "update": update, "info.cost[0]": 1, "info.cost": [2]}])
        assert set(threading.enumerate()) <= threads
        writer.close()
    data, scalars = b"".join(path.read_bytes() for path in tmp_path.iterdir()), {}
    while data:  # each record is its length, a checksum, the event and another checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        scalars |= {value.tag: (event.step, value.simple_value) for value in event.summary.value}
    assert scalars == {
        "info.cost[0]/name_a+b": (1, 1),
        "(info.cost)[0]/name_a+b": (1, 2),
        "info.cost[0]/name_a b": (2, 1),
        "(info.cost)[0]/name_a b": (2, 2),
    }


@pytest.mark.slow
def test_a_disk_error_in_the_tensorboard_file_ends_the_run_with_a_checkpoint(cli, monkeypatch):
    monkeypatch.setattr("tensorboardX.record_writer.RecordWriter.flush", raise_disk_full)
    assert "No space left" in cli(
        "train", "toy_environments:make_bandit", "--hidden", "--tensorboard", "--out", "run", fails=True
    )
    assert rj.load_run("run").update == 1


def test_different_values_have_different_text_on_one_line():
    texts = [format_value(value) for value in ["a b", "a\nb", "a b ", "", "1", 1, "true", True, "[1]", [1]]]
    assert texts == ["a b", r'"a\nb"', '"a b "', '""', '"1"', "1", '"true"', "true", '"[1]"', "[1]"]


def test_a_pipe_or_a_newline_in_a_name_does_not_break_the_table():
    part = {"rank": 1, "settings": {"env_kwargs.a|b": "c|d"}, "mean_return": 1, "iqm_return": 1, "interval": None}
    part |= {"seeds": [0], "seed_steps": [1], "truncated": 0, "info.e|f": 2, "info.g\nh": 3}
    report = {"env": "x", "sweep": [part], "failed": [], "seed_updates": [1], "episodes": 1, "policy": "last"}
    _, *lines = format_report(report | {"greedy": False, "best_of": 1, "multistart": False}).splitlines()
    assert [line.count("|") - line.count(r"\|") for line in lines] == [11] * 3 and r"info.e\|f" in lines[0]


def test_a_tracked_name_with_brackets_is_plotted_separately_from_an_array(tmp_path):
    rows = [row | {"info.cost": [7], "info.a[x]": [8, 9]} for row in make_rows(0, [1], [5], "info.cost[0]")]
    directory = create_run_directory(tmp_path / "run", rows)
    expected = {"info.cost[0]": [5], "info.cost": [7], "(info.cost)[0]": [7], "info.a[x]": [8, 9], "info.a[x][1]": [9]}
    for metric, values in expected.items():
        assert [axes.lines[0].get_ydata()[0] for axes in plot_learning_curves([directory], metric).axes] == values
