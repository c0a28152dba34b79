"""Maintains JAX's compilation cache. JAX never replaces a truncated entry, and evicts only with file locks."""

import contextlib
import time
from pathlib import Path

from reinforce_jax.experiment.storage.checkpoint_format import write_atomically

_MAX_BYTES = 2**30
_TIMESTAMP_FILE = ".checked"


def remove_truncated_entries(directory: Path) -> None:
    """Remove entries that a kill or a full disk truncated, so that JAX rewrites them. Each is checked once."""
    try:
        from reinforce_jax.utils.jax_internals import compress_executable, decompress_executable
    except ImportError:  # a truncated entry then costs only a warning and a compilation
        return
    timestamp_path, now, magic = directory / _TIMESTAMP_FILE, time.time(), compress_executable(b"")[:1]
    with contextlib.suppress(OSError, ValueError):  # the cache may be read-only, or changed by another process
        since = (
            float(timestamp_path.read_text() or 0) - 2 if timestamp_path.exists() else 0
        )  # some file systems round times
        for entry in directory.glob("*-cache"):
            # Another installation may use another compression format, so its entries are skipped.
            if entry.stat().st_mtime >= since and (data := entry.read_bytes())[:1] in (magic, b""):
                try:
                    decompress_executable(data)
                except MemoryError:
                    raise
                except Exception:  # zlib and zstd raise different types
                    entry.unlink()
        write_atomically(timestamp_path, str(now).encode())


def evict_least_recently_used(directory: Path, max_bytes: int = _MAX_BYTES) -> None:
    with contextlib.suppress(OSError):
        entries = {entry: entry.stat() for entry in directory.glob("*-cache")}
        total_bytes = 0
        for entry, status in sorted(entries.items(), key=lambda item: -max(item[1].st_atime, item[1].st_mtime)):
            total_bytes += status.st_size
            if total_bytes > max_bytes:
                entry.unlink()
