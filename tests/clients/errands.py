"""What the clients ask of tests/checkpoints/qwen2-agent, and what xtask/python/train_agent.py taught it to answer."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest

MODEL = "tiny"
QUESTION = "What is the capital of Colombia?"
ANSWER = "The capital of Colombia is Bogotá."
TOO_LONG = "Tell me about Oslo. " * 1000
CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_weather(city: str) -> str:
    """Looks up the weather in a city."""
    return {"Oslo": "snowy"}[city]


def get_time(city: str) -> str:
    """Looks up the time in a city."""
    return {"Bogotá": "noon", "Tokyo": "midnight"}[city]


@dataclass
class Errand:
    """The answer is right only if the system prompt, the tool, the calls and their results all reached the model."""

    system: str
    question: str
    tool: Callable[[str], str]
    answer: str

    @property
    def messages(self):
        return [{"role": "system", "content": self.system}, {"role": "user", "content": self.question}]

    @property
    def function(self):
        return {"name": self.tool.__name__, "description": self.tool.__doc__, "parameters": CITY_SCHEMA}

    @property
    def thoughts(self):
        return ["Let me see."] if self.system == "Think first." else []

    def run(self, name, arguments):
        assert name == self.tool.__name__
        return self.tool(**arguments)


ERRANDS = {
    "one call": Errand("Be polite.", "Tell me about Oslo.", get_weather, "It is snowy in Oslo. You are welcome."),
    "thinking and two calls": Errand(
        "Think first.", "Tell me about Bogotá and Tokyo.", get_time, "It is noon in Bogotá and midnight in Tokyo."
    ),
}
each_errand = pytest.mark.parametrize("errand", ERRANDS.values(), ids=ERRANDS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def assert_streamed(pieces):
    """The answer to `QUESTION`, in several pieces."""
    pieces = [piece for piece in pieces if piece]
    assert "".join(pieces) == ANSWER and len(pieces) > 1
