"""Time whole commands."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tests.support.lab import Lab

# A child's peak memory starts from its parent's, so a small parent stands in between.
_METER = """
import os, sys, time
began = time.monotonic()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ,
    file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]), 0)
print(time.monotonic() - began, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    mib: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:.3f} s, {self.mib:.0f} MiB"
            if self.seconds < 0.2
            else f"{self.seconds:.2f} s, {self.mib:.0f} MiB"
        )


def cost(argv: list[Any], env: dict[str, str] | None = None, times: int = 5) -> Cost:
    """The median of whole runs, after one that warms the caches where there are several."""
    command = [sys.executable, "-I", "-S", "-c", _METER, *map(str, argv)]
    runs = [subprocess.check_output(command, env=env).split() for _ in range(times + (times > 1))][-times:]
    return Cost(*(median(map(float, column)) for column in zip(*runs, strict=True)))


@contextmanager
def new_lab(slurm: Any = None) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), slurm)
        lab.configure(sandbox={"kind": "auto"})
        yield lab


def script(path: Path, body: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
