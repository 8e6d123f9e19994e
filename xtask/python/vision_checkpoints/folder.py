"""What the layouts share: a folder's files, and how transformers reads them."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from PIL import Image
from safetensors.torch import save_file

from .chats import Chat, Json

# By the names of transformers' modules, unless said otherwise.
Tensors = dict[str, Any]

CHECKPOINTS = Path(__file__).parents[3] / "tests/checkpoints"


def open_images(chat: Chat) -> list[Image.Image]:
    return [Image.open(CHECKPOINTS / image).convert("RGB") for image in chat.images()]


def write_table(path: Path, fields: Json, tables: dict[str, list[Json]]) -> None:
    """Writes a JSON object with a line for each field, and for each row of a table."""

    def line(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False)

    entries = [f'"{name}": {line(value)}' for name, value in fields.items()]
    entries += [f'"{name}": [\n  ' + ",\n  ".join(map(line, rows)) + "\n]" for name, rows in tables.items()]
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")


class Folder(ABC):
    """A checkpoint in one published layout. By default it is one that transformers reads by itself."""

    name: str

    @property
    def path(self) -> Path:
        return CHECKPOINTS / self.name

    @abstractmethod
    def settings(self) -> dict[str, str | Json]:
        """Every file but the weights."""

    @abstractmethod
    def stored(self, weights: Tensors) -> Tensors:
        """The weights by their names on disk."""

    def write_settings(self) -> None:
        self.path.mkdir(exist_ok=True)
        for name, content in self.settings().items():
            indent = None if name in ["tokenizer.json", "vocab.json"] else 2
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=indent)
            (self.path / name).write_text(text + "\n", encoding="utf-8")

    def write_weights(self, weights: Tensors) -> None:
        tensors = {name: tensor.bfloat16() for name, tensor in self.stored(weights).items()}
        save_file(tensors, self.path / "model.safetensors", {"format": "pt"})

    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.path)

    def tokenizer(self) -> Any:
        return transformers.Qwen2Tokenizer.from_pretrained(self.path)

    def load(self) -> Any:
        model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            self.path, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model

    def inputs(self, chat: Chat) -> Tensors:
        """The model's arguments for a chat's prompt."""
        processor = transformers.AutoProcessor.from_pretrained(self.path)
        # Pillow resizes as the makers do. torchvision, the default, rounds otherwise.
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(self.path, backend="pil")
        prompt = processor.apply_chat_template(chat.messages, add_generation_prompt=True)
        return dict(processor(text=prompt, images=open_images(chat) or None, return_tensors="pt"))

    def positions(self, model: Any, inputs: Tensors) -> Any:
        """The three rope positions of each token, or None without M-RoPE."""
        return None
