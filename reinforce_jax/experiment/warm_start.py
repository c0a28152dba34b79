"""`init_from`: the policy and observation statistics that a run copies from another."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from reinforce_jax.agents.state import State
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.preset_tables import get_preset_settings
from reinforce_jax.experiment.config.settings import DEFAULTS
from reinforce_jax.experiment.config.validation import TABLES
from reinforce_jax.experiment.run_batch import RunBatch
from reinforce_jax.experiment.storage import checkpoints
from reinforce_jax.experiment.storage.checkpoint_format import Arrays, Shapes
from reinforce_jax.experiment.storage.migration import migrate_arrays
from reinforce_jax.experiment.storage.provenance import check_config_matches_checkpoint
from reinforce_jax.experiment.storage.run_directory import RunDirectory
from reinforce_jax.experiment.study import Study
from reinforce_jax.experiment.sweeps import Label, format_label, has_values, list_run_labels

_COPIED_FIELDS = ("params", "observation_stats")
_LOG_STD_PATTERN = r"params\.params\.(\w+)_log_std"  # of a built-in network's Box head


class _SourceRun(NamedTuple):
    label: Label
    config: Config | None  # None for a checkpoint from `save`
    arrays: Arrays  # of one state
    checkpoint: checkpoints.Checkpoint


def load_warm_start_arrays(study: Study) -> list[Arrays]:
    """For each batch, the arrays that replace those of its initial states, with the runs on axis 0."""
    sources = {batch.config.init_from for batch in study.batches if batch.config.init_from}
    source_runs = {source: _load_source_runs(Path(source)) for source in sources}
    warm_start_arrays = []
    for batch, indices in zip(study.batches, study.indices, strict=True):
        rows = []
        if source := batch.config.init_from:
            for label in (study.labels[index] for index in indices):
                source_run = _match_source_run(label, source_runs[source], batch.config)
                rows.append(_extract_policy_arrays(source_run, batch))
                if any(re.fullmatch(_LOG_STD_PATTERN, name) for name in rows[-1]):
                    _check_log_std(source_run, batch.config, label)
        warm_start_arrays.append(jax.tree.map(lambda *leaves: np.stack(leaves), *rows) if rows else {})
    return warm_start_arrays


def create_initial_states(study: Study, warm_start_arrays: list[Arrays]) -> list[State]:
    return [
        checkpoints.unflatten_arrays(checkpoints.get_arrays_by_name(batch.init_states()) | arrays, batch.template)
        for batch, arrays in zip(study.batches, warm_start_arrays, strict=True)
    ]


def make_source_paths_absolute(config: Config) -> Config:
    """The stored config must refer to the same directory from any working directory."""
    sweep = dict(config.sweep)
    if "init_from" in sweep:
        sweep["init_from"] = [source and str(Path(source).absolute()) for source in sweep["init_from"]]
    source = config.init_from and str(Path(config.init_from).absolute())
    return dataclasses.replace(config, init_from=source, sweep=sweep)


def _load_source_runs(source: Path) -> list[_SourceRun]:
    directory = RunDirectory(source)
    is_run = directory.config_path.is_file() and directory.checkpoints.is_dir()
    checkpoint = checkpoints.read_newest(directory.checkpoints if is_run else source)
    if checkpoint is None:
        raise ValueError(f"init_from is {source}, which holds no checkpoint. Pass a directory from train or save.")
    arrays = checkpoint.groups["state"]
    if not is_run:
        if "update" not in arrays or arrays["update"].ndim > 1:
            raise ValueError(f"init_from is {source}, which holds no agent's state. Pass a complete State to save.")
        if arrays["update"].ndim == 0:
            return [_SourceRun({}, None, arrays, checkpoint)]
        return [_SourceRun({}, None, arrays, checkpoint) for arrays in checkpoint.split_runs()]
    config = directory.read_config()
    check_config_matches_checkpoint(directory, config, checkpoint)
    labels, failed = list_run_labels(config), dict(checkpoint.extras["failures"])
    return [
        _SourceRun(label, config.select_point({name: label[name] for name in config.sweep}), arrays, checkpoint)
        for index, (label, arrays) in enumerate(zip(labels, checkpoint.split_runs(), strict=True))
        if index not in failed or len(failed) == len(labels)
    ]


def _match_source_run(label: Label, source_runs: list[_SourceRun], config: Config) -> _SourceRun:
    """The source run with the same settings and seed. If that seed is absent, seeds are assigned round-robin."""
    settings = config.get_values()
    for table in TABLES:
        settings |= {f"{table}.{name}": value for name, value in settings[table].items()}
    settings |= label
    first_label = source_runs[0].label
    varying_names = [name for name in first_label if any(run.label[name] != first_label[name] for run in source_runs)]
    expected = {name: settings.get(name) for name in varying_names if name != "seed"}
    matches = [source_run for source_run in source_runs if has_values(source_run.label, expected)]
    if not matches:
        raise ValueError(
            f"init_from is {config.init_from}, a sweep that has no finite run with {format_label(expected)}. "
            "Use the values of one of its points, or save one run's state and start from that."
        )
    same_seed = (source_run for source_run in matches if source_run.label.get("seed") == label["seed"])
    return next(same_seed, matches[(label["seed"] - config.seed) % len(matches)])


def _extract_policy_arrays(source_run: _SourceRun, batch: RunBatch) -> Arrays:
    """The policy and observation statistics. A built-in value head is copied only if both networks have one."""
    source, expected = batch.config.init_from, checkpoints.get_shapes_by_name(batch.run_template)
    arrays = _preserve_squashing(source_run, batch.config, expected)
    arrays = migrate_arrays(arrays, expected, source_run.checkpoint.format, source_run.checkpoint.path)
    unmatched_head = {name for name in arrays.keys() ^ expected.keys() if name.startswith("params.params.value.")}
    names = {name for name in (*arrays, *expected) if name.partition(".")[0] in _COPIED_FIELDS} - unmatched_head
    arrays = {name: array for name, array in arrays.items() if name in names}
    expected = {name: shape for name, shape in expected.items() if name in names}
    if differences := checkpoints.describe_differences(arrays, expected):
        raise ValueError(f"The weights in {source} do not fit: {differences}. Use the same network.")
    if source_run.config:
        _check_setting_unchanged("activation", _get_network_setting(source_run.config, "activation"), batch.config)
    return arrays


def _preserve_squashing(source_run: _SourceRun, config: Config, expected: Shapes) -> Arrays:
    """The source arrays, with each Box head set to squash or clip as it did in training."""
    arrays = dict(source_run.arrays)
    for head in (match[1] for name in expected if (match := re.fullmatch(_LOG_STD_PATTERN, name))):
        name = f"params.squashed.{head}"  # present only if the setting squash is None
        configured = source_run.config and _get_network_setting(source_run.config, "squash")
        source_value = bool(arrays.pop(name)) if name in arrays else configured
        if source_value is not None and name in expected:
            arrays[name] = np.array(source_value, np.float32)
        elif source_value is not None and _get_network_setting(config, "squash") is not None:
            _check_setting_unchanged("squash", source_value, config)
    return arrays


def _check_log_std(source_run: _SourceRun, config: Config, label: Label) -> None:
    """`log_std` only initialises a parameter, so an explicit value must equal that of the source run."""
    value = label.get("log_std", _get_network_setting(config, "log_std"))
    preset = get_preset_settings(config.env, config.algorithm, config.env_kwargs)
    is_swept = label.keys() & {"log_std", "network_kwargs.log_std"}
    is_explicit = is_swept or value not in (DEFAULTS["log_std"], preset.get("log_std"))
    if is_explicit and not (source_run.config and value == _get_network_setting(source_run.config, "log_std")):
        raise ValueError(
            f"log_std = {value!r} would have no effect: it is an initial value, and init_from replaces it with the "
            f"one trained in {config.init_from}. Omit log_std or init_from."
        )


def _get_network_setting(config: Config, name: str) -> Any:
    return config.network_kwargs.get(name, getattr(config, name))


def _check_setting_unchanged(name: str, source_value: Any, config: Config) -> None:
    """For a setting that changes what weights compute, but not their shapes."""
    if source_value != (value := _get_network_setting(config, name)):
        raise ValueError(
            f"The weights in {config.init_from} were trained with {name} {source_value!r}, not {value!r}. "
            "Use the same value."
        )
