"""The logits after a second turn with an image, for the checkpoints that learnt no such chat.

Nothing keeps the answer clear of near ties, so only its first step is recorded, for its logits to be compared.
"""

import json
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from safetensors.torch import load_file, save_file

from . import stored
from .chats import TALL, WIDE, Chat, Json, say, show
from .expected import EXPECTED
from .folder import CHECKPOINTS, Tensors, open_images, write_table

QUESTION = "What is this?"
MAX_REPRODUCTION_ERROR = 1e-4
MAX_F16_ERROR = 0.003
# Between the logits of the last expert chosen and the next. int8 activations move a logit by up to 0.07.
MIN_ROUTER_LEAD = 0.1


class Model:
    """A checkpoint that transformers has a class and a processor for."""

    def __init__(self, name: str, first_answer: str | None = None) -> None:
        self.name = name
        self.path = CHECKPOINTS / name
        chats = json.loads((EXPECTED / f"{name}.json").read_bytes())["chats"]
        self.index = [chat["messages"] for chat in chats].index([show([WIDE], QUESTION)])
        self.learnt: Json = chats[self.index]
        self.first_answer: str = first_answer or self.learnt["text"].strip()
        self.tensors: Tensors = load_file(EXPECTED / f"{name}.safetensors")

    def load(self) -> Any:
        return stored.load(self.path)

    def follow_up(self) -> Json:
        chat = {"messages": [*self.learnt["messages"], say("assistant", self.first_answer), show([TALL], QUESTION)]}
        chat |= {key: self.learnt[key] for key in ["chat_template_kwargs"] if key in self.learnt}
        ids = self.inputs(chat)["input_ids"][0].tolist()
        return {**chat, "prompt": self.decode(ids), "prompt_ids": ids}

    def inputs(self, chat: Json) -> Tensors:
        processor = transformers.AutoProcessor.from_pretrained(self.path)
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(self.path, backend="pil")
        variables = chat.get("chat_template_kwargs", {})
        prompt = processor.apply_chat_template(chat["messages"], add_generation_prompt=True, **variables)
        return dict(processor(text=prompt, images=open_images(Chat(chat["messages"], "")), return_tensors="pt"))

    def decode(self, ids: list[int]) -> str:
        return str(transformers.AutoTokenizer.from_pretrained(self.path).decode(ids))

    def logits(self, model: Any, chat: Json) -> Any:
        return model(**self.inputs(chat), use_cache=False).logits[0, -1].float()


class RenamedModel(Model):
    """A language model run as Llama. The stored features stand in for its tower, so both turns show the wide image."""

    def __init__(self, name: str, end_of_turn: int, image_start: int) -> None:
        super().__init__(name)
        self.end_of_turn = end_of_turn
        self.image_start = image_start

    def load(self) -> Any:
        return stored.load_as_llama(self.path)

    def follow_up(self) -> Json:
        messages, prompt, ids, answer = (self.learnt[key] for key in ["messages", "prompt", "prompt_ids", "text"])
        # What follows the system message's text also follows the answer: an end of turn, then the user's turn.
        return {
            "messages": [*messages, say("assistant", answer), *messages],
            "prompt": prompt + answer + prompt[prompt.index("<|im_end|>") :],
            "prompt_ids": ids + self.learnt["output_ids"] + ids[ids.index(self.end_of_turn) :],
        }

    def decode(self, ids: list[int]) -> str:
        """Knows only the first token of the learnt answer."""
        assert ids == self.learnt["output_ids"][:1], ids
        return "A"

    def logits(self, model: Any, chat: Json) -> Any:
        ids, features = torch.tensor(chat["prompt_ids"]), self.tensors["wide.features"]
        rows = model.get_input_embeddings()(ids)
        for start in (ids == self.image_start).nonzero() + 1:
            rows[start : start + len(features)] = features
        return model(inputs_embeds=rows[None], use_cache=False).logits[0, -1].float()


def error(row: Any, exact: Any) -> float:
    return float((row - exact).norm() / exact.norm())


def check_router(router: Any, _inputs: Any, outputs: Any) -> None:
    best = outputs[0].topk(router.top_k + 1).values
    assert (best[:, -2] - best[:, -1]).min() > MIN_ROUTER_LEAD


def write_follow_up(source: Model) -> None:
    model = source.load()
    recorded = source.tensors[f"chat.{source.index}.logits"]
    assert error(source.logits(model, source.learnt), recorded) < MAX_REPRODUCTION_ERROR, source.name

    for name, module in model.named_modules():
        if name.endswith(".mlp.gate"):
            module.register_forward_hook(check_router)
    chat = source.follow_up()
    logits = source.logits(model, chat)
    assert error(source.logits(model.half(), chat), logits) < MAX_F16_ERROR, source.name
    output_ids = [int(logits.argmax())]
    chat |= {"output_ids": output_ids, "text": source.decode(output_ids)}
    stem = f"{source.name}-follow-up"
    write_table(EXPECTED / f"{stem}.json", {}, {"chats": [chat]})
    save_file({"chat.0.steps": logits[None].clone()}, EXPECTED / f"{stem}.safetensors", {"format": "pt"})


def write() -> None:
    for source in [
        RenamedModel("internvl2-awq", end_of_turn=644, image_start=646),
        RenamedModel("qwen-vl-gptq", end_of_turn=482, image_start=694),
        Model("qwen2_5-vl-awq"),
        Model("qwen3-vl-w4a16"),
        Model("qwen3_5-awq"),
        # After the learnt answer, a router ties before the second question starts.
        Model("qwen3_5-moe-w4a16", first_answer="The red egg!"),
        Model("smolvlm"),
    ]:
        write_follow_up(source)
