"""lmdeploy's way to name or describe a chat template."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

from .. import _texts
from .._errors import FileError
from .handling import changed, refuse

_MARKS = {"system", "eosys", "user", "eoh", "assistant", "eoa", "tool", "eotool", "separator"}


@dataclass
class ChatTemplateConfig:
    """The marks around each role's turn. With none, the model's own template is used."""

    model_name: str
    model_path: str | None = None
    system: str | None = None
    meta_instruction: str | None = None
    eosys: str | None = None
    user: str | None = None
    eoh: str | None = None
    assistant: str | None = None
    eoa: str | None = None
    tool: str | None = None
    eotool: str | None = None
    separator: str | None = None
    capability: str | None = None
    stop_words: list[str] | None = None

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        text = json.dumps(asdict(self), ensure_ascii=False, indent=4)
        if file_path:
            with open(file_path, "w", encoding="utf-8") as file:
                file.write(text)
        return text

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> ChatTemplateConfig:
        given = os.fspath(file_or_string)
        is_text = given.lstrip().startswith("{")
        try:
            if is_text:
                fields = json.loads(given)
            else:
                with open(given, "rb") as file:
                    fields = json.load(file)
            return cls(**{"model_name": "custom", **fields})
        except (OSError, TypeError, ValueError, RecursionError) as cause:
            name = "the chat template" if is_text else given
            raise FileError(f"{name}: cannot be read as a ChatTemplateConfig in JSON: {cause}") from None


class Template:
    """What a `ChatTemplateConfig` asks of loading, and of each prompt."""

    def __init__(self, config: ChatTemplateConfig | None) -> None:
        given = changed(config) if config else {}
        if given.get("capability", "chat") not in ("chat", "completion"):
            raise refuse("capability", "it must be `chat` or `completion`")
        marks = {name: text for name, text in given.items() if name in _MARKS}
        self.is_raw = given.get("capability") == "completion" or (given.get("model_name") == "base" and not marks)
        self.stop_words = _texts.strings(given.get("stop_words"), "stop_words")
        # The system message of a conversation that has none.
        self.instruction: str | None = given.get("meta_instruction")
        # The value of `--chat-template`.
        self.flag: object = None if self.is_raw else marks or given.get("model_name")
