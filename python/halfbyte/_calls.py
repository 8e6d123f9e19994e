"""One call of `chat` or `generate`, and the three ways to wait for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from . import _images, _prompts, _schemas, _texts
from ._answers import Answer, Stream, joined
from ._errors import RequestError
from ._loaded import Gathering, Loaded
from ._options import ChatOptions, GenerateOptions, check_names


def as_list(given: object) -> list[Any]:
    """The items of a list, or else a list of the one thing that was given."""
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]  # type: ignore[call-overload]


class Call:
    def __init__(self, prompts: list[_prompts.Encoded], is_one: bool, manner: dict[str, Any], schema: object) -> None:
        self._prompts = prompts
        self._is_one = is_one
        self._schema = schema
        self._manner = {**manner, "stop": _texts.strings(manner.get("stop"), "stop")}

    @classmethod
    def chat(cls, prompt: object, schema: object, options: Mapping[str, Any]) -> Call:
        check_names(options, ChatOptions.__annotations__)
        manner = {
            **options,
            "schema": _schemas.json_schema(schema),
            "tools": _schemas.definitions(options.get("tools")),
        }
        images = [_images.without_pillow(image) for image in _images.one_or_many(manner.pop("images", None))]
        is_one = isinstance(prompt, str) or _prompts.is_conversation(prompt)
        chats = [_prompts.as_messages(each) for each in ([prompt] if is_one else as_list(prompt))]
        return cls([_prompts.chat(messages, images) for messages in chats], is_one, manner, schema)

    @classmethod
    def generate(cls, prompt: object, options: Mapping[str, Any]) -> Call:
        check_names(options, GenerateOptions.__annotations__)
        prompts = [_prompts.raw(text) for text in as_list(prompt)]
        return cls(prompts, isinstance(prompt, str), {**options, "verbatim": True}, None)

    def result(self, model: Loaded) -> Answer | list[Answer]:
        answers = self._gather(model).result()
        return answers[0] if self._is_one else answers

    async def aresult(self, model: Loaded) -> Answer | list[Answer]:
        answers = await self._gather(model).aresult()
        return answers[0] if self._is_one else answers

    def stream(self, model: Loaded) -> Stream:
        if not self._is_one:
            raise RequestError("a stream takes one prompt; start one stream for each")
        return Stream(model.answer(self._prompts, [self._manner], streams=True), self._schema)

    def _gather(self, model: Loaded) -> Gathering[Answer]:
        job = model.answer(self._prompts, [self._manner])
        return Gathering(job, len(self._prompts), lambda update: joined([update], self._schema))
