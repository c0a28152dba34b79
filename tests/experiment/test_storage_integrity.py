"""Stored data survives failures, and corrupt or mismatched data is detected."""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_same
from conftest import TESTS
from helpers import read_metrics, snapshot_directory

import reinforce_jax as rj
from reinforce_jax.experiment import compile_cache
from reinforce_jax.experiment.storage import checkpoint_format, checkpoints
from reinforce_jax.experiment.storage.locks import lock_directory
from reinforce_jax.experiment.storage.run_directory import RunDirectory

CONFIG = rj.preset(
    "toy_environments:make_bandit",
    num_updates=6,
    checkpoint_every=2,
    eval_every=2,
    hidden=[4],
    sweep={"learning_rate": [0.01, 0.03]},
)
TREE = {"w": jnp.arange(3.0)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return rj.train(CONFIG, tmp_path_factory.mktemp("runs") / "hidden=[4]" / "*?")


@pytest.fixture
def run_copy(original, tmp_path):
    return shutil.copytree(original.directory, tmp_path / "run")


@pytest.fixture
def format_1_run(tmp_path):
    return shutil.copytree(TESTS / "stored_runs/format_1", tmp_path / "old [1]")


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", ["a[8]", "a\\b", "a*?", "{x,y}", "100% é#", "gs:", "~"])
def test_any_directory_name_holds_its_checkpoints(tmp_path, name):
    rj.save(directory := tmp_path / name / "inner", TREE)
    assert_same(rj.restore(directory, TREE), TREE)
    assert all(directory in path.parents for path in snapshot_directory(tmp_path))


def test_a_run_opens_in_a_directory_named_like_a_pattern(original):
    assert_same(rj.load_run(original.directory).states, original.states)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float16", "int4", "uint8", "complex64"])
def test_every_dtype_is_kept(tmp_path, dtype):
    tree = [np.array([[1, 2], [3, 4]], jnp.dtype(dtype)).T, np.array(2, jnp.dtype(dtype))]
    rj.save(tmp_path, tree)
    assert [(x.dtype, x.tolist()) for x in rj.restore(tmp_path, tree)] == [(x.dtype, x.tolist()) for x in tree]


def test_format_1_opens_as_orbax_left_it_under_brackets(format_1_run):
    expected = checkpoints.read_newest(format_1_run / "checkpoints").groups
    (format_1_run / "checkpoints/40/arrays/manifest.ocdbt").unlink()  # its glob found no store to merge
    assert_same(checkpoints.read_newest(format_1_run / "checkpoints").groups, expected)
    for path in format_1_run.glob("checkpoints/40/arrays/ocdbt.process_0/d/*"):
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.warns(UserWarning, match="corrupt"):
        assert checkpoints.read_newest(format_1_run / "checkpoints") is None


def test_a_checkpoint_that_does_not_read_back_neither_counts_nor_prunes(run_copy, monkeypatch):
    before, write = snapshot_directory(run_copy / "checkpoints"), checkpoint_format.write_atomically
    monkeypatch.setattr(checkpoint_format, "write_atomically", lambda path, data: write(path, data[:-1]))
    with pytest.raises(OSError, match="did not read back"):
        rj.resume(run_copy, 8)
    assert snapshot_directory(run_copy / "checkpoints") == before


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "I/O error"), OSError(errno.EMFILE, "Too many")])
def test_a_failure_to_read_changes_nothing(cli, run_copy, format_1_run, monkeypatch, error):
    read = Path.read_bytes

    def read_or_raise(path):
        if path.suffix == ".npz" or path.parent.name == "d":
            raise error
        return read(path)

    for directory in (run_copy, format_1_run):
        before = snapshot_directory(directory)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", read_or_raise)
            cli("resume", directory, "--num-updates", 50, fails=True)
        assert snapshot_directory(directory) == before


@pytest.mark.slow
def test_logs_outlive_their_checkpoints(cli, run_copy, original):
    shutil.rmtree(run_copy / "checkpoints")
    before = snapshot_directory(run_copy)
    assert "already made 6" in cli("resume", run_copy, "--num-updates", 2, fails=True)
    assert snapshot_directory(run_copy) == before
    cli("resume", run_copy)
    assert "starts again" in cli.err
    for name in ("metrics", "evaluations"):
        expected = (original.directory / f"{name}.jsonl").read_bytes()
        assert (
            (run_copy / f"set-aside/{name}-0.jsonl").read_bytes()
            == (run_copy / f"{name}.jsonl").read_bytes()
            == expected
        )


def test_rows_removed_from_a_log_are_kept(run_copy, original):
    shutil.rmtree(run_copy / "checkpoints/6")
    rj.resume(run_copy, 4)
    assert read_metrics(run_copy) == read_metrics(original.directory)[:8]
    removed_rows = (run_copy / "set-aside/metrics-0.jsonl").read_text().splitlines()
    assert list(map(json.loads, removed_rows)) == read_metrics(original.directory)[8:]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ('"tanh"', '"relu"', 'activation is "relu", but was "tanh"'),
        ("\nseed = 0", "\nseed = 1", "seed is 1, but was 0"),
        ("gamma = 0.99", "gamma = 0.5", "gamma is 0.5"),
        ("0.03,", "0.04,", "sweep.learning_rate is [0.01, 0.04]"),
        ("[env_params]", "[env_params]\nscale = 2", "env_params.scale is 2, but was absent"),
    ],
)
def test_an_edited_config_is_rejected_by_the_settings_name(cli, run_copy, before, after, message):
    replace_text(run_copy / "config.toml", before, after)
    snapshot = snapshot_directory(run_copy)
    for arguments in (
        ["eval"],
        ["export"],
        ["resume", "--num-updates", 9],
        ["train", "toy_environments:make_bandit", "--init-from"],
    ):
        assert message in cli(*arguments, run_copy, fails=True)
    assert snapshot_directory(run_copy) == snapshot


def test_logging_settings_may_be_edited(run_copy):
    replace_text(run_copy / "config.toml", "log_every = 1", "log_every = 5")
    assert rj.load_run(run_copy).config.log_every == 5


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("\nseed = 0", "\nseed = 1", "from seed 1"),
        ("num_seeds = 2", "num_seeds = 3", "num_seeds and sweep make 3 runs"),
        ("[sweep]", "[sweep]\ngamma = [0.5]", "gamma 0.5"),
    ],
)
def test_an_edited_config_of_format_1_is_rejected_where_detectable(cli, format_1_run, before, after, message):
    replace_text(format_1_run / "config.toml", before, after)
    assert message in cli("eval", format_1_run, fails=True)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
@pytest.mark.slow
def test_a_callback_that_raises_is_saved_first(tmp_path, original, error):
    def callback(run, rows):
        raise error

    with pytest.raises(error):
        rj.train(CONFIG, tmp_path, callback=callback)
    assert (
        checkpoints.list_numbers(tmp_path / "checkpoints") == [1]
        and read_metrics(tmp_path) == read_metrics(original.directory)[:2]
    )


@pytest.mark.parametrize("saved", [2, 6])
@pytest.mark.slow
def test_ctrl_c_saves_and_then_interrupts(tmp_path, saved):
    with pytest.raises(KeyboardInterrupt, match=f"saved at update {saved}"):
        config = CONFIG.replace(checkpoint_every=1)
        rj.train(
            config, tmp_path, callback=lambda run, _: run.update + 1 == saved and signal.raise_signal(signal.SIGINT)
        )
    assert rj.load_run(tmp_path).update == saved


@pytest.mark.filterwarnings("ignore:With no checkpoint")
@pytest.mark.slow
def test_resume_recovers_from_a_kill_at_any_file_operation(tmp_path, monkeypatch):
    directory, snapshots = tmp_path / "run", []

    def snapshot_before(operation):
        def wrapper(*arguments, **options):
            if (directory / "config.toml").exists():
                snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return operation(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (os, "rename"), (os, "rmdir"), (RunDirectory, "append_log")]:
            patch.setattr(owner, name, snapshot_before(getattr(owner, name)))
        rj.train(CONFIG.replace(num_updates=8), directory)
    expected = checkpoints.read_newest(directory / "checkpoints")
    assert len(snapshots) > 30
    for snapshot in snapshots:
        rj.resume(snapshot)
        assert_same(checkpoints.read_newest(snapshot / "checkpoints").groups, expected.groups)
        for log in ("metrics.jsonl", "evaluations.jsonl"):
            assert (snapshot / log).read_bytes() == (directory / log).read_bytes()


def test_a_callback_stops_a_run_with_true_and_with_nothing_else(tmp_path, original):
    return_values = iter([7, np.True_])
    assert rj.train(CONFIG, tmp_path, callback=lambda *_: next(return_values)).update == 2
    assert (
        rj.resume(tmp_path, callback=lambda *_: True).update
        == 3
        == checkpoints.list_numbers(tmp_path / "checkpoints")[-1]
    )
    assert read_metrics(tmp_path) == read_metrics(original.directory)[:6]


@pytest.mark.skipif(sys.platform == "win32", reason="uses fcntl")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_uses_a_marker_file(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    marker = tmp_path / ".training"
    with lock_directory(tmp_path):
        assert marker.exists()
    marker.write_text("1\nanother-node\n")  # as a job that was killed elsewhere leaves it
    with pytest.raises(ValueError, match="delete .*training"), lock_directory(tmp_path):
        pass
    marker.unlink()
    with lock_directory(tmp_path):
        assert marker.exists()


def test_only_truncated_entries_of_the_compilation_cache_are_removed(tmp_path):
    jax.jit(lambda x: x + 17)(1.0)
    entry = next(Path(jax.config.values["jax_compilation_cache_dir"]).glob("*-cache")).read_bytes()
    for name in ("complete", "truncated", "empty"):
        (tmp_path / f"{name}-cache").write_bytes(entry)
    compile_cache.remove_truncated_entries(tmp_path)
    (tmp_path / "truncated-cache").write_bytes(entry[:-1])
    (tmp_path / "empty-cache").write_bytes(b"")
    compile_cache.remove_truncated_entries(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["complete-cache"]


def test_the_compilation_cache_keeps_the_most_recently_used_entries(tmp_path):
    for name, (read, written) in {"a": (9, 1), "b": (2, 2), "c": (3, 3), "d": (0, 4)}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (read, written))
    compile_cache.evict_least_recently_used(tmp_path, 25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "d-cache"]
