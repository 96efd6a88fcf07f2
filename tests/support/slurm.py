"""A real one-node Slurm with four pretend GPUs, which lives as long as the test process."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import PROJECT, need_program


class Cluster:
    def __init__(self, folder, settings=()):
        self.folder, self.settings = folder, settings
        self.conf = folder / "etc" / "slurm.conf"
        self.env = {"SLURM_CONF": str(self.conf)}

    def control(self, action, *words):
        """`up`, `down`, or `stop DAEMON`."""
        script = PROJECT / "scripts" / "slurm-sandbox"
        env = os.environ | {"SANDBOX_SETTINGS": "\n".join(self.settings)}
        done = subprocess.run([script, action, self.folder, *words], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def run(self, *argv):
        done = subprocess.run(argv, env=os.environ | self.env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def jobs(self, run_id, *columns, states="all"):
        """One row for each of a run's jobs and tasks: its name, then the `squeue -o` columns."""
        rows = self.run("squeue", "-h", "-t", states, "-o", "|".join(["%j", *columns])).splitlines()
        return [row.split("|") for row in rows if row.startswith(f"ol-{run_id}-")]

    def live(self, run_id):
        return self.jobs(run_id, "%i", states="PENDING,RUNNING,COMPLETING")


@contextmanager
def cluster(accounting=True, settings=()):
    """`settings` are more lines for slurm.conf."""
    for program in ("slurmctld", "munged", "ss", *(("slurmdbd", "mariadbd") if accounting else ())):
        need_program(program)
    # munge wants every folder above its socket open to all, and the socket's path short.
    slurm = Cluster(Path(tempfile.mkdtemp(prefix="outerloop-slurm-", dir="/tmp")), settings)
    slurm.folder.chmod(0o755)
    try:
        slurm.control("up", *(() if accounting else ("--no-accounting",)))
        yield slurm
    finally:
        slurm.control("down")
        shutil.rmtree(slurm.folder, ignore_errors=True)
