"""`init`: write the settings, or draft a contract."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from outerloop.cli.shared import given_root, root_option, say
from outerloop.common.errors import Refused
from outerloop.common.files import write_whole
from outerloop.setup import drafting
from outerloop.setup.survey import Survey, survey
from outerloop.spec.contract import CONTRACT_FILE
from outerloop.spec.load import load_contract
from outerloop.spec.reading import Document
from outerloop.spec.settings import Settings
from outerloop.store.paths import Root
from outerloop.views.render import render

AGENTS = click.Choice(["claude", "codex", "tuner", "command"])
_CONTRACT_QUESTIONS = {
    "command": "The command that runs the benchmark",
    "metric": "The metric that it prints",
    "direction": "Is it to be low (min) or high (max)",
    "seed_env": "The variable that seeds it, if any",
    "gpus": "GPUs for one evaluation",
    "minutes": "Minutes for one evaluation, at most",
    "scope": "The paths that the agent may change, with commas",
}


class Choices(dict[str, Any]):
    """Each setting comes from its flag, else from the person at the terminal, else from the proposal."""

    asks = False

    def settle(self, name: str, question: str, proposal: str | None, type: "click.Choice[str] | None" = None) -> None:
        if not self.get(name):
            self[name] = click.prompt(question, default=proposal or "", type=type, err=True) if self.asks else proposal

    def secret(self, name: str, what: str, file: Path) -> None:
        """A key is never on a command line: it is in a file, typed unseen, or on stdin."""
        key = sys.stdin.read() if self[name] == "-" else ""
        if not self[name] and self.asks:
            key = click.prompt(
                f"Paste the {what}, or leave this empty", default="", show_default=False, hide_input=True, err=True
            )
        if key.strip():
            file.parent.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as stream:
                stream.write(key.strip() + "\n")
            self[name] = str(file)
        elif self[name] == "-":
            raise Refused(f"stdin held no {what}. Pipe it in, or give the path of its file.")
        elif self[name]:
            self[name] = _absolute(self[name])


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@click.command(
    epilog="Examples: outerloop init; outerloop init --agent claude --key-file ~/key --target acme/speedrun "
    "--token-file ~/token; outerloop init --contract --command 'python train.py' --metric val_loss"
)
@click.option("--target", multiple=True, help="A target for the tick to start runs on. Repeatable.")
@click.option("--agent", type=AGENTS, help="Default: a CLI that is installed, else the tuner.")
@click.option("--agent-command", metavar="'CMD ARG'", help="The program of a `command` agent.")
@click.option("--key-file", metavar="FILE", help="Holds the model key; - reads the key from stdin.")
@click.option("--model", help="Default: the CLI's own.")
@click.option("--base-url", help="A gateway to the model.")
@click.option("--compute", type=click.Choice(["local", "slurm"]), help="Default: slurm where it answers.")
@click.option("--partition", help="For work with no GPU.")
@click.option("--gpu-partition")
@click.option("--gpu-type")
@click.option("--account")
@click.option("--legs", type=click.Choice(["job", "here"]), help="`here` where the nodes have no internet.")
@click.option("--sandbox", type=click.Choice(["auto", "bubblewrap", "apptainer", "none"]), default="auto")
@click.option("--image", metavar="PATH", help="For Apptainer.")
@click.option("--token-file", metavar="FILE", help="Holds a GitHub token; - reads the token from stdin.")
@click.option("--api-url", help="For GitHub Enterprise.")
@click.option("--bot", metavar="LOGIN", help="The author of commits.")
@click.option("--gpus", help="GPU slots of a workstation; with --contract, GPUs for one evaluation.")
@click.option("--contract", is_flag=True, help="Draft a contract for the repository in this folder instead.")
@click.option("--command", help="With --contract: what runs the benchmark.")
@click.option("--metric", help="With --contract.")
@click.option("--direction", help="With --contract: min or max.")
@click.option("--seed-env", help="With --contract.")
@click.option("--minutes", help="With --contract: the limit of one evaluation.")
@click.option("--scope", metavar="PATH,PATH", help="With --contract: what the agent may change.")
@click.option("--yes", "-y", is_flag=True, help="Ask nothing, even on a terminal.")
@click.option("--force", is_flag=True, help="Replace the file, and keep the old one as FILE.old.")
@root_option
def init(root: str | None, contract: bool, yes: bool, force: bool, **flags: Any) -> None:
    """Find Slurm, the sandbox and the agent CLIs, and write commented settings. It asks on a terminal."""
    home, chosen = Root.find(given_root(root)), Choices(flags)
    chosen.asks = sys.stdin.isatty() and not yes
    path = Path(CONTRACT_FILE).resolve() if contract else home.settings
    if path.exists() and not force:
        raise Refused(f"{path} exists already. Edit it, or replace it with --force.")
    text, next_step = _contract(home, chosen) if contract else _settings(home, chosen)
    if path.exists():
        write_whole(path.with_name(path.name + ".old"), path.read_bytes())
    write_whole(path, text)
    print(f"Wrote {path}\nNext: {next_step}")


def _settings(root: Root, chosen: Choices) -> tuple[str, str]:
    found = survey()
    say("\n".join(found.lines()))
    root.make()
    _choose_compute(chosen, found)
    usable = [kind for kind in found.agents if chosen.asks or chosen["key_file"]]
    chosen.settle("agent", "Agent", "command" if chosen["agent_command"] else next(iter(usable), "tuner"), AGENTS)
    chosen["binary"] = found.agents.get(chosen["agent"])
    if chosen["agent"] == "command":
        chosen.settle("agent_command", "Its command", None)
        words = shlex.split(chosen["agent_command"] or "")
        chosen["agent_command"] = [_absolute(word) if os.path.isfile(word) else word for word in words]
    elif chosen["agent"] != "tuner":
        chosen.secret("key_file", "model key", root.path / "keys" / "model")
    if found.bubblewrap_problem and found.apptainer:
        chosen.settle("image", "An Apptainer image to run in", None)
    chosen["image"] = chosen["image"] and _absolute(chosen["image"])
    chosen.settle("target", "A repository for the tick to start runs on (a path or owner/repo), if any", None)
    names = [chosen["target"]] if isinstance(chosen["target"], str) else chosen["target"] or []
    chosen["target"] = [_absolute(name) if os.path.isdir(os.path.expanduser(name)) else name for name in names if name]
    if chosen["token_file"] or any(not name.startswith("/") for name in chosen["target"]):
        chosen.secret("token_file", "GitHub token", root.path / "keys" / "github")
    text = render(root, "config.yaml", chosen=chosen, found=found)
    Document("the new settings", text.encode()).validate(Settings)
    if chosen["agent"] == "tuner" and found.agents:
        say(f"The agent is the keyless tuner. For {next(iter(found.agents))}, run init again with --key-file.")
    return text, "outerloop doctor"


def _choose_compute(chosen: Choices, found: Survey) -> None:
    chosen.settle("compute", "Compute", "slurm" if found.partitions else "local", click.Choice(["local", "slurm"]))
    if chosen["compute"] == "slurm":
        chosen.settle("partition", "Partition for work with no GPU", found.partition)
        chosen.settle("gpu_partition", "Partition for GPU work", found.gpu_partition)
        chosen.settle("account", "Account", next(iter(found.accounts), None))
        known = [partition.name for partition in found.partitions]
        for name in ",".join(filter(None, (chosen["partition"], chosen["gpu_partition"]))).split(","):
            if name and known and name not in known:
                raise Refused(f"there is no partition {name!r} that is up. Choose from {', '.join(known)}.")


def _contract(root: Root, chosen: Choices) -> tuple[str, str]:
    if not Path(".git").exists():
        raise Refused(f"{Path.cwd()} is not the top of a git repository. Go there first.")
    given = {name: chosen[name] for name in _CONTRACT_QUESTIONS if chosen[name]}
    for name, question in _CONTRACT_QUESTIONS.items():
        known = {key: chosen[key] for key in _CONTRACT_QUESTIONS if chosen[key]}
        chosen.settle(name, question, drafting.guess(Path.cwd(), known).get(name))
    name = re.sub(r"\W+|_", "-", chosen["metric"]).strip("-")[:64] or "benchmark"
    text = render(root, "contract.yaml", name=name, **{key: chosen[key] for key in _CONTRACT_QUESTIONS})
    load_contract("the draft", text.encode())
    if not chosen.asks and (guessed := [key for key in _CONTRACT_QUESTIONS if key not in given]):
        say(f"These are guesses, so read them: {', '.join(guessed)}.")
    return text, f"outerloop check --run, and then commit {CONTRACT_FILE}"
