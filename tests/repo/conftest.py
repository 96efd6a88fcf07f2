import pytest

from outerloop.common.secrets import Secrets
from outerloop.repo import workspace
from outerloop.repo.mirror import Mirror
from outerloop.repo.seal import read_edits
from tests.support.lab import commit, git
from tests.support.starts import BOT


class Clone:
    """A target, the kernel's mirror of it, and an agent's workspace. It is its own remote."""

    def __init__(self, folder, files):
        self.target, self.path = folder / "the target 100%", folder / "work space"
        self.url, self.mirror, self.secrets = str(self.target), Mirror(folder / "mirror"), Secrets()
        self.target.mkdir()
        git(self.target, "init", "--quiet", "--initial-branch=main")
        commit(self.target, {"src/model.py": "LOSS = 1\n", "bench.py": "pass\n", ".gitignore": "*.log\n"} | files)
        self.mirror.create()
        self.base = self.mirror.fetch(self, "main")
        workspace.create(self.mirror, self.path, self.base, self.base, BOT)

    def git_env(self):
        return {}

    def write(self, files):
        for name, data in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data.encode())

    def seal(self, base=None):
        base = base or self.base
        edits = read_edits(self.mirror, base, self.path, self.secrets)
        return self.mirror.commit(self.mirror.tree(base), edits, [base], "Sealed", BOT)

    def changed(self):
        return self.mirror.changed(self.base, self.seal())


@pytest.fixture
def make_clone(tmp_path):
    return lambda files: Clone(tmp_path, files)


@pytest.fixture
def clone(make_clone):
    return make_clone({})
