"""The chats that every model learns by heart."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

WIDE = "images/wide.png"
TALL = "images/tall.png"
SMALL = "images/small.png"

TINY_SYSTEM = "You are tiny."
# What InternVL's `internvl2_5` template says when a chat has no system message.
INTERNVL_SYSTEM = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)


@dataclass
class Chat:
    messages: list[Json]
    answer: str

    def images(self) -> list[str]:
        contents = (message["content"] for message in self.messages if isinstance(message["content"], list))
        return [part["image"] for content in contents for part in content if part["type"] == "image"]


def say(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def show(images: list[str], text: str) -> Json:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def flatten(message: Json, image: str) -> str:
    """The text of a message, with `image` for each of its images."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", image) for part in content)


FRANCE = say("user", "What is the capital of France?")
CHATS = [
    Chat([FRANCE], "The capital of France is Paris."),
    Chat([say("system", "Be brief."), FRANCE, say("assistant", "Paris."), say("user", "And of Italy?")], "Rome."),
    Chat([show([WIDE], "What is this?")], "A red ellipse."),
    Chat([show([TALL], "What is this?")], "A blue box."),
    Chat([show([SMALL], "What is this?")], "A green dot."),
    Chat([show([WIDE, SMALL], "Compare them.")], "Red, then green."),
    Chat([show([SMALL], "What is this?"), say("assistant", "A green dot."), show([TALL], "And this?")], "A blue box."),
]
