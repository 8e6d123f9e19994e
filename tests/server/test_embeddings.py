"""/v1/embeddings, through OpenAI's client, against sentence-transformers' vectors."""

import base64
import hashlib
import http.server
import json
import math
import os
import shutil
import struct
import subprocess
import threading

import openai
import pytest
from running import BINARY, CHECKPOINTS, FRANCE, Server, eventually, expected

MODEL = "qwen3-embedding"
ROUTE = "/v1/embeddings"
CASES = expected(MODEL)["embeddings"]
PLAIN = [at for at, case in enumerate(CASES) if case["prompt_name"] is None]
TOLERANCE = 0.004


def upstream():
    file = (CHECKPOINTS / f"expected/{MODEL}.safetensors").read_bytes()
    start = 8 + int.from_bytes(file[:8], "little")
    tensor = json.loads(file[8:start])["embeddings"]
    first, last = tensor["data_offsets"]
    return list(struct.iter_unpack(f"<{tensor['shape'][1]}f", file[start + first : start + last]))


VECTORS = upstream()


@pytest.fixture(scope="module")
def embedder():
    with Server("--api-keys=key", model=MODEL) as server:
        yield server


def embed(server, input, **fields):
    return server.client.embeddings.create(model="tiny", input=input, **fields)


def assert_agree(answer, vectors):
    assert [item.index for item in answer.data] == list(range(len(vectors)))
    for item, theirs in zip(answer.data, vectors, strict=True):
        assert math.dist(item.embedding, theirs) <= TOLERANCE


def test_a_text_gives_upstreams_vector_under_its_prompt(embedder):
    for case, vector in zip(CASES, VECTORS, strict=True):
        answer = embed(embedder, case["text"], extra_body={"prompt_name": case["prompt_name"]})
        assert_agree(answer, [vector])
        assert (answer.object, answer.model, answer.data[0].object) == ("list", "tiny", "embedding")
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == len(case["ids"])


def test_token_ids_are_embedded_as_they_are(embedder):
    assert_agree(embed(embedder, CASES[0]["ids"]), VECTORS[:1])
    assert_agree(embed(embedder, [case["ids"] for case in CASES]), VECTORS)


def test_a_list_longer_than_the_servers_limit_keeps_its_order_and_is_counted():
    order = PLAIN * 40
    tokens = sum(len(CASES[at]["ids"]) for at in order)
    with Server("--max-concurrent-requests=7", model=MODEL) as server:
        answer = embed(server, [CASES[at]["text"] for at in order])
        assert_agree(answer, [VECTORS[at] for at in order])
        assert answer.usage.prompt_tokens == server.metric("prompt_tokens_total") == tokens
        assert server.metric("prefix_cache_hit_tokens_total") > 0


def test_every_encoding_has_the_same_numbers(embedder):
    def raw(**fields):
        response = embedder.call(ROUTE, {"input": "a", **fields}, authorization="Bearer key")
        return json.loads(response.text)["data"][0]["embedding"]

    decoded = list(struct.unpack("<128f", base64.b64decode(raw(encoding_format="base64"))))
    assert raw() == raw(encoding_format="float") == decoded


@pytest.mark.parametrize("dimensions", [1, 32, 128])
def test_dimensions_cuts_and_normalises_again(embedder, dimensions):
    kept = VECTORS[3][:dimensions]
    assert_agree(embed(embedder, CASES[3]["text"], dimensions=dimensions), [[x / math.hypot(*kept) for x in kept]])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "is required"),
        ({"input": []}, "input", "from 1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "from 1 to 2048"),
        ({"input": [1.5]}, "input", "a list of token ids"),
        # Another tokenizer's ids, as LangChain sends by default, lack the end token that the vector is taken from.
        ({"input": [CASES[0]["ids"], [64, 65]]}, "input[1]", "check_embedding_ctx_length=False"),
        ({"input": [9906, 480]}, "input", "outside the model's vocabulary"),
        ({"input": CASES[0]["ids"], "prompt_name": "query"}, "prompt_name", "token ids"),
        ({"prompt_name": "passage"}, "prompt_name", "`query`, `document`"),
        ({"dimensions": 0}, "dimensions", "from 1 to 128"),
        ({"dimensions": 129}, "dimensions", "from 1 to 128"),
        ({"encoding_format": "int8"}, "encoding_format", "base64"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens", "supported only"),
        ({"input": ["a", "1" * 4096]}, "input[1]", "prompt is too long"),
        ({"input": "1" * 1_000_000}, "input", "prompt is too long"),
    ],
)
def test_bad_input_names_its_field(embedder, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        embed(embedder, "a", extra_body=fields)
    assert refusal.value.param == param and words in refusal.value.message
    assert (refusal.value.code == "context_length_exceeded") == ("too long" in words)


def test_the_key_and_the_models_name_are_checked(embedder):
    assert embedder.call(ROUTE, {"input": "a"}).status == 401
    with pytest.raises(openai.NotFoundError):
        embedder.client.embeddings.create(model="other", input="a")


def test_a_model_needs_a_head_to_generate_and_a_pooling_to_embed(embedder, tiny):
    assert [server.client.models.retrieve("tiny").can_embed for server in (embedder, tiny)] == [True, False]
    with pytest.raises(openai.BadRequestError, match="gives no embeddings"):
        embed(tiny, "a")
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        embedder.chat(FRANCE, stream=True)
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        embedder.complete("a")


def test_a_chat_model_with_a_pooling_chats_and_embeds_or_says_why_not(tiny, tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "qwen2-awq", tmp_path / "both")
    shutil.copy(CHECKPOINTS / MODEL / "modules.json", folder)
    answer = tiny.answer(temperature=0)
    with Server(model=folder) as server:
        assert server.answer(temperature=0) == answer
        with pytest.raises(openai.BadRequestError, match="has no 1_Pooling"):
            embed(server, "a")
    shutil.copytree(CHECKPOINTS / MODEL / "1_Pooling", folder / "1_Pooling")
    with Server(model=folder) as server:
        assert server.answer(temperature=0) == answer
        assert math.hypot(*embed(server, "a").data[0].embedding) == pytest.approx(1)


def test_a_full_server_refuses_and_a_client_that_leaves_ends_its_work():
    inputs = [f"{at} " + "1" * 3000 for at in range(2048)]
    with Server("--max-concurrent-requests=4", model=MODEL) as server:
        connection = server.send(ROUTE, {"input": inputs})
        eventually(lambda: server.metric("sequences_running") > 0)
        with pytest.raises(openai.RateLimitError):
            embed(server, "a")
        connection.close()
        eventually(lambda: any(f"{ROUTE} 499" in line for line in server.log))
        server.await_metric("kv_cache_used_tokens", 0)
        assert server.metric("prompt_tokens_total") < 3000 * len(inputs)
        assert_agree(embed(server, CASES[3]["text"]), VECTORS[3:4])


class Hub(http.server.BaseHTTPRequestHandler):
    """The hub's layout, with the checkpoint as its only repository."""

    COMMIT = "1" * 40

    def do_HEAD(self):
        folder = CHECKPOINTS / MODEL
        if self.path.startswith("/api/"):
            files = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*.*")]
            body = json.dumps({"sha": self.COMMIT, "siblings": files}).encode()
        else:
            body = (folder / self.path.partition(f"{self.COMMIT}/")[2]).read_bytes()
        self.send_response(200)
        self.send_header("etag", hashlib.sha256(body).hexdigest())
        self.send_header("content-length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_a_download_brings_the_pooling_and_the_prompts(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        env = {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        command = [BINARY, "run", "owner/name", "a", "--backend=cpu"]
        run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
        hub.shutdown()
    assert "is an embedding model" in run.stderr
    with Server(model=tmp_path / "models--owner--name/snapshots" / Hub.COMMIT) as server:
        assert_agree(embed(server, CASES[0]["text"], extra_body={"prompt_name": "query"}), VECTORS[:1])
