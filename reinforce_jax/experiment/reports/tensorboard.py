"""The rows of the logs as TensorBoard events.

They are written in the calling thread. After a disk error, tensorboardX's `SummaryWriter` waits forever for its
writer thread, and it replaces most punctuation in tags, which merges runs.
"""

import importlib.util
import time
from pathlib import Path
from typing import Any

from reinforce_jax.experiment.reports.logs import Row, flatten_field
from reinforce_jax.experiment.sweeps import Label, format_value, label_to_columns


def check_tensorboard_installed() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise ValueError('TensorBoard logging is not installed. Run: pip install "reinforce-jax[tensorboard]"')


class TensorBoardWriter:
    def __init__(self, directory: Path, start: int, label: Label) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        directory.mkdir(exist_ok=True)
        # The path is absolute because a prefix such as "gs:" would select a cloud store.
        self._writer = RecordWriter(str(directory.absolute() / f"events.out.tfevents.{time.time():.6f}"))
        self._event_type, self._label_names = Event, list(label_to_columns(label))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=start + 1, session_log={"status": "START"})  # hides earlier events from this step on

    def write(self, rows: list[Row], prefix: str = "") -> None:
        for row in rows:
            run = "/".join(f"{name}_{format_value(row[name])}" for name in self._label_names)
            values = [
                {"tag": f"{prefix}{name}/{run}", "simple_value": value}
                for field in row.keys() - {*self._label_names, "update", "skipped"}
                for name, value in flatten_field(row, field).items()
                if value is not None
            ]
            self._write_event(step=row["update"], summary={"value": values})
        if rows:
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event_type(wall_time=time.time(), **fields).SerializeToString())
