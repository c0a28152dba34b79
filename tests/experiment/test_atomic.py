import errno
import os

import pytest

from reinforce_jax.experiment.storage.atomic import replace_atomically


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, error):
    (path := tmp_path / "policy.bin").write_text("old")
    with pytest.raises(type(error)) as caught, replace_atomically(path) as temporary_path:
        temporary_path.write_text("ne")
        raise error
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["policy.bin"]
    assert not isinstance(error, OSError) or "policy.bin" in str(caught.value)


def test_a_replacement_follows_links_and_keeps_permissions(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link.png").symlink_to(target)
    with replace_atomically(link) as temporary_path:
        assert temporary_path.suffix == ".png"
        temporary_path.write_text("new")
        assert target.read_text() == "old"
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o640


def test_a_pipe_is_written_in_place(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with replace_atomically(pipe) as path:
        assert path == pipe
    assert pipe.is_fifo()
