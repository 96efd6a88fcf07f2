"""`decide`: from a run and what was seen, the steps that are due, most urgent first.

A step is a decision (events to record together) or an effect. The driver takes the first one that it
can, and asks again; so a rule may assume that no earlier rule has a decision left to record.
"""

from collections.abc import Iterator

from outerloop.core import effects as fx
from outerloop.core.rules import agent, ending, gate, jobs, leases, review, settling, waking
from outerloop.core.rules.steps import Step
from outerloop.core.seen import Seen
from outerloop.core.state import Run

RULES = (
    leases.take_over,
    settling.settle,
    review.hear,
    ending.doom_jobs,
    waking.retire,
    jobs.cancel,
    jobs.submit,
    jobs.report_trouble,
    agent.rule_on_leg,
    gate.advance,
    gate.keep_baselines,
    review.panel,
    review.publish,
    review.post,
    agent.host,
    review.follow_base,
    review.merge,
    ending.wrap_up,
    review.archive,
    leases.return_forge,
    settling.linger,
    waking.summon,
    waking.leave,
    ending.close,
)


def decide(run: Run, seen: Seen) -> Iterator[Step]:
    if run.closed:
        yield from [fx.Pack()] if "tidy" in seen.powers else []
        return
    for rule in RULES:
        for step in rule(run, seen):
            if not isinstance(step, fx.Effect):
                yield step
            elif step.power in seen.powers and step not in seen.tried and not run.troubled(step.area, seen.now):
                yield from leases.guarded(run, seen, step)
