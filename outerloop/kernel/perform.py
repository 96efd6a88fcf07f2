"""Do what an effect says. The result is the events to record."""

import signal
from collections.abc import Sequence

from outerloop.common.processes import send
from outerloop.core import effects as fx
from outerloop.core import events as ev
from outerloop.kernel import jobs
from outerloop.kernel.world import World
from outerloop.store import runs


def perform(world: World, journal: runs.RunJournal, effect: fx.Effect) -> Sequence[ev.Event]:
    run = journal.state
    match effect:
        case fx.Submit(key):
            jobs.submit(world, journal, key)
        case fx.Release(key):
            world.compute(run.start.compute).release(run.jobs[key].id or "")
            return [ev.JobReleased(key=key)]
        case fx.Cancel(id):
            world.compute(run.start.compute).cancel(id)
        case fx.Kill(holder):
            send(holder.pid, holder.born, signal.SIGKILL)
        case fx.Detach():
            world.wake_here(run.id)
        case _:
            return _publish_or_store(world, journal, effect)
    return []


def _publish_or_store(world: World, journal: runs.RunJournal, effect: fx.Effect) -> Sequence[ev.Event]:
    from outerloop.kernel import archive, baselines, publishing  # Most ticks and wakes only move jobs.

    run = journal.state
    match effect:
        case fx.Publish(trial):
            return publishing.publish(world, journal, trial)
        case fx.FindPull(trial):
            return [publishing.find_pull(world, run, trial)]
        case fx.Post(key):
            return publishing.post(world, run, key)
        case fx.Rebase():
            publishing.rebase(world, journal)
        case fx.Merge(head):
            return publishing.merge(world, journal, head)
        case fx.Archive(edition):
            return archive.archive(world, run, edition)
        case fx.KeepBaseline(trial):
            return baselines.keep(world, run, run.trials[trial - 1])
        case fx.WrapUp():
            return archive.wrap_up(world, run)
        case fx.Pack():
            runs.pack(world.root, journal)
    return []
