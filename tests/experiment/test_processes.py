"""Subprocesses: kills, signals, distributed runs on the loopback address, and the compilation cache."""

import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from assertions import assert_close, assert_same
from conftest import wait_for_process
from helpers import read_metrics

import reinforce_jax as rj
from reinforce_jax.experiment.storage.checkpoints import list_numbers, read_newest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
]
COMMAND = ("-m", "reinforce_jax")
# A study of two programs, whose runs reach their budgets at different updates, from 15 to 25.
TRAIN = ("train", "toy_environments:make_counting_env", "--num-seeds", 3, "--hidden", 4, "--total-steps", 2000)
TRAIN += ("--checkpoint-every", 3)
TRAIN += ("--eval-every", 4, "--eval-episodes", 4, "--track", "paid=sum", "--sweep", "baseline=none,value")
# The command line, which sends itself a signal just before the nth file operation that matches a pattern.
SIGNAL_SCRIPT = """
import itertools, os, re, sys
from reinforce_jax.cli import main

number, pattern, nth, *arguments = sys.argv[1:]
counts = itertools.count(1)

def signal_on_match(event, arguments):
    if event in ("open", "os.rename") and re.search(pattern, f"{event} {arguments}") and next(counts) == int(nth):
        os.kill(os.getpid(), int(number))

sys.addaudithook(signal_on_match)
sys.exit(main(arguments))
"""


@pytest.fixture(scope="module")
def reference_directory(process_env, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_directory")
    subprocess.run([sys.executable, *map(str, (*COMMAND, *TRAIN, "--out", directory))], env=process_env, check=True)
    return directory


def get_newest_update(directory):
    return max(list_numbers(directory / "checkpoints"), default=0)


def assert_same_study(directory, reference_directory):
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        assert (directory / log).read_bytes() == (reference_directory / log).read_bytes()
    actual, expected = (read_newest(path / "checkpoints") for path in (directory, reference_directory))
    assert_same(actual.groups, expected.groups)
    assert actual.extras == expected.extras and actual.groups.keys() == {"state", "best"}


def test_a_study_survives_kills_and_signals(python, tmp_path, reference_directory):
    directory = tmp_path / "broken run"
    # Between the two logs' rows of update 4; then, within the save of update 6.
    wait_for_process(python("-c", SIGNAL_SCRIPT, 9, "open.*evaluations.jsonl", 1, *TRAIN, "--out", directory), -9)
    assert (get_newest_update(directory), read_metrics(directory)[-1]["update"]) == (3, 4)
    wait_for_process(python("-c", SIGNAL_SCRIPT, 9, "open.*best.npz", 1, "resume", directory), -9)
    assert get_newest_update(directory) == 3 and any(directory.glob("checkpoints/.unfinished-*/state.npz"))
    _, err = wait_for_process(
        python("-c", SIGNAL_SCRIPT, int(signal.SIGTERM), r"rename.*/9'", 1, "resume", directory), 128 + 15
    )
    assert (
        f"reinforce-jax resume '{directory}'" in err
        and read_metrics(directory)[-1]["update"] == get_newest_update(directory) > 9
    )
    with (directory / "metrics.jsonl").open("a") as file:
        file.write('{"seed": 0, "upd')  # as a kill within a write leaves it
    wait_for_process(python(*COMMAND, "resume", directory))
    assert_same_study(directory, reference_directory)
    assert len(list((directory / "checkpoints").iterdir())) == 3


def start_two_processes(python, *arguments, first=COMMAND):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    flags = ("--coordinator", address, "--num-processes", 2, "--cpu-devices", 1, "--process-id")
    return [python(*command, *arguments, *flags, index) for index, command in enumerate([first, COMMAND])]


def run_two_processes(python, *arguments, status=0):
    return [wait_for_process(process, status) for process in start_two_processes(python, *arguments)]


def test_a_study_in_two_processes_survives_a_kill_and_matches_one_process(python, tmp_path, reference_directory):
    directory = tmp_path / "broken"
    first, second = start_two_processes(
        python, *TRAIN, "--out", directory, first=("-c", SIGNAL_SCRIPT, 9, r"rename.*/9'", 1)
    )
    wait_for_process(first, -9)
    second.kill()
    assert (get_newest_update(directory), read_metrics(directory)[-1]["update"]) == (6, 9)
    (first, _), (second, _) = run_two_processes(python, "resume", directory)
    assert "| rank" in first and "| rank" not in second
    assert_same_study(directory, reference_directory)


def test_a_batch_split_over_two_processes_is_the_same_batch(python, cli):
    train = ["train", "toy_environments:make_counting_env", "--hidden", 4, "--split-episodes"]
    train += ["--episodes-per-update", 9]
    run_two_processes(python, *train, "--num-updates", 2, "--out", "two")
    cli("resume", "two", "--num-updates", 3)  # on another number of devices
    cli(*train, "--num-updates", 3, "--out", "one")
    assert_close(read_metrics("two"), read_metrics("one"), 1e-3)
    assert_close(rj.load_run("two").states, rj.load_run("one").states, 1e-3)


def test_an_error_stops_every_process(python, tmp_path):
    (tmp_path / "config.toml").touch()
    (_, first), (_, second) = run_two_processes(python, "train", "CartPole-v1", "--out", ".", status=2)
    assert "already holds a run" in first and "first process has stopped" in second


def test_slurm_settings_are_left_to_jax(cli, monkeypatch):
    from reinforce_jax.cli import commands

    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "no Slurm job" in cli("resume", "nowhere", "--distributed", fails=True)
    calls = []
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr(commands, "configure", lambda **options: calls.append(options["distributed"]))
    cli("resume", "nowhere", "--distributed", fails=True)
    assert calls == [{}]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the cache by XDG_CACHE_HOME")
def test_a_new_seed_compiles_nothing(python, process_env, tmp_path, monkeypatch):
    monkeypatch.delitem(process_env, "JAX_COMPILATION_CACHE_DIR")
    cached = []
    for seed in (0, 1):
        train = f"train toy_environments:make_counting_env --hidden 4 --num-updates {3 + seed} --seed {seed}".split()
        wait_for_process(python(*COMMAND, *train, env={"XDG_CACHE_HOME": str(tmp_path)}))
        cached.append(set((tmp_path / "reinforce-jax").glob("*-cache")))
    assert cached[0] and cached[0] == cached[1]
    first, second = (
        np.array([row["env_steps"] for row in read_metrics(run)[:3]]) for run in (tmp_path / "runs").iterdir()
    )
    assert (first != second).any()
