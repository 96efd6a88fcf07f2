"""The agent of each kind."""

from outerloop.agents.base import Agent
from outerloop.agents.command import Command, Tuner
from outerloop.spec.settings import AgentSettings

_KINDS: dict[str, type[Agent]] = {"command": Command, "tuner": Tuner}


def make_agent(settings: AgentSettings) -> Agent:
    return _KINDS[settings.kind](settings)
