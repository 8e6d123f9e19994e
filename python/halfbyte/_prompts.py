"""Brings messages, in the spellings of OpenAI, transformers and lmdeploy, to the one that the native half reads."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from . import _images, _json
from ._errors import RequestError

Message = Mapping[str, Any]
# A `Body` of `python/src/prompt.rs` as JSON, and its images.
Encoded = tuple[str, list[_images.Source]]

_IMAGE_TYPES = ("image", "image_url", "image_data")
_IMAGE_KEYS = ("url", "path", "data")


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def is_conversation(value: Any) -> bool:
    return is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def as_messages(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not is_conversation(prompt):
        _refuse("a prompt", "a string or a list of at least one message", prompt)
    return list(prompt)


def raw(text: object) -> Encoded:
    if not isinstance(text, str):
        _refuse("a prompt", "a string", text)
    return _json.encode_fields({"text": text}), []


def tokens(ids: object) -> Encoded:
    return _json.encode_fields({"input_ids": ids}), []


def chat(messages: Sequence[Message], images: Sequence[Any] = (), image_options: Message | None = None) -> Encoded:
    """`images` go before the text of the last message. `image_options` hold where an image has none of its own."""
    sources: list[_images.Source] = []
    turns = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            _refuse(f"`{name}`", "a dict", message)
        shown = [{"type": "image", "image": image} for image in images if index == len(messages) - 1]
        parts = [*shown, *_content(message, name)]
        calls = message.get("tool_calls") or ()
        turns.append(
            {
                "role": message.get("role") or "",
                "content": [_part(part, f"{name}.content", sources, image_options or {}) for part in parts],
                "name": message.get("name"),
                "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
                "tool_call_id": message.get("tool_call_id"),
                "tool_calls": [_call(call, f"{name}.tool_calls") for call in (calls if is_list(calls) else [calls])],
            }
        )
    return _json.encode_fields({"messages": turns}), sources


def _content(message: Message, name: str) -> Sequence[Any]:
    content: Any = message.get("content")
    if content is None and message.get("role") == "assistant":
        return []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not is_list(content):
        _refuse(f"`{name}.content`", "a string or a list of parts", content)
    return list(content)


def _part(part: Any, name: str, sources: list[_images.Source], image_options: Message) -> Message:
    kind = part.get("type") if isinstance(part, Mapping) else part
    if not isinstance(part, Mapping) or kind not in ("text", *_IMAGE_TYPES):
        _refuse(f"each part of `{name}`", "a dict of the type `text`, `image` or `image_url`", kind)
    if kind == "text":
        return {"text": part.get("text")}
    # The image is under its type's name, or in a dict there or beside it, which also has its options.
    fields = {key: value for key, value in part.items() if key != "type"}
    image = fields.pop(kind, None)
    if isinstance(image, Mapping):
        fields.update(image)
        image = None
    for key in _IMAGE_KEYS:
        image = fields.pop(key, image)
    sources.append(_images.source(image))
    return {"image": fields if fields.get("detail") == "low" else {**image_options, **fields}}


def _call(call: Any, name: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        _refuse(f"each of `{name}`", "a dict with a `function`", call)
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else _json.encode(arguments, name)
    return {"id": call.get("id") or "", "name": function.get("name"), "arguments": text}


def _refuse(what: str, wanted: str, given: object) -> NoReturn:
    raise RequestError(f"{what} must be {wanted}, not {given!r:.60}")
