"""Start runs on a configured target: from its issues first, else on the benchmark least recently tried."""

import re
from collections.abc import Iterator

from outerloop.common.errors import Refused
from outerloop.core.pulls import Issue
from outerloop.core.target import Admitted, Origin, Taken, Target
from outerloop.kernel import starting
from outerloop.kernel.world import World
from outerloop.spec.contract import Contract
from outerloop.store.runs import RunJournal

LABEL = "outerloop:task"
MAX_ISSUE_TEXT = 20_000


def start_runs(world: World, name: str) -> Iterator[RunJournal]:
    """Each run as it starts. Where none does, `Refused` says why."""
    starting.check_room(world)
    source, count = starting.open_target(world, name), 0
    for issue in [*world.forge(source.target).issues(LABEL), None]:
        target = world.target_journal(source.target).read() or Target()
        benchmark = _benchmark(world, source.contract, target, issue)
        origin: Origin = "issue" if issue else "tick"
        request = Admitted(run="", benchmark=benchmark, origin=origin, holder=world.me, issue=issue and issue.number)
        if count and not issue:
            return
        try:
            starting.admission(world, target, source.contract, request)  # Cheap, before the costly checks.
            brief = issue and issue.model_copy(update={"body": issue.body[:MAX_ISSUE_TEXT]})
            started = starting.plan_run(world, source, benchmark).model_copy(update={"issue": brief})
            yield starting.start(world, started, origin)
            count += 1
        except Taken:
            continue
        except Refused:
            if count:
                return
            raise


def _benchmark(world: World, contract: Contract, target: Target, issue: Issue | None) -> str:
    able = [it.name for it in contract.benchmarks if it.tune or world.settings.agent.kind != "tuner"]
    names = able or [contract.benchmarks[0].name]
    for text in (issue.title, issue.body) if issue else ():
        if named := [name for name in names if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text)]:
            return named[0]
    return min(names, key=lambda name: target.tried.get(name, 0))
