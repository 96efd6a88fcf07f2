import os

import pytest

from outerloop.repo.git import GitError


def test_gc_never_prunes_a_sealed_commit(clone):
    clone.write({"src/model.py": "LOSS = 0\n"})
    sealed = clone.seal()
    clone.mirror.tidy()
    clone.mirror.git("gc", "--quiet", "--prune=now")
    assert clone.mirror.read(sealed, "src/model.py") == b"LOSS = 0\n"
    assert clone.mirror.git("log", "-1", "--format=%an %cn", sealed) == "lab-bot lab-bot"


def test_a_killed_gits_lock_blocks_no_seal_and_is_cleared_once_its_owner_must_be_dead(clone):
    lock = clone.mirror.path / "packed-refs.lock"
    lock.touch()
    (clone.path / ".git" / "index.lock").touch()
    clone.write({"src/model.py": "LOSS = 0\n"})
    assert clone.changed() == ["src/model.py"]
    with pytest.raises(GitError):
        clone.mirror.tidy()
    os.utime(lock, (0, 0))
    clone.mirror.tidy()
    assert not lock.exists()


def test_a_workspace_shares_no_file_with_the_mirror(clone):
    files = [path for path in (clone.path / ".git").rglob("*") if path.is_file()]
    assert files and all(path.stat().st_nlink == 1 and path.name != "alternates" for path in files)
