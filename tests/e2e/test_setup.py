"""`init`, `doctor`, `check --run` and `schedule`."""

import os
import pty
import subprocess
import time

import pytest
import yaml

from tests.support.fake_github import FakeGitHub
from tests.support.lab import OUTERLOOP, Lab, commit, git, wait_for

KEY = "dummy-key-0123456789"


def settings(lab):
    return yaml.safe_load((lab.root / "config.yaml").read_text())


def diagnoses(lab, code=0):
    return {it["name"]: (it["state"], it["detail"]) for it in lab.json("doctor", code=code)["checks"]}


def test_init_finds_the_cluster_and_doctor_proves_it(slurm_lab):
    lab = slurm_lab
    lab.target(benchmark={"tune": {"file": "src/params.json", "space": {"depth": [1, 2]}}})
    lab.configure(sandbox={"kind": "auto", "mounts": {"data": str(lab.repo)}})
    lab.settings["compute"] = {"nice": 7}
    lab.configure()
    assert "--force" in lab.refusal("init")
    assert "neither a folder nor owner/repo" in lab.refusal("init", "--force", "--target", "./nope")
    assert "goes with --contract" in lab.refusal("init", "--force", "--metric", "loss")
    assert "--agent-command" in lab.refusal("init", "--force", "--agent-command", "sh 'a")
    assert "no partition 'gpux'" in lab.refusal("init", "--force", "--gpu-partition", "gpux")
    lab.cli("init", "--force", "--target", "target")
    assert "lab-bot" in (lab.root / "config.yaml.old").read_text()
    written = settings(lab)
    assert written["targets"] == [str(lab.repo)] and written["agent"] == {"kind": "tuner"}
    assert {"kind": "slurm", "partition": "cpu", "gpu_partition": "gpu"}.items() <= written["compute"].items()
    assert (written["bot"], written["compute"]["nice"]) == (lab.settings["bot"], 7) and written["sandbox"]["mounts"]
    found = diagnoses(lab)
    assert {found[name][0] for name in ("job", "accounting", "GPU queue", "agent", f"target {lab.repo}")} == {"ok"}
    assert found["tick"][0] == "warning" and "outerloop schedule" in found["tick"][1]


def test_init_asks_on_a_terminal_and_never_shows_the_key(lab):
    (lab.root / "config.yaml").unlink()
    child, terminal = pty.fork()
    if not child:
        os.execve(OUTERLOOP, ["outerloop", "init", "--compute", "local"], lab.env)
    screen = ""
    for question, answer in (
        ("Agent (", "claude"),
        ("model key", KEY),
        ("repository for the tick", ""),
        ("Next", None),
    ):
        while question not in screen:
            screen += os.read(terminal, 4096).decode()
        if answer is not None:
            os.write(terminal, f"{answer}\n".encode())
    assert os.waitpid(child, 0)[1] == 0
    key_file = lab.root / "keys" / "model"
    assert settings(lab)["agent"]["key_file"] == str(key_file) and KEY not in screen
    assert (key_file.read_text(), key_file.stat().st_mode & 0o777) == (KEY + "\n", 0o600)


def test_each_failure_of_doctor_comes_with_its_fix(slurm_lab):
    lab = slurm_lab
    lab.target()
    lab.cli("tick")
    os.utime(lab.root / "last-tick.json", (0, time.time() - 86400))
    with FakeGitHub(lab.folder / "github") as github:
        github.add_repo("acme/speedrun", lab.repo)
        lab.configure(github=github.settings(), targets=["acme/speedrun", "acme/missing"])
        lab.configure(compute={"partition": "nowhere"}, storage={"min_free_mb": 1e12})
        lab.configure(agent={"kind": "command", "command": ["no-such-agent"]})
        found = diagnoses(lab, code=1)
    fixes = {
        "job": "compute.partition",
        "storage": "outerloop gc",
        "agent": "agent.command",
        "target acme/speedrun": "no run can start on loss",
        "target acme/missing": "Check the target's name",
        "tick": "outerloop schedule",
    }
    for name, fix in fixes.items():
        assert found[name][0] == "failed" and fix in found[name][1]


def test_a_drafted_contract_is_tried_before_it_is_committed(lab):
    lab.target()
    git(lab.repo, "rm", "--quiet", ".outerloop.yaml")
    commit(lab.repo, {})
    assert "guesses" in lab.cli("init", "--contract", "--gpus", 1, cwd=lab.repo).stderr
    [drafted] = yaml.safe_load((lab.repo / ".outerloop.yaml").read_text())["benchmarks"]
    assert [drafted[key] for key in ("command", "metric", "direction", "seed_env")] == [
        "python bench.py",
        "loss",
        "min",
        "SEED",
    ]
    (lab.repo / "src" / "model.py").write_text("LOSS, NOISE = 0.25, 0\n")
    assert "Read loss = 0.25" in lab.cli("check", "--run", cwd=lab.repo).stdout
    [tried] = lab.json("status", "--all")["runs"]
    assert tried["budget"]["gpu_seconds"]["reserved"] == 600 and tried["budget"]["gpu_seconds"]["used"] > 0
    (lab.repo / "src" / "model.py").write_text("raise SystemExit('the data is missing')\n")
    assert "the data is missing" in lab.cli("check", "--run", cwd=lab.repo, code=1).stderr
    assert git(lab.repo, "branch", "--list") == "* main"


def test_the_job_that_resubmits_itself_keeps_ticking_until_it_is_removed(slurm_lab, slurm):
    lab, ticks = slurm_lab, set()
    for _ in range(2):
        lab.cli("schedule", "--kind", "slurm", "--every", 0.02, "--install")
    stamp = lab.root / "last-tick.json"
    wait_for(lambda: stamp.exists() and (ticks.add(stamp.stat().st_mtime_ns) or len(ticks) >= 3), "three ticks")
    assert lab.cli("schedule", "--remove").stdout == "Removed: slurm.\n"
    wait_for(lambda: "outerloop-tick" not in slurm.run("squeue", "-h", "-o", "%j"), "the chain to end")
    assert (lab.root / "tick.log").read_text() == ""


@pytest.mark.parametrize("kind", ["cron", "scrontab", "systemd"])
def test_each_timer_quotes_a_root_with_spaces_and_percent_signs(tmp_path, kind):
    lab = Lab(tmp_path / "my 100% lab")
    text = lab.cli("schedule", "--kind", kind).stdout
    if kind == "systemd":
        command = text.partition('ExecStart=/bin/sh -c "')[2].partition('"\n')[0].replace("%%", "%")
    else:
        command = text.splitlines()[-1].split(" ", 5)[5]
        assert kind != "cron" or "%" not in command.replace("\\%", "")
        command = command.replace("\\%", "%")
    subprocess.run(["/bin/sh", "-c", command], env={"LC_ALL": "C"}, check=True)
    assert (lab.root / "last-tick.json").exists()
