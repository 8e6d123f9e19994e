"""Teaches a model with random weights the chats, until each token of an answer leads by a wide margin."""

from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

from .chats import CHATS, Chat
from .folder import Folder, Tensors
from .vocabulary import END_OF_TURN

# In logits. Training aims higher than it must get, and rounding to bf16 takes a little away.
AIMED_LEAD = 12
TRAINED_LEAD = 9.5
MAX_STEPS = 600
LEARNING_RATE = 1e-3


def randomize(model: Any) -> None:
    """Leaves no bias, norm or gain neutral, so that a loader that drops one gets other logits."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "lm_head" in name:
            weight.data.normal_(0, 0.25)
        elif "cls_token" in name or "position_embeddings" in name:
            weight.data.normal_(0, 0.5)
        elif name.endswith("mlp.fc1.bias"):
            # The kinds of GELU differ most around here. Around 0, the wrong kind would pass the tests' tolerance.
            weight.data.normal_(-2, 0.2)
        elif name.endswith("mlp.fc2.weight"):
            # It makes up for those small activations.
            weight.data.normal_(0, 4 * weight.shape[1] ** -0.5)
        elif name.endswith("bias"):
            weight.data.normal_(0, 0.2)
        elif weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(0, weight[0].numel() ** -0.5)


def answer_ids(folder: Folder, chat: Chat) -> list[int]:
    return list(folder.tokenizer().encode(chat.answer + END_OF_TURN))


def continued(inputs: Tensors, ids: list[int]) -> Tensors:
    """The model's arguments with more text after the prompt."""
    tails = {"input_ids": ids, "attention_mask": [1] * len(ids), "mm_token_type_ids": [0] * len(ids)}
    return {
        name: torch.cat([tensor, torch.tensor([tails[name]])], 1) if name in tails else tensor
        for name, tensor in inputs.items()
    }


def step_logits(model: Any, prompt: Tensors, answer: list[int]) -> Any:
    return model(**continued(prompt, answer[:-1]), use_cache=False, logits_to_keep=len(answer)).logits[0]


def leads(logits: Any, answer: list[int]) -> Any:
    """For each step, how far the answer's token is ahead of each other one."""
    wanted = torch.tensor(answer)[:, None]
    return (logits.gather(1, wanted) - logits).scatter(1, wanted, torch.inf)


def train(folders: list[Folder]) -> Tensors:
    """One model that answers the prompts of all the folders."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(folders[0].config(), dtype=torch.float32).eval()
    randomize(model)
    lessons = [(folder.inputs(chat), answer_ids(folder, chat)) for folder in folders for chat in CHATS]
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, betas=(0.9, 0.98))
    for step in range(MAX_STEPS):
        ahead = torch.cat([leads(step_logits(model, prompt, answer), answer) for prompt, answer in lessons])
        if ahead.min() > TRAINED_LEAD:
            print(f"{folders[0].name}: learned in {step} steps", flush=True)
            return {name: weight.detach() for name, weight in model.named_parameters()}
        torch.nn.functional.softplus((AIMED_LEAD - ahead).logsumexp(1)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    raise RuntimeError(f"{folders[0].name} has not learned its chats in {MAX_STEPS} steps")
