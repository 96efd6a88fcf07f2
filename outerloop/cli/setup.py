"""Commands that set things up, and prove that they work."""

from pathlib import Path

import click

from outerloop.cli.shared import emit, json_option, say, with_world
from outerloop.common.errors import Refused
from outerloop.common.files import read_limited
from outerloop.core import budget
from outerloop.kernel.world import World
from outerloop.spec.contract import CONTRACT_FILE, Benchmark, Contract
from outerloop.spec.load import load_contract
from outerloop.spec.reading import MAX_BYTES


@click.command(epilog="Examples: outerloop check; outerloop check path/to/repo --run")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@json_option
@with_world
def check(world: World, file: Path | None, as_json: bool) -> None:
    """Validate a contract (by default the one in this folder) and the settings, and show what the gate costs."""
    path = (file or Path()) / CONTRACT_FILE if not file or file.is_dir() else file
    if not path.exists():
        raise Refused(f"there is no contract at {path}. `outerloop init --contract` drafts one.")
    contract, notices = load_contract(str(path), read_limited(path, MAX_BYTES))
    costs = {benchmark.name: _gate_cost(contract, benchmark) for benchmark in contract.benchmarks}
    for notice in notices:
        say(f"notice: {notice}")
    if as_json:
        emit({"contract": contract.model_dump(mode="json"), "notices": notices, "gate": costs})
        return
    print(f"{path} is valid. A run may use {budget.hours(contract.budgets.gpu_seconds)}.")
    for name, cost in costs.items():
        print(f"  {name}: {cost}")


def _gate_cost(contract: Contract, written: Benchmark) -> str:
    benchmark, limit = budget.affordable(written, contract.budgets), contract.budgets.gpu_seconds
    looks, pair = benchmark.gate.pairs, budget.pair_resources(benchmark).gpu_seconds
    said = f"the gate looks at {', '.join(map(str, looks))} pairs"
    if benchmark != written:
        said = "the budget cannot pay for the first look, so the gate falls back to one pair and the floor"
    said = f"{benchmark.direction} {benchmark.metric}; {said}"
    if not pair:
        return f"{said}, on no GPU"
    said += (
        f". It reserves {budget.hours(looks[0] * pair)} for the first look and {budget.hours(looks[-1] * pair)} for all"
    )
    short = "; the budget may end it early" if looks[-1] * pair > limit else ""
    return f"{said}{short}. Launches cannot spend its share of {budget.hours(budget.gate_share(benchmark, limit))}."
