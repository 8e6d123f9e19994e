"""What a model says, whole or as it comes."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, cast

from ._errors import RequestError
from ._jobs import Job
from ._schemas import is_pydantic

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from ._native import Update

    Parsed = TypeVar("Parsed", default=Any)
else:
    from typing import TypeVar

    Parsed = TypeVar("Parsed")


@dataclass
class ToolCall:
    """A call that the model wants made. Its result goes back in a message whose `tool_call_id` is `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Delta:
    """The next part of an answer. It prints as its text. A tool call comes when it is whole."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]

    def __str__(self) -> str:
        return self.text


@dataclass
class Answer(Generic[Parsed]):
    """A model's turn. It prints as its text."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    """`None` only for a stream that has not been read to its end."""
    token_ids: list[int] = field(repr=False)
    prompt_tokens: int
    cached_tokens: int
    """The prompt's tokens that came from the prefix cache."""
    _schema: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @cached_property
    def parsed(self) -> Parsed:
        """The text as an instance of the class that was given as `schema`, or for a dict, as `json.loads` reads it."""
        if self._schema is None:
            raise RequestError("the answer has nothing to parse; ask with a `schema`")
        if self.finish_reason == "tool_calls":
            raise RequestError("the answer has tool calls in place of JSON; send their results, and ask again")
        if self.finish_reason != "stop":
            raise RequestError("the answer was cut short before its JSON ended; raise `max_tokens` or `session_len`")
        parse = self._schema.model_validate_json if is_pydantic(self._schema) else json.loads
        return cast("Parsed", parse(self.text))

    @property
    def message(self) -> dict[str, Any]:
        """The turn as a message, for the next call's list."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


def _calls(update: Update) -> list[ToolCall]:
    return [ToolCall(id, name, json.loads(arguments)) for id, name, arguments in update["tool_calls"]]


def joined(updates: list[Update], schema: object) -> Answer:
    last = updates[-1] if updates else None
    return Answer(
        text="".join(update["text"] for update in updates),
        reasoning="".join(update["reasoning"] for update in updates),
        tool_calls=[call for update in updates for call in _calls(update)],
        finish_reason=last["finish_reason"] if last else None,
        token_ids=[token for update in updates for token in update["token_ids"]],
        prompt_tokens=last["prompt_tokens"] if last else 0,
        cached_tokens=last["cached_tokens"] if last else 0,
        _schema=schema,
    )


class Stream(Generic[Parsed]):
    """An answer in progress, for one `for` or `async for`. Leaving that loop stops the work."""

    def __init__(self, job: Job, schema: object) -> None:
        self._job = job
        self._schema = schema
        self._updates: list[Update] = []

    def __iter__(self) -> Iterator[Delta]:
        for update in self._job:
            yield from self._take(update)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async for update in self._job:
            for delta in self._take(update):
                yield delta

    @property
    def answer(self) -> Answer[Parsed]:
        """All that has been read."""
        return joined(self._updates, self._schema)

    def _take(self, update: Update) -> Iterator[Delta]:
        self._updates.append(update)
        if update["text"] or update["reasoning"] or update["tool_calls"]:
            yield Delta(update["text"], update["reasoning"], _calls(update))
