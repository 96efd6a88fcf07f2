"""A trial's pairs, read from its batches."""

from typing import NamedTuple

from outerloop.core.failures import TaskFailure, classify
from outerloop.core.records import Metrics
from outerloop.core.state import Batch, Run, Trial
from outerloop.spec.contract import Benchmark


class Measurement(NamedTuple):
    seed: int | None
    first: str
    base: Metrics
    candidate: Metrics
    failures: dict[str, TaskFailure]
    environment: str


def looks(run: Run, trial: Trial, benchmark: Benchmark) -> list[Batch]:
    batches = (run.batches[key] for key in trial.batches)
    return [batch for batch in batches if batch.plan.kind == "pairs" and batch.plan.name == benchmark.name]


def measurements(run: Run, trial: Trial, benchmark: Benchmark | None = None) -> list[Measurement]:
    """The pairs that have settled, on the trial's own benchmark unless another is named."""
    if trial.plan.repeats:
        return measurements(run, run.trials[trial.plan.repeats - 1], benchmark)
    benchmark = benchmark or trial.plan.benchmarks[0]
    known = {baseline.seed: baseline.metrics for baseline in trial.plan.known}
    return [
        Measurement(
            seed=params["seed"],
            first=params["sides"][0],
            base=end.side("base").metrics if "base" in params["sides"] else known[params["seed"]],
            candidate=end.side("candidate").metrics,
            failures={side: why for side in params["sides"] if (why := classify(end, side, benchmark.metric))},
            environment=end.record.environment if end.record else "",
        )
        for batch in looks(run, trial, benchmark)
        for params, end in zip(batch.plan.params, run.ends(batch), strict=True)
        if end
    ]
