"""Each client's embedding call, whichever encoding it asks for, gets the vectors that a plain request gets."""

import json

import litellm
import pytest
from errands import MODEL
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI
from pydantic_ai import Embedder
from running import Server

TEXTS = ["It is snowy in Oslo.", "Bogotá"]
CLIENTS = {
    "openai": lambda: [item.embedding for item in OpenAI().embeddings.create(model=MODEL, input=TEXTS).data],
    # By default it downloads OpenAI's tokenizer and sends that one's ids, which mean nothing to another model.
    "langchain": lambda: OpenAIEmbeddings(model=MODEL, check_embedding_ctx_length=False).embed_documents(TEXTS),
    "litellm": lambda: [item["embedding"] for item in litellm.embedding(f"openai/{MODEL}", TEXTS).data],
    "pydantic-ai": lambda: Embedder(f"openai:{MODEL}").embed_documents_sync(TEXTS).embeddings,
}


@pytest.fixture(scope="module")
def embedder():
    with Server(model="qwen3-embedding") as server:
        yield server


@pytest.mark.parametrize("client", CLIENTS)
def test_texts_are_embedded(embedder, client, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{embedder.url}/v1")
    plain = json.loads(embedder.call("/v1/embeddings", {"input": TEXTS}).text)["data"]
    assert CLIENTS[client]() == [pytest.approx(item["embedding"], abs=1e-6) for item in plain]
