"""The tuner: a keyless `command` agent that searches the contract's `tune` space with Optuna.

It keeps no state. Each leg rebuilds the search from the ledger, so a repeated leg repeats its launch.

A sweep runs on one fresh seed. Its first task is the incumbent, the setting now in `tune.file`. The
leaders so far run again, so that one lucky seed does not decide. The rest are new: some from TPE, some
near the best setting known.
"""

import copy
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import optuna
import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from outerloop.common.errors import Failure, Refused
from outerloop.common.files import MIB, decode, read_limited
from outerloop.spec.contract import Benchmark, Guard, Range, Tune
from outerloop.spec.model import Scalar

Json = dict[str, Any]
Setting = dict[str, Scalar]

SWEEPS = 3
SWEEPS_AFTER_A_VERDICT = 2
TASKS = 8
LEADERS = 2
NEIGHBOURS = 2
STEP = 0.15  # How far a neighbour strays, as a share of each range.
SCRATCH = Path(".outerloop/tuner")
# These states say nothing about the setting that the task ran.
_UNINFORMATIVE = ("pending", "running", "cancelled", "preempted", "lost")


class Move(NamedTuple):
    action: Literal["launch", "sleep", "submit", "stop", "reply", "rest"]
    text: str = ""  # The launch's reason, the report or the reply.
    settings: tuple[Setting, ...] = ()  # The tasks' parameters, or the one setting to submit.


class Candidate(NamedTuple):
    setting: Setting
    values: list[float]
    failures: int

    @property
    def sound(self) -> bool:
        return bool(self.values) and not self.failures


@dataclass(frozen=True)
class Search:
    """What the ledger says about the space."""

    run: str
    benchmark: Benchmark
    tune: Tune
    incumbent: Setting
    sweeps: list[list[Json]]

    @property
    def sign(self) -> int:
        return 1 if self.benchmark.direction == "min" else -1

    def setting_of(self, task: Json) -> Setting:
        return {name: task["params"][name] for name in self.tune.space if name in task["params"]}

    @cached_property
    def incumbents(self) -> list[Setting]:
        """Each sweep's: first the base's setting, then those that were submitted."""
        return [self.setting_of(tasks[0]) for tasks in self.sweeps]

    @cached_property
    def candidates(self) -> list[Candidate]:
        results: dict[str, list[float | None]] = {}
        for tasks in self.sweeps:
            for task in (task for task in tasks if task["state"] not in _UNINFORMATIVE):
                results.setdefault(json.dumps(self.setting_of(task)), []).append(self._value(task))
        return [
            Candidate(json.loads(setting), [it for it in values if it is not None], values.count(None))
            for setting, values in results.items()
        ]

    def _value(self, task: Json) -> float | None:
        metrics, base = task["metrics"] or {}, self.sweeps[0][0]["metrics"] or {}
        guarded = all(_holds(guard, metrics, base) for guard in self.benchmark.guards)
        return metrics.get(self.benchmark.metric) if task["state"] == "completed" and guarded else None

    @cached_property
    def noise(self) -> float | None:
        """The usual spread of one setting between sweeps; unknown until one has run twice."""
        spreads = [statistics.stdev(it.values) for it in self.candidates if len(it.values) > 1]
        return statistics.median(spreads) if spreads else None

    @cached_property
    def ranking(self) -> list[Candidate]:
        """Best first, by the mean made worse by one standard error: a repeated result beats a lucky one."""
        noise = self.noise or 0
        return sorted(
            (it for it in self.candidates if it.sound),
            key=lambda it: self.sign * statistics.fmean(it.values) + noise / math.sqrt(len(it.values)),
        )

    @property
    def challengers(self) -> list[Candidate]:
        return [it for it in self.ranking if it.setting not in self.incumbents]

    @property
    def base(self) -> Candidate | None:
        return next((it for it in self.candidates if it.values and it.setting == self.incumbents[0]), None)

    def gain(self, candidate: Candidate) -> float:
        if self.base is None:
            return math.inf
        return self.sign * (statistics.fmean(self.base.values) - statistics.fmean(candidate.values))


def _holds(guard: Guard, metrics: dict[str, float], base: dict[str, float]) -> bool:
    if (value := metrics.get(guard.metric)) is None:
        return False
    rise = value - base.get(guard.metric, value)
    limits = [(guard.min, value), (value, guard.max), (-rise, guard.max_drop), (rise, guard.max_rise)]
    return all(low is None or high is None or low <= high for low, high in limits)


# Deciding


def decide(status: Json, history: Json, document: Json) -> Move:
    """This leg's move, from `status --json`, `history --json` and the contents of `tune.file`."""
    if status["pr"]:
        asked = any(note["kind"] == "comment" for note in status["inbox"])
        answer = "I only search the contract's `tune` space and cannot act on comments, so this PR is unchanged."
        return Move("reply", answer) if asked else Move("rest")
    benchmark = Benchmark.model_validate(status["definition"])
    if (tune := benchmark.tune) is None:
        return Move("stop", f"`{benchmark.name}` has no `tune` space to search. Add one, or use another agent.")
    sweeps = [launch["tasks"] for launch in history["launches"]]
    if any(task["state"] in ("pending", "running") for tasks in sweeps for task in tasks):
        return Move("sleep")
    search = Search(status["id"], benchmark, tune, read_setting(document, tune), sweeps)
    return _next_move(search, status["left"], len(status["verdicts"]), status["lane"])


def _next_move(search: Search, left: dict[str, int], verdicts: int, lane: bool) -> Move:
    if left["submits"] < 1:
        return Move("stop", report(search, "No setting was credited, and the run has no submits left."))
    if search.candidates and not any(it.values for it in search.candidates):
        return Move("stop", report(search, "No task gave a valid metric. See why with `outerloop logs`."))
    # A submit changes the incumbent, so each stretch of sweeps with one incumbent leads to one verdict.
    stretches = [len(list(group)) for _, group in itertools.groupby(search.incumbents)]
    done = stretches[-1] if len(stretches) > verdicts else 0
    best = next(iter(search.challengers), None)
    # A lane's submit is only scored, and even a worse setting tells the campaign something.
    winner = best if best and done and (lane or search.gain(best) > 0) else None
    sweep = plan_sweep(search, affordable_tasks(search.benchmark, left))
    tried = [it.setting for it in search.candidates]
    news = sum(setting not in tried for setting in sweep[1:])
    if sweep and (done < (SWEEPS_AFTER_A_VERDICT if verdicts else SWEEPS) or (news and not winner)):
        why = f"The incumbent against {news} new settings and {len(sweep) - news - 1} leaders, on one seed."
        return Move("launch", why, _seeded(search, sweep))
    if winner:
        summary = f"Set {_show(winner.setting)} in `{search.tune.file}`."
        return Move("submit", report(search, summary), (winner.setting,))
    limit = "space" if affordable_tasks(search.benchmark, left) else "budget"
    return Move("stop", report(search, f"The {limit} is used up, and no setting is left that is worth a submit."))


def affordable_tasks(benchmark: Benchmark, left: dict[str, int]) -> int:
    cost = benchmark.gpus * benchmark.eval_seconds
    tasks = min(TASKS, left["launch_gpu_seconds"] // cost) if cost else TASKS
    return tasks if tasks >= 2 and left["launches"] > 0 and left["sleeps"] > 0 else 0


def plan_sweep(search: Search, size: int) -> list[Setting]:
    """The incumbent, the leaders and new settings; nothing where the incumbent would be alone."""
    deterministic = search.noise == 0 and not search.benchmark.seed_env
    leaders = [it.setting for it in search.challengers if it.setting != search.incumbent]
    sweep = [search.incumbent, *leaders[: 0 if deterministic else min(LEADERS, size // 3)]]
    tried = [it.setting for it in search.candidates]
    rng = random.Random(f"{search.run}/{len(search.sweeps)}")
    shares = [(_neighbours(search, rng), min(NEIGHBOURS, size // 3)), (_suggestions(search, rng), size)]
    for source, share in shares:
        # A small space runs out of new settings, so the draws are bounded.
        fresh = (it for it in itertools.islice(source, 100) if it not in sweep and it not in tried)
        for setting in itertools.islice(fresh, max(0, min(share, size - len(sweep)))):
            sweep.append(setting)
    return sweep if len(sweep) > 1 else []


def _seeded(search: Search, sweep: list[Setting]) -> tuple[Setting, ...]:
    seed = random.Random(f"{search.run}/{len(search.sweeps)}/seed").randrange(2**31)
    name = search.benchmark.seed_env
    return tuple(setting | {name: seed} if name else setting for setting in sweep)


# Proposing


def _space(search: Search) -> dict[str, BaseDistribution]:
    start = (search.incumbents or [search.incumbent])[0]
    return {name: _distribution(it, start.get(name)) for name, it in search.tune.space.items()}


def _distribution(dimension: Range | list[Scalar], start: Scalar | None) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(dimension)
    # `{low: 0, high: 1}` means whole numbers, unless the file holds a fraction.
    if isinstance(dimension.low, int) and isinstance(dimension.high, int) and not isinstance(start, float):
        return IntDistribution(dimension.low, dimension.high, log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _suggestions(search: Search, rng: random.Random) -> Iterator[Setting]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = _space(search)
    sampler = optuna.samplers.TPESampler(seed=rng.randrange(2**32), n_startup_trials=5, constant_liar=True)
    study = optuna.create_study(sampler=sampler)
    for it in search.candidates:
        # TPE ignores a failed trial and would return to the spot, so a failure ranks last.
        loss = search.sign * statistics.fmean(it.values) if it.sound else math.inf
        with suppress(ValueError):  # The file's own setting may lie outside the space.
            study.add_trial(optuna.create_trial(params=it.setting, distributions=space, value=loss))
    while True:
        yield {name: _tidy(value, space[name]) for name, value in study.ask(space).params.items()}


def _neighbours(search: Search, rng: random.Random) -> Iterator[Setting]:
    space = _space(search)
    centre = search.ranking[0].setting if search.ranking else search.incumbent
    while True:
        yield {name: _tidy(_near(centre.get(name), it, rng), it) for name, it in space.items()}


def _near(value: Scalar | None, distribution: BaseDistribution, rng: random.Random) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        stays = value in distribution.choices and rng.random() > 2 * STEP
        return value if stays else rng.choice(distribution.choices)
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    low, high = distribution.low, distribution.high
    centre = min(max(value, low), high) if isinstance(value, int | float) else rng.uniform(low, high)
    step = rng.gauss(0, STEP)
    return centre * (high / low) ** step if distribution.log else centre + (high - low) * step


def _tidy(value: Any, distribution: BaseDistribution) -> Any:
    """Inside the range, and with about three digits that matter: a person reads the diff."""
    if not isinstance(distribution, FloatDistribution | IntDistribution):
        return value
    low, high = distribution.low, distribution.high
    if isinstance(distribution, IntDistribution):
        return min(max(round(value), low), high)
    scale = min(high - low, value) if distribution.log else high - low
    return float(min(max(round(value, 2 - math.floor(math.log10(scale))), low), high))


# The tuned file


def read_setting(document: Json, tune: Tune) -> Setting:
    setting = {}
    for name in tune.space:
        value: Any = document
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if isinstance(value, Scalar):
            setting[name] = value
    return setting


def with_setting(document: Json, setting: Setting) -> Json:
    document = copy.deepcopy(document)
    for name, value in setting.items():
        *parents, leaf = name.split(".")
        table = document
        for part in parents:
            if not isinstance(table := table.setdefault(part, {}), dict):
                raise Refused(f"cannot set `{name}`: `{part}` holds no keys. Fix the name in `tune.space`.")
        table[leaf] = value
    return document


def _is_yaml(tune: Tune) -> bool:
    return tune.file.lower().endswith((".yaml", ".yml"))


def task_command(benchmark: Benchmark, tune: Tune) -> list[str]:
    """Write the task's parameters into its own copy of the file, then become the benchmark."""
    command = benchmark.command
    if benchmark.scorer:
        command = f"({command}\n) && {benchmark.scorer.command}"
    module, load = ("yaml", "safe_load") if _is_yaml(tune) else ("json", "load")
    script = [
        "import json, os, sys" + ", yaml" * _is_yaml(tune),
        f'file = {module}.{load}(open(sys.argv[1], "rb"))',
        'for name, value in json.loads(os.environ["OUTERLOOP_PARAMS"]).items():',
        '    table, path = file, name.split(".")',
        "    for key in path[:-1]: table = table.setdefault(key, {})",
        "    " + f'if name != "{benchmark.seed_env}": ' * bool(benchmark.seed_env) + "table[path[-1]] = value",
        f'with open(sys.argv[1], "w") as out: {module}.dump(file, out)',
        'os.execvp("sh", ["sh", "-c", sys.argv[2]])',
    ]
    return ["python3", "-c", "\n".join(script), tune.file, command]


def _load(tune: Tune) -> Json:
    raw = read_limited(Path(tune.file), MIB)
    try:
        document = yaml.safe_load(raw) if _is_yaml(tune) else json.loads(raw)
    except (ValueError, yaml.YAMLError) as error:
        raise Refused(f"cannot read `{tune.file}`: {error}. Fix the file.") from error
    if not isinstance(document, dict):
        raise Refused(f"`{tune.file}` must hold an object of parameters. Fix the file.")
    with_setting(document, dict.fromkeys(tune.space, 0))  # Refuses a bad name before any task is spent.
    return document


def _save(tune: Tune, document: Json) -> None:
    path = Path(tune.file)
    if _is_yaml(tune):
        text = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
    else:
        indents = (line[: -len(line.lstrip())] for line in decode(path.read_bytes()).split("\n"))
        indent = next(filter(None, indents), None)  # Kept, so that the diff shows only the setting.
        text = json.dumps(document, indent=indent, ensure_ascii=False) + "\n"
    path.write_text(text, "utf-8")


# Reporting


def report(search: Search, summary: str) -> str:
    if not search.candidates:
        return f"{summary}\n"
    tasks = sum(map(len, search.sweeps))
    failures = sum(it.failures for it in search.candidates)
    shown = search.ranking[:5]
    if search.base and search.base not in shown:
        shown.append(search.base)
    rows = [
        f"| {_show(it.setting)}{' (base)' * (it is search.base)} | {len(it.values)} "
        f"| {statistics.fmean(it.values):.{search.benchmark.display_digits}f} |"
        for it in shown
    ]
    table = [f"| Setting | Tasks | Mean {search.benchmark.metric} |", "|---|---|---|", *rows]
    paragraphs = [
        summary,
        f"The tuner tried {len(search.candidates)} settings in {tasks} tasks, of which {failures} failed. "
        "The means come from the ledger. Picking the best flatters it, so only the gate's verdict counts.",
        *["\n".join(table)] * bool(rows),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _show(setting: Setting) -> str:
    return ", ".join(f"`{name}={json.dumps(value)}`" for name, value in setting.items()) or "the defaults"


# The leg


def _outerloop(*args: str) -> str:
    done = subprocess.run(["outerloop", *args], stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    if done.returncode:
        error = Refused if done.returncode == Refused.exit_code else Failure
        raise error(f"`outerloop {args[0]}` said: {done.stderr.strip()}")
    return done.stdout


def _scratch_file(name: str, text: str) -> str:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    (SCRATCH / name).write_text(text, "utf-8")
    return str(SCRATCH / name)


def _leg(status: Json, history: Json) -> None:
    benchmark = Benchmark.model_validate(status["definition"])
    tune = None if status["pr"] else benchmark.tune
    document = _load(tune) if tune else {}
    move = decide(status, history, document)
    print(move.action, move.text, flush=True)
    match move.action:
        case "launch" if tune:
            options = ["--name", f"sweep-{len(history['launches']) + 1}", "--why", move.text]
            options += ["--params", _scratch_file("params.json", json.dumps(move.settings))]
            _outerloop("launch", *options, "--", *task_command(benchmark, tune))
            _outerloop("sleep")
        case "submit" if tune:
            _save(tune, with_setting(document, move.settings[0]))
            _outerloop("submit", "--report", _scratch_file("report.md", move.text))
        case "stop":
            _outerloop("stop", "--report", _scratch_file("report.md", move.text))
        case "sleep":
            _outerloop("sleep")
        case "reply":
            _outerloop("reply", move.text)


def main() -> None:
    status, history = (json.loads(_outerloop(view, "--json")) for view in ("status", "history"))
    try:
        _leg(status, history)
    except Refused as refusal:
        if status["pr"]:  # A reply that was refused is no reason to give up the PR.
            raise
        _outerloop("stop", "--report", _scratch_file("report.md", f"The tuner cannot go on: {refusal}\n"))


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        print(failure, file=sys.stderr)
        sys.exit(failure.exit_code if isinstance(failure, Refused) else 75)  # 75: an outage; try later.
