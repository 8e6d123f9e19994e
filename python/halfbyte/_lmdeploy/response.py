"""lmdeploy's answers and chat sessions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from .._native import Update


@dataclass
class Response:
    """An answer, or in a stream its next part. A failure is an exception, so the fields for errors stay `None`."""

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: Literal["stop", "length"] | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    logits: None = field(default=None, repr=False)
    last_hidden_state: None = field(default=None, repr=False)
    index: int = 0
    routed_experts: None = field(default=None, repr=False)
    cached_tokens: int = 0
    error_code: None = field(default=None, repr=False)
    error_message: None = field(default=None, repr=False)

    def extend(self, other: Response) -> Response:
        """Adds the next part of a stream to this one."""
        self.text += other.text
        self.token_ids += other.token_ids
        if other.logprobs:
            self.logprobs = (self.logprobs or []) + other.logprobs
        self.generate_token_len = other.generate_token_len
        self.input_token_len = other.input_token_len
        self.finish_reason = other.finish_reason
        self.index = other.index
        self.cached_tokens = other.cached_tokens
        return self


def response(update: Update, earlier_tokens: int = 0) -> Response:
    return Response(
        text=update["text"],
        generate_token_len=earlier_tokens + len(update["token_ids"]),
        input_token_len=update["prompt_tokens"],
        finish_reason=update["finish_reason"],
        token_ids=update["token_ids"],
        logprobs=[{**dict(top), token: logprob} for token, logprob, top in update["logprobs"]] or None,
        index=update["index"],
        cached_tokens=update["cached_tokens"],
    )


@dataclass
class Session:
    """A conversation for `Pipeline.chat`. `history` has each prompt with its answer's text."""

    session_id: int
    prompt: Any = None
    response: Response | None = None
    history: list[tuple[Any, str]] = field(default_factory=list)

    def close(self) -> None:
        """Forgets the conversation."""
        self.prompt = None
        self.response = None
        self.history = []
