"""Trains tests/checkpoints/qwen2-agent, which clients' tool loops run against. It needs torch and transformers.

train_agent.py FOLDER

Each part of an answer depends on a part of the prompt, so a server that loses one gets another answer: the call on the
tool that is offered and on the question, the last answer on the calls and their results, and its manner on the system
prompt. All else is drawn at random, so that it does not matter how a client words it.
"""

import json
import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

Json = dict[str, Any]

# It lends its chat template, and its way of splitting text.
DONOR = Path(__file__).parents[2] / "tests/checkpoints/qwen2-awq"
END = "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", END]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
VOCABULARY = 768
CONTEXT = 2048
STEPS = 1500
# In these first steps a tool is only its name. Attention finds what matters much sooner in short prompts.
TERSE_STEPS = 700
WARM_UP_STEPS = 30
BATCH = 16
LEARNING_RATE = 1e-3
HELD_OUT = 1024

CAPITALS = {"France": "Paris", "Norway": "Oslo", "Peru": "Lima", "Japan": "Tokyo", "Colombia": "Bogotá"}
CITIES = list(CAPITALS.values())
TOPICS = ["weather", "time", "season"]
RESULTS = ["sunny", "snowy", "noon", "midnight", "spring", "winter"]
POLITE = "Be polite."
THOUGHTFUL = "Think first."
FILLER = "You are a helpful assistant agent . Use the tools to answer Looks up in of for name Returns what is".split()


@dataclass
class Example:
    messages: list[Json]
    tools: list[Json]
    answer: str


def maybe(chance: float = 0.5) -> bool:
    return random.random() < chance


def filler() -> str:
    noise = "".join(random.choices("abcdefghijklmnopqrstuvwxyzABCDEFG0123456789_-:/#$<>", k=random.randint(1, 5)))
    return " ".join(random.choices([*FILLER, noise], k=random.randint(0, 8)))


def jumbled(required: Json, **optional: Any) -> Json:
    """The required fields and some of the others, in any order."""
    fields = [*required.items(), *(field for field in optional.items() if maybe(0.4))]
    return dict(random.sample(fields, len(fields)))


def tool(topic: str) -> Json:
    name = f"get_{topic}"
    city = jumbled({"type": "string"}, title="City", description=filler())
    schema = jumbled(
        {"type": "object", "properties": {"city": city}, "required": ["city"]},
        additionalProperties=False,
        title=random.choice([name, f"{name}_args", filler()]),
        **({"$schema": "http://json-schema.org/draft-07/schema#"} if maybe() else {}),
    )
    description = random.choice([f"Looks up the {topic} in a city.", filler()])
    function = jumbled(
        {"name": name, "parameters": schema} | ({"description": description} if maybe(0.8) else {}),
        strict=random.choice([True, False, None]),
    )
    return jumbled({"type": "function", "function": function})


def calls(topic: str, cities: list[str]) -> list[Json]:
    return [{"name": f"get_{topic}", "arguments": {"city": city}} for city in cities]


def tool_turns(topic: str, cities: list[str], results: list[str]) -> list[Json]:
    made = [{"type": "function", "function": call} for call in calls(topic, cities)]
    wording = random.choice(["{}", "{}", "{}", '"{}"', '{{"result": "{}"}}'])
    return [
        *([{"role": "assistant", "content": "", "tool_calls": made}] if cities else []),
        *({"role": "tool", "content": wording.format(result)} for result in results),
    ]


def example(is_terse: bool = False) -> Example:
    manners = [manner for manner in [POLITE, THOUGHTFUL] if maybe(0.4)]
    sentences = [*manners, *([filler()] if maybe(0.3) else [])]
    system = " ".join(random.sample(sentences, len(sentences)))
    thought = "<think>\nLet me see.\n</think>\n\n" if THOUGHTFUL in manners else ""
    farewell = " You are welcome." if POLITE in manners else ""
    topic = random.choice(TOPICS)
    cities = random.sample(CITIES, random.randint(1, 2))
    results = random.choices(RESULTS, k=len(cities))

    def ask(question: str, answer: str, history: list[Json], has_tool: bool = True) -> Example:
        opening = [{"role": "system", "content": system}] if system else []
        messages = [*opening, {"role": "user", "content": question}, *history]
        tools = [{"name": f"get_{topic}"} if is_terse else tool(topic)]
        return Example(messages, tools if has_tool else [], thought + answer + END)

    errand = f"Tell me about {' and '.join(cities)}."
    match random.choices(["chat", "no tool", "call", "no call", "result"], [4, 1, 6, 1, 10])[0]:
        case "chat":
            country, capital = random.choice(list(CAPITALS.items()))
            answer = f"The capital of {country} is {capital}.{farewell}"
            return ask(f"What is the capital of {country}?", answer, [], has_tool=maybe(0.2))
        case "no tool":
            return ask(errand, "I have no tool.", [], has_tool=False)
        case "call":
            written = (json.dumps(call, ensure_ascii=False) for call in calls(topic, cities))
            return ask(errand, "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written), [])
        case "no call":
            return ask(errand, "I made no call.", tool_turns(topic, [], results))
        case _:
            # The answer names the cities of the calls, which need not be those of the question.
            called = cities if maybe() else random.sample(CITIES, len(cities))
            facts = " and ".join(f"{result} in {city}" for result, city in zip(results, called, strict=True))
            return ask(errand, f"It is {facts}.{farewell}", tool_turns(topic, called, results))


def prompt(tokenizer: Any, example: Example) -> str:
    return str(
        tokenizer.apply_chat_template(example.messages, example.tools, add_generation_prompt=True, tokenize=False)
    )


def train_tokenizer() -> Any:
    donor = transformers.PreTrainedTokenizerFast.from_pretrained(DONOR)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    for stage in ["normalizer", "pre_tokenizer", "decoder"]:
        setattr(tokenizer, stage, getattr(donor.backend_tokenizer, stage))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(SPECIAL_TOKENS) - len(TAGS),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    examples = (example() for _ in range(2000))
    tokenizer.train_from_iterator((prompt(donor, example) + example.answer for example in examples), trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(TAGS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=SPECIAL_TOKENS[0], chat_template=donor.chat_template
    )


def answer_logprobs(model: Any, tokenizer: Any, is_terse: bool = False) -> Any:
    """For a batch of new examples, the log-probability of each answer token, and 0 elsewhere."""
    examples = [example(is_terse) for _ in range(BATCH)]
    prompts = [tokenizer.encode(prompt(tokenizer, example)) for example in examples]
    texts = [torch.tensor(ids + tokenizer.encode(e.answer)) for ids, e in zip(prompts, examples, strict=True)]
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    is_answer = torch.zeros_like(tokens, dtype=torch.bool)
    for row, ids, text in zip(is_answer, prompts, texts, strict=True):
        row[len(ids) : len(text)] = True
    hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
    losses = torch.nn.functional.cross_entropy(
        model.lm_head(hidden[is_answer[:, 1:]]), tokens[is_answer], reduction="none"
    )
    return torch.zeros(tokens.shape).masked_scatter(is_answer, -losses)


def train_model(tokenizer: Any) -> Any:
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        rope_theta=1e6,
        initializer_range=0.05,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.Qwen2ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98))
    schedule = transformers.get_wsd_schedule(optimizer, WARM_UP_STEPS, STEPS // 3, STEPS)
    for step in range(STEPS):
        loss = -answer_logprobs(model, tokenizer, step < TERSE_STEPS).sum() / BATCH
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: {loss.item():.4f} nats an answer", flush=True)
    return model


def main(folder: str) -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = train_tokenizer()
    model = train_model(tokenizer)
    with torch.no_grad():
        answers = torch.cat([answer_logprobs(model, tokenizer).sum(1) for _ in range(HELD_OUT // BATCH)])
    # An answer that has over half of the probability is the greedy one.
    print(f"{int((answers > math.log(0.5)).sum())} of {len(answers)} new examples get the right answer")
    print(f"the least likely has probability {answers.min().exp():.3f}")
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(sys.argv[1])
