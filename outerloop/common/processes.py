"""Naming processes so that a reused pid is not mistaken for them, and starting detached ones."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def module_command(module: str, *args: str) -> list[str]:
    # Without -P, a target that has a folder named `outerloop` would be imported in our place.
    return [sys.executable, "-P", "-X", "utf8", "-m", module, *args]


def _stat(pid: int | str) -> list[str] | None:
    try:
        # The name stands in brackets, and may hold anything.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split() or None
    except OSError:
        return None


def birth(pid: int) -> int | None:
    """When a living process started, in clock ticks since boot."""
    fields = _stat(pid)
    return int(fields[19]) if fields and fields[0] != "Z" else None


def send(pid: int, born: int | None, signal: int) -> None:
    if born is not None and birth(pid) == born:
        with suppress(ProcessLookupError):
            os.kill(pid, signal)


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(name):
            children.setdefault(int(fields[1]), []).append(int(name))
    family = [ancestor]
    for pid in family:
        family += children.pop(pid, [])
    return family[1:]


def detach(command: list[str], log: Path, env: Mapping[str, str]) -> int:
    """Start a process that outlives this one and its terminal."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd="/", start_new_session=True
        )
    threading.Thread(target=process.wait, daemon=True).start()  # `tick --loop` must not collect zombies.
    return process.pid
