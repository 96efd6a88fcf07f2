"""A run's first leg fills the seed cache, and its tasks then need no package index."""

import sys

import pytest

from tests.support.lab import commit, wait_for
from tests.support.package_index import serve, wheel

USE = "python -c 'import alpha, beta; print(\"loss:\", alpha.VERSION)'"
COMMANDS = {
    "requirements.txt": f"python -m pip install --quiet --target site -r requirements.txt && PYTHONPATH=site {USE}",
    "uv.lock": f"uv run --locked --python {sys.executable} {USE}",
}


@pytest.mark.parametrize("lock_file", COMMANDS)
def test_a_task_installs_its_dependencies_with_the_index_unreachable(lab, lock_file):
    ready, down = lab.folder / "ready", lab.folder / "down"
    lab.target(benchmark={"command": COMMANDS[lock_file], "eval_minutes": 5})
    lab.agent(f"""
        if leg == 1:
            write({str(ready)!r}, "")
            while not os.path.exists({str(down)!r}): time.sleep(0.1)
            ol("launch", "--name", "offline", "--", {COMMANDS[lock_file]!r})
            ol("sleep")
        else:
            ol("stop")
    """)
    with serve(wheel("alpha", "2.5", requires=["beta"]), wheel("beta")) as index:
        (index.write_uv_project if lock_file == "uv.lock" else index.write_requirements)(lab.repo, "alpha")
        commit(lab.repo, {})
        lab.env = index.environment() | {"OUTERLOOP_ROOT": str(lab.root)}
        id = lab.start()
        wait_for(ready.exists, "the first leg")
    down.touch()
    lab.finish(id)
    [task] = lab.json("history", id)["launches"][0]["tasks"]
    assert (task["state"], task["metrics"].get("loss")) == ("completed", 2.5), lab.logs(id, "offline")
