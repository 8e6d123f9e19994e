"""`pipeline()`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

from .. import _console, _prompts, _schemas
from .._errors import RequestError
from .._jobs import Job
from .._loaded import Gathering, Loaded
from .._options import LoadOptions, Path, check_names
from . import engine_config, generation_config, vision
from .chat_template import ChatTemplateConfig, Template
from .engine_config import PytorchEngineConfig, SpeculativeConfig, TurbomindEngineConfig
from .generation_config import GenerationConfig
from .handling import Notices, changed, check_type, refuse
from .prompts import as_messages, as_text, is_one
from .response import Response, Session, response
from .vision import TilingConfig, VisionConfig

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    Prompt: TypeAlias = str | tuple[Any, Any] | list[dict[str, Any]]
    Configs: TypeAlias = GenerationConfig | list[GenerationConfig] | None

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_REQUEST_KEYWORDS = ("tools", "enable_thinking", "reasoning_effort", "chat_template_kwargs", "mm_processor_kwargs")


class Pipeline:
    """A model behind lmdeploy's offline API. `options` are the keywords of `halfbyte.load`."""

    def __init__(
        self,
        model_path: Path,
        backend_config: TurbomindEngineConfig | PytorchEngineConfig | None = None,
        chat_template_config: ChatTemplateConfig | None = None,
        log_level: str = "WARNING",
        max_log_len: int | None = None,
        trust_remote_code: bool = False,
        speculative_config: SpeculativeConfig | None = None,
        *,
        vision_config: VisionConfig | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        check_names(options, LoadOptions.__annotations__)
        check_type("backend_config", backend_config, TurbomindEngineConfig, PytorchEngineConfig)
        check_type("chat_template_config", chat_template_config, ChatTemplateConfig)
        check_type("speculative_config", speculative_config, SpeculativeConfig)
        check_type("vision_config", vision_config, VisionConfig)
        is_quiet = _set_log_level(log_level)
        self._notices = Notices()
        if max_log_len is not None:
            self._notices.no_effect("max_log_len", "prompts are never logged")
        if trust_remote_code:
            self._notices.no_effect("trust_remote_code", "no code from a model's folder is ever run")
        self._notices.sift(changed(vision_config or VisionConfig()), {}, vision.IDLE)
        self._template = Template(chat_template_config)
        flags = engine_config.flags(backend_config, speculative_config, self._notices)

        self._model = Loaded(model_path, {"quiet": is_quiet, "chat_template": self._template.flag, **flags, **options})
        if not (self._model.native.can_chat or self._template.is_raw):
            _console.notice("the model has no chat template, so prompts are continued as they are")
        self._tiling = TilingConfig(self._model, self._notices)
        self._session_ids = itertools.count()
        self.backend_config = backend_config or TurbomindEngineConfig()

    @property
    def vl_encoder(self) -> Any:
        """Only for `vl_encoder.model.config.max_dynamic_patch`."""
        if not self._model.native.can_see:
            raise AttributeError("the model takes only text, so it has no `vl_encoder`")
        return SimpleNamespace(model=SimpleNamespace(config=self._tiling))

    @overload
    def infer(
        self,
        prompts: Prompt,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> Response: ...
    @overload
    def infer(
        self,
        prompts: Sequence[Prompt],
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> list[Response]: ...
    def infer(
        self,
        prompts: Any,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> Any:
        """Answers a string, a list of messages or a `(prompt, image)` pair, or in their order a list of those."""
        job = self._start(prompts, gen_config, adapter_name, False, use_tqdm, do_preprocess, **options)
        responses = Gathering(job, 1 if is_one(prompts) else len(prompts), response).result()
        return responses[0] if is_one(prompts) else responses

    __call__ = infer
    batch_infer = infer

    def stream_infer(
        self,
        prompts: Prompt | Sequence[Prompt],
        sessions: Session | list[Session] | None = None,
        gen_config: Configs = None,
        do_preprocess: bool = True,
        adapter_name: str | None = None,
        stream_response: bool = True,
        **options: Any,
    ) -> Iterator[Response]:
        """The parts of all answers as they come. Each has its prompt's `index`, and the last a `finish_reason`."""
        # Older scripts have `gen_config` in this place.
        for session in sessions if isinstance(sessions, list) else [sessions]:
            if session is not None and not isinstance(session, Session):
                raise RequestError("the second argument of `stream_infer` is `sessions`; give `gen_config` by name")
        if sessions:
            self._notices.no_effect("sessions", "only `chat` keeps a history")
        return _responses(
            self._start(prompts, gen_config, adapter_name, stream_response, False, do_preprocess, **options)
        )

    @overload
    def chat(
        self,
        prompt: Prompt,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: Literal[False] = False,
        adapter_name: str | None = None,
        **options: Any,
    ) -> Session: ...
    @overload
    def chat(
        self,
        prompt: Prompt,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        *,
        stream_response: Literal[True],
        adapter_name: str | None = None,
        **options: Any,
    ) -> Iterator[Response]: ...
    def chat(
        self,
        prompt: Prompt,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        stream_response: bool = False,
        adapter_name: str | None = None,
        **options: Any,
    ) -> Any:
        """One more turn of `session`, or of a new one. An answer joins the history once it is whole."""
        check_type("session", session, Session)
        session = session or self.session()
        messages = []
        for earlier, answer in session.history:
            messages += [*as_messages(earlier), {"role": "assistant", "content": answer}]
        job = self._start(messages + as_messages(prompt), gen_config, adapter_name, stream_response, False, **options)
        parts = _remembered(_responses(job), session, prompt)
        if stream_response:
            return parts
        for _ in parts:
            pass
        return session

    def session(self) -> Session:
        return Session(next(self._session_ids))

    def get_ppl(self, input_ids: Sequence[int] | Sequence[Sequence[int]]) -> list[float]:
        """The mean cross-entropy of each list of tokens. As in lmdeploy, that is the logarithm of its perplexity."""
        given: Any = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
        lists = given if _prompts.is_list(given) and all(map(_prompts.is_list, given)) else [given]
        if not (lists and all(_prompts.is_list(ids) and len(ids) > 1 for ids in lists)):
            raise RequestError("`input_ids` must be a list of at least 2 token ids, or a list of such lists")
        scoring = {"max_tokens": 0, "logprobs": 0, "prompt_logprobs": True, "verbatim": True}
        job = self._model.answer([_prompts.tokens(ids) for ids in lists], [scoring])
        sums = Gathering(job, len(lists), lambda update: sum(logprob for _, logprob, _ in update["logprobs"])).result()
        return [-total / (len(ids) - 1) for total, ids in zip(sums, lists, strict=True)]

    def get_reward_score(self, input_ids: object) -> list[float]:
        raise refuse("get_reward_score", "reward models do not run here")

    def close(self) -> None:
        """Stops every answer, and frees the model's memory."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(
        self,
        prompts: Any,
        gen_config: Configs,
        adapter: str | None,
        streams: bool,
        progress: bool | None,
        /,
        do_preprocess: bool = True,
        **options: Any,
    ) -> Job:
        check_names(options, _REQUEST_KEYWORDS)
        prompts = [prompts] if is_one(prompts) else prompts
        configs = gen_config if isinstance(gen_config, list) else [gen_config]
        if isinstance(gen_config, list) and len(configs) != len(prompts):
            raise RequestError(
                f"there are {len(prompts)} prompts, and {len(configs)} in `gen_config`; give one for each"
            )
        shared = {
            "adapter": adapter,
            "tools": _schemas.definitions(options.get("tools")),
            "thinking": options.get("enable_thinking"),
            "reasoning_effort": options.get("reasoning_effort"),
            "chat_template_kwargs": options.get("chat_template_kwargs"),
        }
        manners = []
        for config in configs:
            check_type("gen_config", config, GenerationConfig)
            own = generation_config.manner(config or GenerationConfig(), self._template.stop_words, self._notices)
            manners.append({**own, **shared})
        encoded = [self._encode(prompt, do_preprocess, options.get("mm_processor_kwargs") or {}) for prompt in prompts]
        return self._model.answer(encoded, manners, bool(streams), progress)

    def _encode(self, prompt: object, do_preprocess: bool, image_options: Mapping[str, Any]) -> _prompts.Encoded:
        messages = as_messages(prompt)
        if self._template.is_raw or not (do_preprocess and self._model.native.can_chat):
            return _prompts.raw(as_text(messages))
        if self._template.instruction is not None and messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self._template.instruction})
        if not isinstance(image_options, Mapping):
            raise RequestError("`mm_processor_kwargs` must be a dict")
        image_options = {"max_dynamic_patch": self._tiling.max_dynamic_patch, **image_options}
        return _prompts.chat(messages, image_options=image_options)


pipeline = Pipeline


def _set_log_level(level: str) -> bool:
    """Returns whether the level is one that hides progress too."""
    import logging

    level = str(level).upper()
    if level not in _LEVELS:
        raise RequestError(f"`log_level` must be one of {', '.join(_LEVELS)}")
    logger = _console.logger()
    logger.setLevel(level)
    if level in ("DEBUG", "INFO") and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    return level in ("ERROR", "CRITICAL")


def _responses(job: Job) -> Iterator[Response]:
    tokens: Counter[int] = Counter()
    for update in job:
        part = response(update, tokens[update["index"]])
        tokens[part.index] = part.generate_token_len
        yield part


def _remembered(parts: Iterator[Response], session: Session, prompt: object) -> Iterator[Response]:
    whole = Response("", 0, 0)
    for part in parts:
        whole.extend(part)
        if part.finish_reason:
            session.prompt = prompt
            session.response = whole
            session.history.append((prompt, whole.text))
        yield part
