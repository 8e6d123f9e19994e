"""Follows work that runs on a native thread, from a thread of Python's or from an event loop."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from . import _console, _errors, _flags, _native

if TYPE_CHECKING:
    from ._native import Update


class Job:
    """Iterating gives its updates. However that loop is left, the work ends with it."""

    def __init__(self, native: _native.Job, progress: bool | None = False, prompts: int = 0) -> None:
        self.native = native
        self._process = os.getpid()
        self._progress = _console.Progress(progress)
        self._prompts = prompts
        self._answered = 0
        self._is_over = False
        self._result: Any = None

    def __iter__(self) -> Iterator[Update]:
        try:
            while self._is_running():
                yield from self._handle(self.native.wait())
        finally:
            self._end()

    async def __aiter__(self) -> AsyncIterator[Update]:
        import asyncio

        loop = asyncio.get_running_loop()
        arrival = asyncio.Event()
        try:
            while self._is_running():
                arrival.clear()
                events = self.native.poll(lambda: loop.call_soon_threadsafe(arrival.set))
                for update in self._handle(events):
                    yield update
                # A model that is faster than its reader must not keep other tasks waiting.
                await (asyncio.sleep(0) if events else arrival.wait())
        finally:
            self._end()

    def result(self) -> Any:
        for _ in self:
            pass
        return self._result

    async def aresult(self) -> Any:
        async for _ in self:
            pass
        return self._result

    def _is_running(self) -> bool:
        if os.getpid() != self._process:
            raise _errors.forked()
        return not self._is_over

    def _end(self) -> None:
        self._is_over = True
        self.native.cancel()
        self._progress.end()

    def _handle(self, events: list[tuple[str, Any]]) -> Iterator[Update]:
        for name, payload in events:
            match name:
                case "update":
                    self._answered += payload["finish_reason"] is not None
                    yield payload
                case "progress":
                    self._progress.update(*payload)
                case "log":
                    _console.logger().info("halfbyte: %s", _flags.in_keywords(payload))
                case "notice":
                    self._progress.end()
                    _console.notice(_flags.in_keywords(payload))
                case "done":
                    self._is_over = True
                    self._result = payload
                case "cancelled":
                    raise _errors.closed()
                case "failed":
                    kind, message, path = payload
                    raise _errors.BY_KIND[kind](_flags.in_keywords(message, path))
        if self._prompts:
            self._progress.update("prompts", self._answered, self._prompts)
