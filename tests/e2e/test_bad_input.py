"""Each mistake gets one clear message, and leaves no job behind."""

import pytest

from outerloop.store.paths import listing
from tests.support.fake_github import FakeGitHub
from tests.support.lab import commit, contract, git, wait_for


def test_a_run_that_cannot_start_says_why_in_one_line_and_records_nothing(lab):
    def refusal(*args):
        [line] = lab.refusal(*args).splitlines()
        return line

    lab.target()
    lab.agent("raise SystemExit('no run may start')")
    assert "Did you mean 'loss'?" in refusal("run", lab.repo, "--benchmark", "los")
    assert "no commit on the branch nope" in refusal("run", lab.repo, "--base", "nope")
    assert "neither a folder nor owner/repo" in refusal("run", lab.folder / "absent")
    assert "not the top of a git repository" in refusal("run", lab.repo / "src")
    commit(lab.repo, {".outerloop.yaml": contract().replace("direction", "directoin")})
    for command in ("run", "check"):
        assert ".outerloop.yaml:3: benchmarks[0].directoin: unknown key; did you mean" in refusal(command, lab.repo)
    git(lab.repo, "rm", "--quiet", "--cached", ".outerloop.yaml")
    git(lab.repo, "commit", "--quiet", "--message", "Forget the contract")
    assert "The contract is read from the commit" in refusal("run", lab.repo)
    lab.configure(compute={"knd": "slurm"})
    assert "compute.knd: unknown key; did you mean 'kind'?" in refusal("run", lab.repo)
    assert not listing(lab.root / "live") and not lab.processes()


def test_a_target_that_the_forge_does_not_have_is_refused(lab):
    lab.agent("raise SystemExit('no run may start')")
    with FakeGitHub(lab.folder / "github") as github:
        lab.configure(github=github.settings("token"))
        [line] = lab.refusal("run", "acme/absent").splitlines()
    assert "cannot reach" in line and "acme/absent" in line and not listing(lab.root / "live")


@pytest.mark.parametrize(
    ("bench", "cause"),
    [("import missing_package", "No module named 'missing_package'"), ("print('los: 1')", "it gave no loss")],
)
def test_a_benchmark_that_is_broken_at_the_base_ends_the_run_with_the_cause(lab, bench, cause):
    lab.target({"bench.py": bench}, benchmark={"gpus": 1, "gate": {"pairs": [2]}})
    lab.agent("improve(); ol('submit')")
    id = lab.start()
    status = lab.finish(id)
    assert (status["outcome"], status["pr"], status["budget"]["gpu_seconds"]["outstanding"]) == ("failed", None, 0)
    assert "the base is broken" in status["report"] and cause in status["report"]
    assert "the base is broken" in lab.cli("status", id).stdout
    wait_for(lambda: not lab.processes(), "the last process to exit")


def test_an_out_of_scope_edit_and_a_failed_gate_are_messages_and_the_run_goes_on(lab):
    lab.target(benchmark={"gpus": 1})
    lab.agent(r"""
        if leg == 1:
            for path in ("bench.py", ".github/ci.yml", "odd name.txt"): write(path, "print('loss: 0')")
            improve(2.0)
            for request in (["submit"], ["launch", "--name", "a", "--", "true"]):
                say(ol(*request, code=2))
            say(json.loads(ol("status", "--json"))["budget"]["gpu_seconds"]["reserved"])
            subprocess.run("git checkout bench.py; rm -r .github odd*", shell=True, check=True)
            ol("submit")
        else:
            say(prompt)
            ol("stop", *report("It got worse"))
    """)
    id = lab.start()
    status = lab.finish(id)
    submit, launch, reserved, wake = lab.said(id)
    listed = {line.strip() for line in submit.splitlines() if line.startswith("  ")}
    assert submit == launch and listed == {"bench.py", ".github/ci.yml", "odd name.txt"} and reserved == 0
    [verdict] = status["verdicts"]
    assert not verdict["credited"] and verdict["gain"] == pytest.approx(-1, abs=0.1)
    assert "did not credit" in wake and "no better than the base" in wake and "3 pairs" in wake
    assert status["outcome"] == "no-improvement" and "It got worse" in status["report"]
