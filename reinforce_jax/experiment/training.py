"""Training in intervals of updates, with logs and checkpoints between them."""

import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from reinforce_jax.environments.host import is_environment_error
from reinforce_jax.experiment import distributed, intervals
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.settings import validate_settings
from reinforce_jax.experiment.experiment import Experiment
from reinforce_jax.experiment.reports.logs import Row
from reinforce_jax.experiment.reports.tensorboard import TensorBoardWriter, check_tensorboard_installed
from reinforce_jax.experiment.storage import checkpoints
from reinforce_jax.experiment.storage.locks import lock_directory
from reinforce_jax.experiment.storage.provenance import check_config_matches_checkpoint, read_stored_config
from reinforce_jax.experiment.storage.run_directory import RunDirectory, format_config
from reinforce_jax.experiment.study import Study
from reinforce_jax.experiment.warm_start import (
    create_initial_states,
    load_warm_start_arrays,
    make_source_paths_absolute,
)
from reinforce_jax.utils.xla_options import compile_concurrently

type Callback = Callable[[Experiment, list[Row]], object]
_INTERVAL_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and a checkpoint was saved."""

    def __init__(self, run: Experiment, signal_number: int) -> None:
        super().__init__(f"Stopped and saved at update {run.update}.")
        self.run, self.signal_number = run, signal_number


def train(
    config: Config,
    out: str | os.PathLike | None = None,
    *,
    callback: Callback | None = None,
    will_evaluate: bool = False,
) -> Experiment:
    """Train every run of a config, writing logs and checkpoints.

    On Ctrl-C or SIGTERM, it saves a checkpoint and then raises a `KeyboardInterrupt`.

    Args:
        config: the settings.
        out: the run directory. By default, a new one under `runs/`.
        callback: `callback(experiment, rows)` is called between intervals of updates, with the new rows of
            `metrics.jsonl`. If it returns True or raises, training saves a checkpoint and stops.
        will_evaluate: compile the result's `evaluate()` on a spare core, concurrently with the training programs.

    Returns:
        The trained `Experiment`.
    """
    if out is not None:
        distributed.run_on_first_process(RunDirectory(Path(out)).check_unused)
    config = make_source_paths_absolute(config)
    study = _create_study(config)
    study.check_effects()
    if config.eval_every and all(batch.config.num_updates < config.eval_every for batch in study.batches):
        warnings.warn(f"eval_every is {config.eval_every}, so the run ends before its first evaluation.", stacklevel=2)
    warm_start_arrays = distributed.run_on_all_processes(lambda: load_warm_start_arrays(study))
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_catch_signals())

        def create_directory() -> RunDirectory:
            run_directory = RunDirectory.create_unique(config.env) if out is None else RunDirectory(Path(out))
            stack.enter_context(lock_directory(run_directory.path))
            run_directory.create(config)
            return run_directory

        run_directory = distributed.run_on_first_process(create_directory)
        start_time = time.perf_counter()
        compile_concurrently(program for batch in study.batches for program in batch.lower_programs(will_evaluate))
        states = create_initial_states(study, warm_start_arrays)
        experiment = Experiment.from_initial_states(run_directory and run_directory.path, study, states)
        if any(warm_start_arrays):  # the source run may change or be deleted
            distributed.run_on_first_process(lambda: experiment.save(run_directory))
        return _run_training_loop(experiment, run_directory, signals, callback, start_time)


def resume(
    directory: str | os.PathLike,
    num_updates: int | None = None,
    *,
    callback: Callback | None = None,
    implementation: str | None = None,
) -> Experiment:
    """Continue a run from its newest valid checkpoint.

    Args:
        directory: written by `train`.
        num_updates: the total, counted from the start of the run. By default, the run's setting.
        callback: as in `train`.
        implementation: replaces the run's setting from now on.

    Returns:
        The trained `Experiment`.
    """
    run_directory = RunDirectory(Path(directory))
    config = run_directory.read_config()
    overrides = {"num_updates": num_updates, "implementation": implementation}
    changes = validate_settings({name: value for name, value in overrides.items() if value is not None})
    for name in changes:
        if any(name in table for table in (config.sweep, *config.sweep_presets.values())):
            raise ValueError(f"{name} differs between the points of this sweep. Resume it without setting {name}.")
    config = config.replace(**changes) if changes else config
    with contextlib.ExitStack() as stack:
        distributed.run_on_first_process(lambda: stack.enter_context(lock_directory(run_directory.path)))
        signals = stack.enter_context(_catch_signals())
        start_time = time.perf_counter()
        checkpoint = distributed.run_on_all_processes(
            lambda: _find_resume_checkpoint(run_directory, config, num_updates)
        )
        study, path = _create_study(config), run_directory.path if distributed.is_first_process() else None
        if checkpoint:
            experiment = Experiment.from_checkpoint(path, study, checkpoint)
            stored_config = read_stored_config(checkpoint) if "best" in checkpoint.groups else config
            if (stored_config.eval_greedy, stored_config.eval_episodes) != (config.eval_greedy, config.eval_episodes):
                experiment = intervals.reevaluate_best(experiment)
        else:  # the seeds determine the initial states
            warm_start_arrays = distributed.run_on_all_processes(lambda: load_warm_start_arrays(study))
            experiment = Experiment.from_initial_states(path, study, create_initial_states(study, warm_start_arrays))

        def rewind_directory() -> None:
            if changes:
                run_directory.change_settings(**changes)
            run_directory.rewind(checkpoint)

        distributed.run_on_first_process(rewind_directory)
        return _run_training_loop(experiment, run_directory, signals, callback, start_time)


def _find_resume_checkpoint(
    run_directory: RunDirectory, config: Config, num_updates: int | None
) -> checkpoints.Checkpoint | None:
    if checkpoint := checkpoints.read_newest(run_directory.checkpoints):
        check_config_matches_checkpoint(run_directory, config, checkpoint)
        update_count = checkpoint.number
    else:
        update_count = max((row["update"] for row in run_directory.read_log("metrics")), default=0)
    if num_updates is not None and update_count > num_updates:
        raise ValueError(f"The run has already made {update_count} updates. Increase num_updates, which is a total.")
    return checkpoint


def _create_study(config: Config) -> Study:
    """Raise every foreseeable error here, while nothing has been written yet."""
    if config.tensorboard:
        check_tensorboard_installed()
    format_config(config)
    study = Study.from_config(config)
    for batch in study.batches:
        batch.check_evaluation_options()
    return study


def _run_training_loop(
    experiment: Experiment,
    run_directory: RunDirectory,
    signals: list[int],
    callback: Callback | None,
    start_time: float,
) -> Experiment:
    config = experiment.config
    intervals.compile_programs(experiment)
    experiment = dataclasses.replace(experiment, compile_seconds=time.perf_counter() - start_time)
    start_time = last_save_time = time.perf_counter()
    tensorboard = None
    if config.tensorboard and distributed.is_first_process():
        tensorboard = TensorBoardWriter(run_directory.path / "tensorboard", experiment.update, experiment.labels[0])

    def record_interval(experiment: Experiment, rows: intervals.LogRows, save: bool) -> bool:
        """Returns whether the callback requests a stop."""
        run_directory.append_log("metrics", rows.metrics)
        run_directory.append_log("evaluations", rows.evaluations)
        if save:
            experiment.save(run_directory)
        should_stop = True  # also if the callback raises
        try:
            if tensorboard:
                tensorboard.write(rows.metrics)
                tensorboard.write(rows.evaluations, prefix="evaluation/")
            should_stop = callback is not None and _is_true(callback(experiment, rows.metrics))
        finally:
            if should_stop and not save:
                experiment.save(run_directory)
        return should_stop

    max_updates, signal_number, stop_requested, finished = 1, 0.0, 0.0, intervals.is_finished(experiment)
    with contextlib.closing(tensorboard) if tensorboard else contextlib.nullcontext():
        while not (finished or signal_number or stop_requested):
            interval_start_time, first_update = time.perf_counter(), experiment.update
            try:
                experiment, rows = intervals.run_interval(experiment, max_updates)
            except Exception as error:
                # Save, so that only the failed interval is lost.
                if is_environment_error(error) and experiment.update not in checkpoints.list_numbers(
                    run_directory.checkpoints
                ):
                    experiment.save(run_directory)
                raise
            now, finished = time.perf_counter(), intervals.is_finished(experiment)
            experiment = dataclasses.replace(experiment, train_seconds=now - start_time)
            signal_number, unsaved_seconds, interval_seconds = distributed.all_reduce_max(
                max(signals, default=0), now - last_save_time, now - interval_start_time
            )
            is_periodic_save = config.checkpoint_every and experiment.update % config.checkpoint_every == 0
            save = bool(signal_number or finished or is_periodic_save or unsaved_seconds >= config.checkpoint_seconds)
            (stop_requested,) = distributed.all_reduce_max(
                bool(distributed.run_on_first_process(functools.partial(record_interval, experiment, rows, save)))
            )
            last_save_time = time.perf_counter() if save else last_save_time
            target_updates = (experiment.update - first_update) * _INTERVAL_SECONDS / interval_seconds
            max_updates = int(np.clip(target_updates, 1, min(4 * max_updates, 2**20)))
    if signal_number:  # even in the last interval, or the caller's loop would start its next run
        raise Interrupted(experiment, int(signal_number))
    return experiment


def _is_true(value: object) -> bool:
    """Only a boolean counts: a logger may return the number of bytes that it wrote."""
    is_array = isinstance(value, np.bool_ | np.ndarray | jax.Array)
    return value is True or (is_array and np.asarray(value).tolist() is True)


@contextlib.contextmanager
def _catch_signals() -> Iterator[list[int]]:
    """Collect the first Ctrl-C or SIGTERM. A second Ctrl-C raises immediately."""
    caught: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, record_signal) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
