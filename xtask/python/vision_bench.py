"""Times the first token for one picture, on servers and in transformers, and prints what it found as JSON.

vision_bench.py FOLDER EXPECTED THREADS ROUNDS PORTS

PORTS is JSON: for each side, the port of each of its settings. A side's fastest setting runs the rounds.
"""

import base64
import io
import itertools
import json
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from PIL import Image

PICTURES = Path("tests/checkpoints")
# Longer than any side's threads spin after their work, which would slow the next side.
PAUSE_SECONDS = 0.5
ANSWER_TOKENS = 8
CLOSE_RATIO = 1.3


class Reply(NamedTuple):
    text: str
    prompt_tokens: int


# Takes a PNG file, a question and the most tokens to answer with.
Ask = Callable[[bytes, str, int], Reply]


class Chat(NamedTuple):
    picture: Path
    question: str
    answer: str
    prompt_tokens: int


def one_word_chats(expected: Path) -> list[Chat]:
    chats = []
    for chat in json.loads(expected.read_text(encoding="utf-8"))["chats"]:
        image, text = chat["messages"][0]["content"]
        if "one word" in text["text"]:
            chats.append(Chat(PICTURES / image["image"], text["text"], chat["text"].strip(), chat["prompt_tokens"]))
    return chats


def on_server(port: int) -> Ask:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]

    def ask(png: bytes, question: str, max_tokens: int) -> Reply:
        url = "data:image/png;base64," + base64.b64encode(png).decode()
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": parts}]
        body = json.dumps({"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0})
        address = f"http://127.0.0.1:{port}/v1/chat/completions"
        request = urllib.request.Request(address, body.encode(), {"Content-Type": "application/json"})
        with opener.open(request) as response:
            reply = json.load(response)
        return Reply(reply["choices"][0]["message"]["content"].strip(), reply["usage"]["prompt_tokens"])

    return ask


def in_transformers(folder: str, dtype: str) -> Ask:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    def ask(png: bytes, question: str, max_tokens: int) -> Reply:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(png))], return_tensors="pt").to(model.dtype)
        prompt_tokens = inputs.input_ids.shape[1]
        with torch.inference_mode():
            tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return Reply(processor.decode(tokens[0, prompt_tokens:], skip_special_tokens=True).strip(), prompt_tokens)

    return ask


def variants(picture: Path) -> Iterator[bytes]:
    """Files of the picture with noise in every pixel's last bit, so that no cache knows any of their tiles."""
    pixels = np.asarray(Image.open(picture).convert("RGB"))
    for seed in itertools.count():
        noise = np.random.default_rng(seed).integers(2, size=pixels.shape, dtype=np.uint8)
        file = io.BytesIO()
        Image.fromarray(pixels ^ noise).save(file, "PNG")
        yield file.getvalue()


def race(sides: dict[str, dict[str, Ask]], chat: Chat, rounds: int) -> dict[str, dict[str, object]]:
    pngs = variants(chat.picture)
    prompt_tokens = {}

    def seconds(side: str, setting: str) -> float:
        png = next(pngs)
        time.sleep(PAUSE_SECONDS)
        start = time.perf_counter()
        prompt_tokens[side] = sides[side][setting](png, chat.question, 1).prompt_tokens
        elapsed = time.perf_counter() - start
        print(f"{side}, {setting}: {elapsed:.2f} s", file=sys.stderr)
        return elapsed

    def fastest(side: str) -> str:
        """Leaves it warm. Settings that are close in a cold run get another."""
        cold = {setting: seconds(side, setting) for setting in sides[side]}
        leaders = [setting for setting in cold if cold[setting] <= CLOSE_RATIO * min(cold.values())]
        return leaders[0] if len(leaders) == 1 else min(leaders, key=lambda setting: seconds(side, setting))

    chosen = {side: fastest(side) for side in sides}
    times = [{side: seconds(side, setting) for side, setting in chosen.items()} for _ in range(rounds)]
    return {
        side: {"setting": setting, "seconds": [each[side] for each in times], "prompt_tokens": prompt_tokens[side]}
        for side, setting in chosen.items()
    }


def measure(folder: str, expected: Path, rounds: int, ports: dict[str, dict[str, int]]) -> dict[str, object]:
    chats = one_word_chats(expected)
    sides = {side: {name: on_server(port) for name, port in settings.items()} for side, settings in ports.items()}
    sides["transformers"] = {dtype: in_transformers(folder, dtype) for dtype in ("float32", "bfloat16")}
    found = race(sides, min(chats, key=lambda chat: chat.prompt_tokens), rounds)
    for side in (side for side in sides if side.startswith("halfbyte")):
        (ask,) = sides[side].values()
        found[side]["answers"] = [ask(chat.picture.read_bytes(), chat.question, ANSWER_TOKENS).text for chat in chats]
    return {**found, "answers": [chat.answer for chat in chats]}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [folder, expected, threads, rounds, ports]:
            torch.set_num_threads(int(threads))
            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            print(json.dumps(measure(folder, Path(expected), int(rounds), json.loads(ports))))
        case _:
            sys.exit(__doc__)
