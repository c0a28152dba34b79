"""A run's directory: its config, versions, logs and checkpoints. docs/runs.md gives the format."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import tomli_w

from reinforce_jax.experiment.config.config import Config
from reinforce_jax.experiment.config.presets import read_settings
from reinforce_jax.experiment.storage import checkpoints
from reinforce_jax.experiment.storage.checkpoint_format import FORMAT, check_format, write_atomically
from reinforce_jax.experiment.storage.checkpoints import Checkpoint
from reinforce_jax.experiment.storage.migration import migrate_config

_MAX_CHECKPOINTS = 3
_LOG_NAMES = ("metrics", "evaluations")
DEFAULT_OUTPUTS = {"plot": "curves.png", "render": "episode.gif", "export": "policy.jaxexport"}  # by command
_RESERVED_NAMES = (
    "config.toml", "metrics.jsonl", "evaluations.jsonl", "checkpoints", "run.json", "set-aside", "tensorboard",
    *DEFAULT_OUTPUTS.values(),
)  # fmt: skip


def format_config(config: Config) -> str:
    try:
        return tomli_w.dumps(config.to_dict())
    except TypeError as error:
        raise ValueError(f"The config cannot be stored: {error}. Build such values in a module:factory.") from error


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path

    @staticmethod
    def create_unique(env: str) -> RunDirectory:
        """A directory under `runs/` that no other process uses."""
        name = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', env)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
        Path("runs").mkdir(exist_ok=True)
        for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (path := Path("runs", name + suffix)).mkdir()
                break
        return RunDirectory(path)

    def get_log_path(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    @property
    def config_path(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def check_unused(self) -> None:
        for path in filter(os.path.lexists, (self.path / name for name in _RESERVED_NAMES)):
            # `create` leaves its run.json behind if it cannot write config.toml.
            if not (path.name == "run.json" and path.is_file() and path.read_bytes() == _describe_versions()):
                raise ValueError(
                    f"{self.path} already holds a run, or a file that a run would replace: {path.name} exists. "
                    f"Choose another --out. To continue a run: reinforce-jax resume {shlex.quote(str(self.path))}"
                )

    def create(self, config: Config) -> None:
        self.check_unused()
        write_atomically(self.path / "run.json", _describe_versions())
        write_atomically(
            self.config_path, format_config(config).encode()
        )  # last, since it marks the directory as a run

    def change_settings(self, **settings: Any) -> None:
        """The other settings stay in the format that `run.json` names, since two files cannot change atomically."""
        write_atomically(self.config_path, tomli_w.dumps(read_settings(self.config_path) | settings).encode())

    def read_config(self) -> Config:
        if not self.config_path.is_file() or not (self.path / "run.json").is_file():
            raise ValueError(
                f"{self.path} holds no run: it lacks config.toml or run.json. Pass a directory that train wrote."
            )
        try:
            version = int(json.loads((self.path / "run.json").read_text("utf-8-sig"))["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f'{self.path / "run.json"} is corrupt. Expected {{"format": {FORMAT}}}.') from error
        check_format(version, self.path)
        return migrate_config(read_settings(self.config_path), version)

    def append_log(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        if rows:
            with self.get_log_path(name).open("a", encoding="utf-8", newline="\n") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

    def read_log(self, name: str) -> Iterator[dict[str, Any]]:
        if not self.get_log_path(name).exists():
            return
        with self.get_log_path(name).open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.endswith("\n") and line.strip():  # a kill can leave the last line incomplete
                    try:
                        yield json.loads(line)
                    except json.JSONDecodeError as error:
                        raise ValueError(
                            f"Line {number} of {self.get_log_path(name)} is not JSON. Correct or remove it."
                        ) from error

    def save(self, update: int, config: Config, trees: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        """Write a checkpoint that records the config and the current length of each log."""
        self.get_log_path("metrics").touch()
        extras = {**extras, "config": format_config(config)}
        for name in _LOG_NAMES:
            if self.get_log_path(name).exists():
                with self.get_log_path(name).open("ab") as file:
                    os.fsync(file.fileno())
                    extras[f"{name}_bytes"] = file.tell()
        checkpoints.write_checkpoint(self.checkpoints, update, trees, extras)
        checkpoints.prune(self.checkpoints, _MAX_CHECKPOINTS)

    def rewind(self, checkpoint: Checkpoint | None) -> None:
        """Roll back to `checkpoint`, or to the start. Later checkpoints and log rows are moved, not deleted."""
        for number in checkpoints.list_numbers(self.checkpoints):
            if checkpoint is None or number > checkpoint.number:
                (self.checkpoints / str(number)).rename(_find_unused_path(self.checkpoints, f"damaged-{number}-{{}}"))
        for name in _LOG_NAMES:
            tail_path = self._truncate_log(name, checkpoint.extras.get(f"{name}_bytes", 0) if checkpoint else 0)
            if tail_path and checkpoint is None:
                warnings.warn(
                    f"With no checkpoint, the run starts again. Its {name} so far are in {tail_path}.", stacklevel=2
                )

    def _truncate_log(self, name: str, length: int) -> Path | None:
        """Truncate a log to `length` bytes. Returns the file that the removed rows were moved to, if any."""
        path = self.get_log_path(name)
        if (path.stat().st_size if path.exists() else 0) < length:
            warnings.warn(f"{path} has lost rows from before the checkpoint.", stacklevel=2)
        if not path.exists():
            return None
        with path.open("r+b") as file:
            data = file.read()
            length = data.rfind(b"\n", 0, length) + 1  # unchanged, unless the log has been edited
            if length == len(data):
                return None
            (self.path / "set-aside").mkdir(exist_ok=True)
            write_atomically(
                tail_path := _find_unused_path(self.path / "set-aside", f"{name}-{{}}.jsonl"), data[length:]
            )
            file.truncate(length)
        return tail_path


def _describe_versions() -> bytes:
    """The contents of `run.json`."""
    versions = {name: metadata.version(name) for name in ("reinforce-jax", "jax", "jaxlib", "flax", "optax", "gymnax")}
    return json.dumps({"format": FORMAT, "versions": versions}, indent=1).encode() + b"\n"


def _find_unused_path(directory: Path, pattern: str) -> Path:
    return next(path for number in itertools.count() if not (path := directory / pattern.format(number)).exists())
