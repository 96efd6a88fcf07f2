"""A user with no root follows docs/getting-started.md, from `pip install` to a PR that real cron brings about."""

import json
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.lab import wait_for
from tests.support.needs import PROJECT, need, need_program

# A cron daemon that sees no crontab but this test's.
PRIVATE_CRON = """
set -e
mount -t tmpfs -o mode=1730,gid="$(stat -c %g /var/spool/cron/crontabs)" none /var/spool/cron/crontabs
mount -t tmpfs none /etc/cron.d
mount -t tmpfs none /run
mount --bind /dev/null /etc/crontab
touch "$1"
exec cron -f
"""


def walkthrough():
    page = (PROJECT / "docs" / "getting-started.md").read_text(encoding="utf-8")
    return "".join(re.findall(r"```sh\n(.*?)```", page.partition("## Your own")[0], re.DOTALL))


def test_four_commands_lead_to_a_cron_driven_pr_on_slurm(slurm):
    need(os.geteuid() == 0, "root, to run a cron daemon and to become another user")
    need(subprocess.run(["/usr/bin/python3", "-c", "import ensurepip"]).returncode == 0, "the system's python3-venv")
    need_program("cron")
    assert len(re.findall(r"^outerloop ", walkthrough(), re.MULTILINE)) <= 4
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory(prefix="outerloop-user-", dir="/tmp") as folder:
        home = Path(folder)
        shutil.copytree(PROJECT / "outerloop", home / "outerloop" / "outerloop", ignore=shutil.ignore_patterns("*.pyc"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(PROJECT / name, home / "outerloop")
        (home / ".gitconfig").write_text("[user]\nname = A Researcher\nemail = researcher@example.invalid\n")
        subprocess.run(["chown", "-R", f"{user.pw_uid}:{user.pw_gid}", home], check=True)
        cron = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", PRIVATE_CRON, "sh", home / "ready"], env={"PATH": "/usr/sbin:/usr/bin"}
        )
        index = {name: value for name, value in os.environ.items() if re.match(r"PIP_|SSL_CERT|(?i:.*_proxy)", name)}

        def typed(commands):
            become = ["nsenter", f"--mount=/proc/{cron.pid}/ns/mnt", f"-S{user.pw_uid}", f"-G{user.pw_gid}"]
            done = subprocess.run(
                [*become, "bash", "-ec", f"cd; {commands}"],
                env={"HOME": folder, "USER": "nobody", "PATH": "/usr/bin:/bin"} | index | slurm.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        try:
            wait_for((home / "ready").exists, "cron to start")
            typed("echo '# my own line' | crontab -")
            assert "failed" not in typed(walkthrough())
            root = home / ".local" / "share" / "outerloop"
            wait_for(
                lambda: list(root.glob("targets/*/forge/1/pull.md")), lambda: typed("venv/bin/outerloop status"), 400
            )
            [run] = json.loads(typed("venv/bin/outerloop status --json"))["runs"]
            assert run["verdicts"][-1]["credited"] and slurm.jobs(run["id"])
            assert "ok      tick" in typed("venv/bin/outerloop doctor")
            assert typed("venv/bin/outerloop schedule --remove >/dev/null; crontab -l") == "# my own line\n"
            typed(f"venv/bin/outerloop cancel {run['id']}")
        finally:
            cron.terminate()
            cron.wait()
