"""Guess a first contract from a repository's files. A person reads the draft before it counts."""

import re
from pathlib import Path

from outerloop.common.files import tail

_SCRIPTS = ("bench", "benchmark", "evaluate", "eval", "train", "main", "run")
_METRIC = re.compile(
    r"""["'](\w*(?:loss|error|perplexity|seconds|time|latency|acc|accuracy|score|reward|f1|throughput)\w*)["']?\s*[:=]""",
    re.IGNORECASE,
)
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|seconds|time|latency", re.IGNORECASE)
_SEED = re.compile(r"""(?:environ(?:\.get)?[(\[]|getenv\()["'](\w*SEED\w*)["']|\$\{?(\w*SEED\w*)""")
_NOT_THE_AGENTS = {"tests", "test", "docs", "data", "venv", "build", "dist", "node_modules", "__pycache__"}


def guess(repo: Path, given: dict[str, str]) -> dict[str, str]:
    """A value for each part of the contract that is not given."""
    scripts = (repo / f"{name}{ending}" for name in _SCRIPTS for ending in (".py", ".sh"))
    named = (repo / word for word in given.get("command", "").split())
    script = next((path for path in (*named, *scripts) if path.is_file()), None)
    source = tail(script, 1 << 20) if script else ""
    metrics = _METRIC.findall(source)
    metric = given.get("metric") or (metrics[-1] if metrics else "score")
    seed = _SEED.search(source)
    guesses = {
        "command": f"{'python' if script.suffix == '.py' else 'sh'} {script.name}" if script else "python bench.py",
        "metric": metric,
        "direction": "min" if _LOWER_IS_BETTER.search(metric) else "max",
        "seed_env": (seed[1] or seed[2]) if seed else "",
        "gpus": "1" if "cuda" in source else "0",
        "minutes": "10",
        "scope": ",".join(_scope(repo, script)),
    }
    return {name: value for name, value in guesses.items() if name not in given}


def _scope(repo: Path, script: Path | None) -> list[str]:
    """The code, but not the script that measures it, unless that is all there is."""
    if (repo / "src").is_dir():
        return ["src/"]
    entries = [
        it for it in sorted(repo.iterdir()) if it != script and it.name[0] != "." and it.name not in _NOT_THE_AGENTS
    ]
    code = [f"{it.name}/" for it in entries if it.is_dir() and any(it.glob("*.py"))]
    code += [it.name for it in entries if it.suffix == ".py" or it.stem in ("params", "config")]
    return code or [script.name if script else "src/"]
