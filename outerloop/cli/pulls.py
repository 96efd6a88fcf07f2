"""The local forge: PRs of targets that are given by path."""

import getpass
from collections.abc import Iterator
from typing import NamedTuple

import click

from outerloop.cli.look import read_runs
from outerloop.cli.shared import emit, json_option, with_world
from outerloop.common.errors import Refused
from outerloop.common.metrics import plain
from outerloop.core.state import Run
from outerloop.forge.local import LocalForge, LocalPull
from outerloop.kernel import observe
from outerloop.kernel.driver import THOROUGH, Driver
from outerloop.kernel.world import World
from outerloop.store.paths import listing
from outerloop.store.runs import all_ids
from outerloop.views import text

pull_argument = click.argument("which", metavar="PR")


class Found(NamedTuple):
    run: Run
    forge: LocalForge
    pull: LocalPull


def _local_pulls(world: World, ids: list[str]) -> Iterator[Found]:
    for run in read_runs(world, ids)[0]:
        if run.pull and isinstance(forge := world.forge(run.start.target), LocalForge):
            yield Found(run, forge, forge.get(run.pull.number))


def _find(world: World, which: str) -> Found:
    """By its number, or by its run where two targets have the same number. Live runs come first."""
    for ids in (listing(world.root.live), all_ids(world.root)):
        name = which.removeprefix("#").removeprefix("outerloop/")
        found = [
            it
            for it in _local_pulls(world, ids)
            if name in (str(it.pull.number), it.pull.url) or (name and it.run.id.startswith(name))
        ]
        if len(found) > 1:
            raise Refused(
                f"{which!r} could be the PR of {' or '.join(it.run.id for it in found[:5])}. Give the run's id."
            )
        if found:
            return found[0]
    raise Refused(f"there is no local PR {which!r}. `outerloop pr list --all` lists them.")


def _tell_run(world: World, run: Run) -> None:
    """The next tick would do the same."""
    if not run.end:
        Driver(world, world.journal(run.id), THOROUGH, news=observe.news(world, run, observe.tip(world, run))).drive()


@click.group(epilog='Examples: outerloop pr list; outerloop pr comment 1 "why 0.03?"; outerloop pr merge 1')
def pr() -> None:
    """Read and act on the PRs of local targets. PR is its number, or its run's id."""


@pr.command("list", epilog="Example: outerloop pr list --all")
@click.option("--all", "everything", is_flag=True, help="Merged and closed ones too.")
@json_option
@with_world
def list_(world: World, everything: bool, as_json: bool) -> None:
    """List the open PRs."""
    found = [it for it in _local_pulls(world, all_ids(world.root)) if everything or it.pull.state == "open"]
    if as_json:
        emit({"prs": [it.pull.model_dump() | {"run": it.run.id, "target": it.run.start.target} for it in found]})
    else:
        rows = [
            [pull.number, run.id, run.start.target, "draft" if pull.draft else pull.state, pull.title]
            for run, _, pull in found
        ]
        print(text.table(["PR", "RUN", "TARGET", "STATE", "TITLE"], rows) if rows else "No open PRs.")


@pr.command(epilog="Example: outerloop pr show 1")
@pull_argument
@json_option
@with_world
def show(world: World, which: str, as_json: bool) -> None:
    """Print a PR, its comments and its diff."""
    run, _, pull = _find(world, which)
    emit(pull.model_dump() | {"run": run.id}) if as_json else print(
        plain(f"{pull.markdown()}\n{pull_diff(world, run)}")
    )


def pull_diff(world: World, run: Run) -> str:
    assert run.proposal
    sealed = run.proposal.plan.sealed
    return world.mirror(run.start.target).diff(sealed.base, sealed.commit).decode(errors="replace")


@pr.command(epilog='Example: outerloop pr comment 1 "does it hold at batch size 64?"')
@pull_argument
@click.argument("words", metavar="TEXT")
@with_world
def comment(world: World, which: str, words: str) -> None:
    """Comment on a PR, which wakes its agent."""
    if not words.strip():
        raise Refused("the comment is empty. Give some text.")
    run, forge, pull = _find(world, which)
    forge.comment(pull.number, getpass.getuser(), words)
    _tell_run(world, run)
    print(f"Commented on PR {pull.number}.")


@pr.command(epilog="Example: outerloop pr merge 1")
@pull_argument
@with_world
def merge(world: World, which: str) -> None:
    """Merge a PR into its base branch, which ends its run."""
    run, forge, pull = _find(world, which)
    forge.merge(pull.number, pull.head)
    _tell_run(world, run)
    print(f"Merged PR {pull.number} into {pull.base}.")


@pr.command(epilog="Example: outerloop pr close 1")
@pull_argument
@with_world
def close(world: World, which: str) -> None:
    """Close a PR, which ends its run. Its branch stays."""
    run, forge, pull = _find(world, which)
    forge.close(pull.number)
    _tell_run(world, run)
    print(f"Closed PR {pull.number}.")
