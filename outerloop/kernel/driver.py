"""The one driver: fold, observe, decide, record, perform; until nothing is due.

A first leg, a wake job, a tick and a typed command differ only in the powers that they bring.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic import BaseModel

from outerloop.common.errors import Failure, Unavailable
from outerloop.core import effects as fx
from outerloop.core import events as ev
from outerloop.core.records import Area
from outerloop.core.rules import agent, decide, review
from outerloop.core.rules.steps import Step, troubled
from outerloop.core.seen import News, Power, Queue, Seen
from outerloop.core.state import Run
from outerloop.core.transitions import IllegalEvent
from outerloop.kernel import jobs, observe
from outerloop.kernel.observe import Poll, Records
from outerloop.kernel.perform import perform
from outerloop.kernel.world import World
from outerloop.store.journal import Journal

QUICK: frozenset[Power] = frozenset({"compute", "summon"})
THOROUGH: frozenset[Power] = QUICK | {"forge", "tidy"}
WAKE: frozenset[Power] = THOROUGH | {"host", "linger"}

LINGER_SECONDS = 120


S = TypeVar("S", bound=BaseModel)
E = TypeVar("E", bound=BaseModel)
F = TypeVar("F")


@dataclass
class Loop(ABC, Generic[S, E, F]):
    """Takes the first step that is due, and asks again. It tries an effect once, so it always comes to an end."""

    world: World
    journal: Journal[S, E]
    _tried: set[F] = field(default_factory=set, init=False)

    def drive(self) -> S:
        while step := next((it for it in self._steps() if isinstance(it, list) or it not in self._tried), None):
            if isinstance(step, list):
                self.journal.append(step)
            else:
                self._tried.add(step)
                self._perform(step)
        self.journal.save_cache()
        return self.journal.state

    @abstractmethod
    def _steps(self) -> Iterator[list[E] | F]: ...

    @abstractmethod
    def _perform(self, effect: F) -> None: ...


@dataclass
class Driver(Loop[Run, ev.Event, fx.Effect]):
    powers: frozenset[Power]
    poll: Poll | None = None  # An old answer can delay a step, but never cause a wrong one.
    news: News | None = None
    unavailable: set[Area] = field(default_factory=set)
    _records: Records = field(default_factory=dict)
    _lingered: float = 0

    def _steps(self) -> Iterator[Step]:
        seen = self._observe()
        return decide(self.journal.state, seen)

    def _observe(self) -> Seen:
        world, run = self.world, self.journal.refresh()
        if not self.poll and run.open_jobs:
            self.poll = observe.poll(world, run.start.compute, [run])
            # The journal must be no older than the answer, or a job that was just planned looks like a stray.
            run = self.journal.refresh()
        queue, problem = self.poll or Poll(None)
        now = world.now()  # First, or a slow read could make a record look later than it is.
        if queue:
            observe.read_records(world, run, queue, self._records)
        holders = [lease.holder for lease in (run.leg and run.leg.lease, run.forge_lease) if lease]
        lens = review.next_lens(run)
        kind = world.agent(run, reviewing=bool(lens)).kind
        return Seen(
            now=now,
            me=world.me,
            powers=self.powers,
            entropy=int.from_bytes(os.urandom(16)),
            legs_here=world.settings.compute.legs == "here",
            queue=queue,
            queue_problem=problem,
            records=self._records,
            dead=frozenset(filter(world.is_dead, holders)),
            outage=observe.read_outage(world, kind) if lens or agent.leg_is_due(run) else None,
            news=self.news,
            tried=self._tried,
        )

    def _perform(self, effect: fx.Effect) -> None:
        if isinstance(effect, fx.Linger):
            return self._linger()
        run = self.journal.state
        job_ends = self._job_ends(run)
        try:
            if isinstance(effect, fx.Host):
                from outerloop.kernel import legs  # A tick hosts none.

                legs.host(self.world, self.journal, effect, job_ends, self._drive_jobs)
            self._record(perform(self.world, self.journal, effect), effect.area)
        except (Failure, OSError) as error:
            retry_at = error.retry_at if isinstance(error, Unavailable) else None
            self.unavailable |= {effect.area} if isinstance(error, Unavailable) else set()
            reason = str(error)
            self.journal.transact(
                lambda run: [] if run.closed else [troubled(run, effect.area, reason, self.world.now(), retry_at)]
            )
        if isinstance(effect, fx.Host):
            self.poll, self.news, self._lingered = None, None, 0
            self._tried.clear()
            hosted = any(leg.lease.holder == self.world.me for leg in self.journal.state.legs)
            # Another leg may follow in this job only if all of it fits.
            if self.world.stopping or (hosted and job_ends - self.world.now() < jobs.leg_seconds(run)):
                self.powers -= {"host"}

    def _drive_jobs(self) -> Queue | None:
        """For a leg in this process, whose launches go in and settle while it runs."""
        driver = Driver(self.world, self.journal, frozenset({"compute"}))
        driver.drive()
        return driver.poll.queue if driver.poll else None

    def _record(self, events: Iterable[ev.Event], area: Area) -> None:
        results = list(events)
        with suppress(IllegalEvent):  # Another driver has recorded this result, or the run has ended since.
            self.journal.transact(lambda run: results + [ev.Recovered(area=area)] * (area in run.troubles))

    def _linger(self) -> None:
        pause = min(0.2 + self._lingered / 4, 5)
        self.world.sleep(pause)
        self._lingered += pause
        self.poll = None
        if self._lingered < LINGER_SECONDS and not self.world.stopping:
            self._tried.discard(fx.Linger())

    def _job_ends(self, run: Run) -> float:
        """When the wake job that this process runs in reaches its time limit."""
        job, queue = run.jobs.get(self.world.me.job or ""), self.poll and self.poll.queue
        if not job:
            return float("inf")
        status = queue.tasks(run.ref(job)).get(0) if queue else None
        return (status and status.ends_at) or self.world.began + jobs.wake_seconds(run)
