"""A loaded model and its lifetime, under both APIs."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _console, _errors, _flags, _json, _launcher, _native, _texts
from ._jobs import Job
from ._prompts import Encoded

if TYPE_CHECKING:
    from ._native import Update

T = TypeVar("T")

_open_models: weakref.WeakSet[Loaded] = weakref.WeakSet()


class Loaded:
    def __init__(self, model: str | os.PathLike[str], keywords: Mapping[str, Any]) -> None:
        flags = dict(keywords)
        self.quiet = bool(flags.pop("quiet", False))
        hosts = flags.pop("allowed_media_domains", None)
        self._hosts = None if hosts is None else _texts.strings(hosts, "allowed_media_domains")
        self._trusts_schemas = bool(flags.pop("trust_schemas", False))
        _launcher.register()
        self.native: _native.Model = Job(_native.load(_flags.arguments(model, flags)), self._progress()).result()
        self._is_closed = False
        _open_models.add(self)
        if not self.quiet:
            _console.write(f"halfbyte: backend {self.native.backend}, {self.native.device}\n")
            _console.write(f"halfbyte: kernels {'; '.join(self.native.kernels)}\n")

    def answer(
        self,
        prompts: list[Encoded],
        manners: Sequence[Mapping[str, object]],
        streams: bool = False,
        progress: bool | None = None,
    ) -> Job:
        """`manners` has the fields of `python/src/manner.rs` for each prompt, or once for all."""
        encoded = [_json.encode_fields(manner) for manner in manners]
        job = self._open().answer(
            {
                "prompts": prompts,
                "manners": encoded,
                "streams": streams,
                "hosts": self._hosts,
                "trusts_schemas": self._trusts_schemas,
            }
        )
        if progress is None and (streams or len(prompts) < 2):
            progress = False
        return Job(job, self._progress(progress), len(prompts))

    def embed(self, texts: Sequence[str], prompt_name: str | None, dimensions: int | None) -> Job:
        call = _json.encode_fields({"texts": texts, "prompt_name": prompt_name, "dimensions": dimensions})
        return Job(self._open().embed(call), self._progress() if len(texts) > 1 else False)

    def close(self) -> None:
        self._is_closed = True
        if os.getpid() == self.native.process:
            Job(self.native.close()).result()
        _open_models.discard(self)

    def _open(self) -> _native.Model:
        if os.getpid() != self.native.process:
            raise _errors.forked()
        if self._is_closed:
            raise _errors.closed()
        return self.native

    def _progress(self, wanted: bool | None = None) -> bool | None:
        return False if wanted is None and self.quiet else wanted


class Gathering(Generic[T]):
    """Puts whole answers in the order of their prompts. An error keeps those that were finished."""

    def __init__(self, job: Job, count: int, convert: Callable[[Update], T]) -> None:
        self._job = job
        self._convert = convert
        self._answers: list[Any] = [None] * count

    def result(self) -> list[T]:
        try:
            for update in self._job:
                self._answers[update["index"]] = self._convert(update)
        except _errors.Error as error:
            error.answers = self._answers
            raise
        return self._answers

    async def aresult(self) -> list[T]:
        try:
            async for update in self._job:
                self._answers[update["index"]] = self._convert(update)
        except _errors.Error as error:
            error.answers = self._answers
            raise
        return self._answers


@atexit.register
def _close_all() -> None:
    """A GPU's driver must not be unloaded under a step that is running."""
    for model in list(_open_models):
        model.close()
