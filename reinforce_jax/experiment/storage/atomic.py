"""Atomic file writes."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`. If the block succeeds, that file replaces `path`.

    As with a direct write, a symbolic link is followed, permissions are kept, and a read-only file is an error.
    """
    path = Path(path)
    if path.exists() and not path.is_file():  # a pipe or a device has no contents to lose, and must not be replaced
        yield path
        return
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    temporary_path = target.with_name(f".unfinished-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
