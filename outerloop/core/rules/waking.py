"""See to it that someone comes when there is work: one wake job, or a process on this host."""

from outerloop.core import budget
from outerloop.core import effects as fx
from outerloop.core import events as ev
from outerloop.core.rules.agent import leg_is_due, running_launches
from outerloop.core.rules.review import next_lens
from outerloop.core.rules.steps import Steps, finished, statuses, troubled
from outerloop.core.seen import Seen
from outerloop.core.state import Job, Run

# How often a wake job is tried for one wait. After that, the tick wakes the run.
TRIES = 2
# How long the scheduler may take to notice that a dependency is met.
DEPENDENCY_SECONDS = 30


def _wakes(run: Run) -> list[Job]:
    return [job for job in run.open_jobs if not job.plan.batch]


def _has_work(run: Run, seen: Seen) -> bool:
    due = next_lens(run) or (leg_is_due(run) and budget.usd_left(run) > 0)
    return bool(due) and not run.troubled("agent", seen.now) and not run.troubled("leg", seen.now)


def _awaited(run: Run) -> list[Job]:
    """The jobs whose end is the next thing that can move the run."""
    arrays = [job for job in run.open_jobs if job.plan.batch]
    gate = [job for job in arrays if run.batches[job.plan.batch or ""].trial]
    return gate or (arrays if run.end or running_launches(run) else [])


def retire(run: Run, seen: Seen) -> Steps:
    """Notice wake jobs that ended without a word, and give up on those that will come too late or never."""
    for job in _wakes(run):
        if job.key == seen.me.job:
            continue
        status = (statuses(run, job, seen) or {}).get(0)
        if finished(run, job, seen):
            problem = job.doomed or f"it ended early ({status.state if status else 'gone'})"
            events: list[ev.Event] = [ev.WakeEnded(key=job.key, problem=problem)]
            if _never_came(run, job):
                reason = f"leg job {job.id} did not run its leg: {problem}; see `outerloop logs {run.id}`"
                events.append(troubled(run, "leg", reason, seen.now))
            yield events
        elif job.doomed or run.leg:
            continue
        elif (not job.id or (status and status.state == "pending")) and not _still_serves(run, job, seen):
            yield [ev.JobDoomed(key=job.key, reason="replaced")]


def _never_came(run: Run, job: Job) -> bool:
    """A job that was to start at once is tried again, but no faster than it fails."""
    hosted = any(leg.lease.holder.job == job.key for leg in run.legs)
    return job.key.startswith("leg") and job.doomed != "replaced" and not hosted and not run.end


def _still_serves(run: Run, job: Job, seen: Seen) -> bool:
    status = (statuses(run, job, seen) or {}).get(0)
    arrays = [run.jobs[key] for key in job.plan.after if run.jobs[key].plan.batch]
    waits_for = {array.key for array in arrays if not array.over}
    if run.end:
        return bool(waits_for)
    if not _has_work(run, seen):
        return waits_for <= {array.key for array in _awaited(run)}
    if waits_for:
        return False
    hindrance = status.hindrance if status else None
    if hindrance == "dependency" or (hindrance == "held" and arrays):
        since = max((run.batches[array.plan.batch or ""].closed_at or 0 for array in arrays), default=seen.now)
        return seen.now - since < (DEPENDENCY_SECONDS if hindrance == "dependency" else 0) or not job.released
    return True


def summon(run: Run, seen: Seen) -> Steps:
    if "summon" not in seen.powers or run.leg:
        return
    others = [job for job in _wakes(run) if job.key != seen.me.job and not job.doomed]
    behind = [seen.me.job] if seen.me.job in run.jobs and seen.me.job else []
    number = 1 + sum(not job.plan.batch for job in run.jobs.values())
    if seen.legs_here:
        yield from [fx.Detach()] if _has_work(run, seen) else []
    elif others:
        return
    elif _has_work(run, seen):
        yield [ev.JobPlanned(key=f"leg{number}", after=behind)]
    elif (awaited := _awaited(run)) and all(job.id for job in awaited):
        keys = [job.key for job in awaited]
        tries = sum(
            not job.plan.batch and set(keys) <= set(job.plan.after) and job.doomed != "replaced"
            for job in run.jobs.values()
        )
        if tries < TRIES:
            yield [ev.JobPlanned(key=f"wake{number}", after=keys + behind)]


def leave(run: Run, seen: Seen) -> Steps:
    """A wake job's last word. Whoever brings work after it knows that nobody is there."""
    job = run.jobs.get(seen.me.job or "")
    if job and not job.over and "summon" in seen.powers:
        yield [ev.WakeEnded(key=job.key)]
