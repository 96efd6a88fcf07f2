"""Host one leg: take the lease, set the agent up, let it work, and record how it ended."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from outerloop.agents.base import Agent, Session
from outerloop.agents.kinds import make_agent
from outerloop.common.files import write_whole
from outerloop.core import budget
from outerloop.core import effects as fx
from outerloop.core import events as ev
from outerloop.core.rules import review
from outerloop.core.rules.agent import leg_number
from outerloop.core.rules.steps import backoff
from outerloop.core.seen import Queue
from outerloop.core.state import Run
from outerloop.kernel import jobs, observe, preparing
from outerloop.kernel.boxes import make_box
from outerloop.kernel.desk import COMMANDS, Desk
from outerloop.kernel.session import Sitting
from outerloop.kernel.world import World
from outerloop.sandbox.process import scratch_folder
from outerloop.spec.settings import AgentSettings
from outerloop.store.runs import RunJournal
from outerloop.views import briefs


def host(
    world: World, journal: RunJournal, effect: fx.Host, job_ends: float, drive: Callable[[], Queue | None]
) -> None:
    run = journal.state
    own = run.jobs.get(world.me.job or "")
    moved = [] if effect.lens or not run.legs else review.base_events(run, observe.tip_if_reachable(world, run))
    if moved or (own and own.doomed):
        world.stopping |= bool(own and own.doomed)
        journal.transact(lambda now: moved if not now.end and now.bases == run.bases else [])
        return
    lease = ev.LegBegan(
        epoch=effect.epoch,
        number=leg_number(run),
        lens=effect.lens,
        holder=world.me,
        deadline=min(job_ends, world.now() + jobs.leg_seconds(run)),
        notes=len(run.notes),
        commands=list(COMMANDS),
    )
    if not journal.append([lease]):
        return
    settings = world.agent(run, reviewing=bool(effect.lens))
    ending = ev.LegEnded(how="lost", detail="the kernel could not run the leg")
    try:
        with scratch_folder() as scratch:
            ending = (_review if effect.lens else _research)(Desk(world, journal, lease, drive), settings, scratch)
    finally:
        journal.transact(lambda run: _closing(world, run, lease, settings.kind, ending))


def _research(desk: Desk, settings: AgentSettings, scratch: Path) -> ev.LegEnded:
    world, run = desk.world, desk.journal.state
    paths = world.root.run(run.id)
    preparing.workspace(world, run)
    writable = {"workspace": paths.workspace, "home": paths.home, "store": paths.store}

    def sit(agent: Agent, conversation: str | None) -> ev.LegEnded:
        if desk.lease.number == 1 or (agent.converses and not conversation):
            background = preparing.background(world, run)
            lost = agent.converses and not conversation and desk.lease.number > 1
            prompt = briefs.brief(world.root, run, replace(background, lost_conversation=lost))
        else:
            prompt = briefs.wake(world.root, run)
        sitting = _sitting(desk, agent, scratch, writable, {"results": paths.results})
        return sitting.run(prompt, _session(run, sitting, conversation))

    agent = make_agent(settings)
    ending = sit(agent, run.conversation)
    return sit(make_agent(settings), None) if agent.forgot and run.conversation else ending


def _review(desk: Desk, settings: AgentSettings, scratch: Path) -> ev.LegEnded:
    world, run = desk.world, desk.journal.state
    preparing.evidence(world, run, scratch / "evidence")
    preparing.home(scratch / "home")
    sitting = _sitting(
        desk, make_agent(settings), scratch, {"home": scratch / "home"}, {"workspace": scratch / "evidence"}
    )
    return sitting.run(briefs.review(world.root, run, desk.lease.lens or ""), _session(run, sitting, None))


def _sitting(desk: Desk, agent: Agent, scratch: Path, writable: dict[str, Path], readable: dict[str, Path]) -> Sitting:
    run = desk.journal.state
    own = Path(tempfile.mkdtemp(dir=scratch))  # A leg's second sitting gets nothing that its first could write to.
    for name in ("scratch", "config", "kernel"):
        (own / name).mkdir()
    writable = writable | {"scratch": own / "scratch", "config": own / "config"}
    box, programs = make_box(desk.world, run.start.sandbox, run.contract), agent.mounts()
    if box.kind == "apptainer" and not agent.converses:  # The image has its own shell and Python.
        programs = [path for path in programs if not path.startswith(("/usr/bin/", "/bin/"))]
    box = replace(
        box,
        network=True,  # The model is out there.
        writable={name: str(path) for name, path in writable.items()},
        readable={name: str(path) for name, path in (readable | {"kernel": own / "kernel"}).items()},
        mounts=box.mounts + programs,
    )
    return Sitting(desk, agent, box)


def _session(run: Run, sitting: Sitting, conversation: str | None) -> Session:
    return Session(
        box=sitting.box,
        conversation=conversation,
        totals=run.totals if conversation else None,
        max_turns=run.start.contract.budgets.session_max_turns,
        max_usd=budget.usd_left(run),
    )


def _closing(world: World, run: Run, lease: ev.LegBegan, kind: str, ending: ev.LegEnded) -> list[ev.Event]:
    if not run.leg or run.leg.lease.epoch != lease.epoch:
        return []  # The lease was taken over, and this leg no longer has a say.
    if ending.how == "outage":
        reason = f"the {kind} agent is unavailable: {world.secrets.redact(ending.detail)}"
        trouble = backoff(observe.read_outage(world, kind), reason, world.now())
        write_whole(world.root.outage(kind), trouble.model_dump_json())
        return [ending, ev.Troubled(area="agent", trouble=trouble)]
    if ending.how == "lost":
        return [ending]
    world.root.outage(kind).unlink(missing_ok=True)
    events: list[ev.Event] = [ending, *[ev.Recovered(area="agent")] * ("agent" in run.troubles)]
    if lease.lens and not run.end and lease.lens not in run.trials[-1].answers:
        events.append(review.silence(lease.lens, ending.detail or "the reviewer exited without one"))
    return events
