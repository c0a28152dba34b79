"""Allows one training process for each run directory."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

import filelock

_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The OS releases the lock if the process is killed. On a file system without locks, a marker file is used."""
    directory.mkdir(parents=True, exist_ok=True)
    lock: filelock.BaseFileLock = filelock.FileLock(directory / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(f"Another process is training in {directory}. Wait, or use another directory.") from error
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        lock = _acquire_marker_file(directory)
    try:
        yield
    finally:
        lock.release()


def _acquire_marker_file(directory: Path) -> filelock.BaseFileLock:
    lock = filelock.SoftFileLock(directory / ".training")
    try:
        lock.acquire(timeout=0.5)  # long enough for filelock to remove the marker of a dead process on this node
    except filelock.Timeout as error:
        raise ValueError(
            f"Another process is training in {directory}, or was killed there, and this file system has no locks. "
            f"If none is running, delete {lock.lock_file} and try again."
        ) from error
    return lock
