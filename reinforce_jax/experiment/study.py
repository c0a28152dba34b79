"""All runs of a config (its seeds times its sweep points), grouped into as few compiled programs as possible."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from reinforce_jax.environments.host import is_environment_error
from reinforce_jax.experiment import sweeps
from reinforce_jax.experiment.config.agent_factory import build_agent
from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.imports import convert_field
from reinforce_jax.experiment.config.requirements import TIME_LIMIT_FIELD
from reinforce_jax.experiment.config.settings import SETTINGS
from reinforce_jax.experiment.config.validation import check_program_count
from reinforce_jax.experiment.run_batch import RunBatch


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    config: Config
    labels: list[sweeps.Label]
    batches: list[RunBatch]
    indices: list[np.ndarray]  # for each batch, the indices of its runs in `labels`

    @staticmethod
    def from_config(config: Config, *, for_training: bool = True) -> Study:
        """Unless `for_training`, implementation "triton" is optional, so that a stored policy runs on any machine."""
        static_names = [name for name in config.sweep if not _is_traceable(config, name)]
        check_program_count({name: config.sweep[name] for name in static_names})
        points = sweeps.list_points(config)
        run_count = len(points) * config.num_seeds
        groups: dict[str, list[int]] = {}
        for index, point in enumerate(points):
            groups.setdefault(repr([point[name] for name in static_names]), []).append(index)
        batches = []
        for group in groups.values():
            static = {name: points[group[0]][name] for name in static_names}
            traced = [{name: value for name, value in points[index].items() if name not in static} for index in group]
            try:
                batch_config = config.select_point(static)
                if not for_training and batch_config.implementation == "triton":
                    batch_config = dataclasses.replace(batch_config, implementation=None)
                batches.append(RunBatch(batch_config, traced, run_count))
            except ValueError as error:
                if not static or is_environment_error(error):
                    raise
                raise ValueError(f"With {sweeps.format_label(static)}: {error}") from error
        run_indices = np.arange(run_count).reshape(len(points), -1)  # after RunBatch has checked that the runs fit
        indices = [run_indices[group].ravel() for group in groups.values()]
        return Study(config, sweeps.list_run_labels(config), batches, indices)

    def check_effects(self) -> None:
        """Reject the settings that have no effect in the study's environments."""
        if "env" not in self.config.sweep:
            self.config.check_effects(self.batches[0].env, self.batches[0].env_params)
        for batch in self.batches:
            batch.config.select_point(batch.points[0]).check_effects(batch.env, batch.env_params)

    def override_environment(self, env_params: Mapping[str, Any], env_kwargs: Mapping[str, Any]) -> Study:
        """The same runs in a changed environment. The overrides take precedence over swept values."""
        fixed = {f"env_params.{name}" for name in env_params}
        batches = [
            RunBatch(
                batch.config.replace(env_params=env_params, env_kwargs=env_kwargs),
                [{name: value for name, value in point.items() if name not in fixed} for point in batch.points],
                len(self.labels),
            )
            for batch in self.batches
        ]
        return dataclasses.replace(self, batches=batches)

    def locate_run(self, index: int) -> tuple[int, int]:
        """The batch index and the row of the run `labels[index]`."""
        batch_index = next(batch_index for batch_index, indices in enumerate(self.indices) if index in indices)
        return batch_index, int(np.searchsorted(self.indices[batch_index], index))

    def concatenate_runs(self, batch_values: Sequence[np.ndarray]) -> np.ndarray:
        """Concatenate one array for each batch, in the order of `labels`."""
        return np.concatenate(batch_values)[np.argsort(np.concatenate(self.indices))]


def _is_traceable(config: Config, name: str) -> bool:
    if name in SETTINGS:
        return SETTINGS[name].metadata["traceable"]
    table, _, field = name.partition(".")
    values = config.sweep[name]
    sweeps_environment = any(axis == "env" or axis.startswith("env_kwargs.") for axis in config.sweep)
    if table != "env_params" or field == TIME_LIMIT_FIELD or sweeps_environment:
        return False
    if any(type(value) not in (int, float) for value in values):
        return False
    first_config = config.select_point({axis: axis_values[0] for axis, axis_values in config.sweep.items()})
    env, env_params = first_config.environment()
    # Arithmetic on a Python int is exact, but on a traced one it overflows at 32 bits.
    if all(isinstance(convert_field(env_params, field, value), int) for value in values):
        return False

    def trace_agent(point: sweeps.Point) -> None:
        build_agent(first_config.get_values(), env, sweeps.get_env_params_at(point, env_params))

    # Only tracing shows whether the field determines a shape or a Python branch.
    try:
        jax.eval_shape(trace_agent, {name: sweeps.convert_swept_values(name, values, env_params)[0]})
    except TypeError, ValueError, IndexError:  # an unrelated error is raised again when the batch is built
        return False
    return True
