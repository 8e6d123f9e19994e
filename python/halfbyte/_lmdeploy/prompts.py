"""The forms that lmdeploy takes a prompt in."""

import os
from collections.abc import Mapping
from typing import Any

from .. import _images, _prompts
from .._errors import RequestError
from .._prompts import Message
from ..vl.constants import IMAGE_TOKEN


def is_one(prompts: object) -> bool:
    return not isinstance(prompts, list) or _prompts.is_conversation(prompts)


def as_messages(prompt: Any) -> list[Message]:
    """A string, a message, a list of those, or a pair of a text and its images in either order."""
    if isinstance(prompt, tuple) and len(prompt) == 2 and not _prompts.is_conversation(prompt):
        text, images = reversed(prompt) if _shows_images(prompt[0]) and not _shows_images(prompt[1]) else prompt
        # The models were trained with their images first.
        shown = [{"type": "image", "image": image} for image in _images.one_or_many(images)]
        prompt = {"role": "user", "content": [*shown, {"type": "text", "text": text}]}
    return [_place_images(each) for each in _prompts.as_messages([prompt] if isinstance(prompt, Mapping) else prompt)]


def as_text(messages: list[Message]) -> str:
    """What lmdeploy makes of messages when there is no template: their texts, one after the other."""
    contents: list[Any] = [message.get("content") if isinstance(message, Mapping) else None for message in messages]
    if not all(isinstance(content, str) for content in contents):
        raise RequestError("without a chat template, each message's `content` must be a string, and so has no images")
    return "".join(contents)


def _shows_images(value: object) -> bool:
    return isinstance(value, list | bytes | os.PathLike) or _images.is_decoded(value) or _images.is_url(value)


def _place_images(message: Any) -> Any:
    """Moves a message's images to where its text has `IMAGE_TOKEN`, if it has any."""
    match message:
        case {"content": [*parts]} if all(isinstance(part, Mapping) for part in parts):
            texts = [part.get("text") for part in parts if part.get("type") == "text"]
        case _:
            return message
    if not all(isinstance(text, str) for text in texts):
        return message
    first, *rest = "".join(texts).split(IMAGE_TOKEN)
    images = [part for part in parts if part.get("type") != "text"]
    if not (rest and images):
        return message
    if len(rest) != len(images):
        raise RequestError(
            f"a message has {IMAGE_TOKEN} {len(rest)} times, and {len(images)} images; give one for each"
        )
    content: list[Message] = [{"type": "text", "text": first}]
    for image, text in zip(images, rest, strict=True):
        content += [{**image, "inline": True}, {"type": "text", "text": text}]
    return {**message, "content": content}
