"""What transformers computes from a written folder, in f32."""

import json
import random

import torch  # type: ignore[import-not-found]
from safetensors.torch import save_file

from .chats import CHATS, WIDE, Json
from .folder import CHECKPOINTS, Folder, Tensors, write_table
from .training import answer_ids, continued, leads, step_logits
from .vocabulary import DONOR, PIECES

EXPECTED = CHECKPOINTS / "expected"
LENGTH = 160
ROWS = sorted({*range(7), *range(6, LENGTH, 7), *range(LENGTH - 4, LENGTH)})
MIN_LEAD = 8


def write(folder: Folder) -> None:
    model = folder.load().requires_grad_(False)
    tokenizer = folder.tokenizer()
    tensors: Tensors = {}
    chats: list[Json] = []
    for index, chat in enumerate(CHATS):
        prompt = folder.inputs(chat)
        prompt_ids = prompt["input_ids"][0].tolist()
        answer = answer_ids(folder, chat)
        steps = step_logits(model, prompt, answer)
        # So the answer is the greedy one.
        assert leads(steps, answer).min() > MIN_LEAD, chat
        chats.append(
            {
                "messages": chat.messages,
                "text": chat.answer,
                "prompt": tokenizer.decode(prompt_ids),
                "prompt_ids": prompt_ids,
                "output_ids": answer[:-1],
            }
        )
        tensors[f"chat.{index}.logits"] = steps[0]
        if chat.images():
            tensors[f"chat.{index}.steps"] = steps
            tensors[f"chat.{index}.positions"] = folder.positions(model, continued(prompt, answer))
        if chat.images() == [WIDE]:
            image = {name: prompt[name] for name in ["pixel_values", "image_grid_thw"] if name in prompt}
            tensors["wide.pixels"] = image["pixel_values"]
            tensors["wide.features"] = torch.cat(list(model.get_image_features(**image).pooler_output))
            tensors["wide.grid"] = image.get("image_grid_thw", [None])[0]

    opening = chats[0]["prompt_ids"] + chats[0]["output_ids"]
    ids = opening + random.Random(0).choices(range(PIECES), k=LENGTH - len(opening))
    tensors["logits"] = model(torch.tensor([ids]), use_cache=False).logits[0, ROWS]
    samples = [sample["text"] for sample in json.loads((EXPECTED / f"{DONOR}.json").read_bytes())["texts"]]
    texts = [{"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)} for text in samples]

    fields = {"flags": [], "ids": ids, "rows": ROWS}
    write_table(EXPECTED / f"{folder.name}.json", fields, {"texts": texts, "chats": chats})
    copies = {name: tensor.float().contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(copies, EXPECTED / f"{folder.name}.safetensors", {"format": "pt"})
