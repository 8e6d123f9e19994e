"""`load`, and the model that it gives."""

# A string is a sequence of strings, so each overload for one prompt overlaps that for many.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from ._answers import Answer, Parsed, Stream
from ._calls import Call, as_list
from ._loaded import Loaded
from ._options import ChatOptions, GenerateOptions, LoadOptions, Path, check_names
from ._prompts import Message

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    Chat: TypeAlias = str | Sequence[Message]
    Chats: TypeAlias = Sequence[Chat]
    Schema: TypeAlias = type[Parsed] | Mapping[str, Any] | None


def load(model: Path, **options: Unpack[LoadOptions]) -> Model:
    """Loads a Hugging Face folder, or downloads `owner/name[@revision]` into the standard hub cache and loads that."""
    check_names(options, LoadOptions.__annotations__)
    return Model(Loaded(model, options))


class Model:
    """A model that is ready to answer. Threads and tasks may share one: answers that overlap are batched.

    A method that takes one prompt takes a list of them too, and then returns a list in the same order.
    """

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    @property
    def backend(self) -> str:
        """The name of the backend that runs the model."""
        return self._loaded.native.backend

    @property
    def kernels(self) -> list[str]:
        """The kernels that run the model, in words."""
        return self._loaded.native.kernels

    @property
    def session_len(self) -> int:
        """The most tokens in a prompt and its answer."""
        return self._loaded.native.session_len

    @overload
    def chat(
        self, prompt: Chat, *, schema: Schema[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Answer[Parsed]: ...
    @overload
    def chat(
        self, prompt: Chats, *, schema: Schema[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> list[Answer[Parsed]]: ...
    def chat(self, prompt: Any, *, schema: Any = None, **options: Any) -> Any:
        """Answers a question, or a list of messages. `schema` is a pydantic class or a JSON schema, and is enforced."""
        return Call.chat(prompt, schema, options).result(self._loaded)

    @overload
    async def achat(
        self, prompt: Chat, *, schema: Schema[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Answer[Parsed]: ...
    @overload
    async def achat(
        self, prompt: Chats, *, schema: Schema[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> list[Answer[Parsed]]: ...
    async def achat(self, prompt: Any, *, schema: Any = None, **options: Any) -> Any:
        """`chat`, for asyncio. Cancelling it stops the work."""
        return await Call.chat(prompt, schema, options).aresult(self._loaded)

    def stream_chat(
        self, prompt: Chat, *, schema: Schema[Parsed] = None, **options: Unpack[ChatOptions]
    ) -> Stream[Parsed]:
        """`chat` for one prompt, as the model writes."""
        return Call.chat(prompt, schema, options).stream(self._loaded)

    @overload
    def generate(self, prompt: str, **options: Unpack[GenerateOptions]) -> Answer: ...
    @overload
    def generate(self, prompt: Sequence[str], **options: Unpack[GenerateOptions]) -> list[Answer]: ...
    def generate(self, prompt: Any, **options: Any) -> Any:
        """Continues a text, with no chat template."""
        return Call.generate(prompt, options).result(self._loaded)

    @overload
    async def agenerate(self, prompt: str, **options: Unpack[GenerateOptions]) -> Answer: ...
    @overload
    async def agenerate(self, prompt: Sequence[str], **options: Unpack[GenerateOptions]) -> list[Answer]: ...
    async def agenerate(self, prompt: Any, **options: Any) -> Any:
        """`generate`, for asyncio. Cancelling it stops the work."""
        return await Call.generate(prompt, options).aresult(self._loaded)

    def stream_generate(self, prompt: str, **options: Unpack[GenerateOptions]) -> Stream:
        """`generate` for one text, as the model writes."""
        return Call.generate(prompt, options).stream(self._loaded)

    @overload
    def embed(self, text: str, *, prompt_name: str | None = None, dimensions: int | None = None) -> list[float]: ...
    @overload
    def embed(
        self, text: Sequence[str], *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> list[list[float]]: ...
    def embed(self, text: Any, *, prompt_name: str | None = None, dimensions: int | None = None) -> Any:
        """The vector of a text, after the model's own prompt of that name, and cut to `dimensions`."""
        vectors = self._loaded.embed(as_list(text), prompt_name, dimensions).result()
        return vectors[0] if isinstance(text, str) else vectors

    @overload
    async def aembed(
        self, text: str, *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> list[float]: ...
    @overload
    async def aembed(
        self, text: Sequence[str], *, prompt_name: str | None = None, dimensions: int | None = None
    ) -> list[list[float]]: ...
    async def aembed(self, text: Any, *, prompt_name: str | None = None, dimensions: int | None = None) -> Any:
        """`embed`, for asyncio. Cancelling it stops the work."""
        vectors = await self._loaded.embed(as_list(text), prompt_name, dimensions).aresult()
        return vectors[0] if isinstance(text, str) else vectors

    def close(self) -> None:
        """Stops every answer, and frees the model's memory."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
