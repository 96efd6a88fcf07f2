"""The agent of each kind."""

from outerloop.agents.base import Agent
from outerloop.agents.command import Command, Tuner
from outerloop.spec.settings import AgentSettings


def make_agent(settings: AgentSettings) -> Agent:
    # The relay brings HTTP and TLS along, which the wake of a command agent should not wait for.
    if settings.kind == "claude":
        from outerloop.agents.claude import Claude

        return Claude(settings)
    if settings.kind == "codex":
        from outerloop.agents.codex import Codex

        return Codex(settings)
    return Tuner(settings) if settings.kind == "tuner" else Command(settings)
