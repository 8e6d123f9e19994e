"""The flags that people bring from vLLM and lmdeploy, and the defaults that a server gives its requests."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from running import BINARY, CHECKPOINTS, FRANCE, PARIS, Server, expected
from safetensors.numpy import load_file
from test_images import about, noise

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

# As the guides of vLLM 0.36 and lmdeploy, and Qwen's model cards, write them.
TREATMENTS = {
    ("serve", "honoured"): """
        --served-model-name a b; --max-model-len 32768; --max_model_len=32K; --max-model-len auto; --max-model-len -1;
        --tensor-parallel-size 2; -tp 2; --gpu-memory-utilization 0.95; --api-key k; --quantization awq_marlin;
        --max-num-seqs 256; --max-num-batched-tokens 8192; --generation-config vllm; --enforce-eager;
        --kv-cache-dtype auto; --override-generation-config '{"temperature": 0.6}'; --rope-theta 1000000;
        --rope-scaling '{"rope_type":"yarn","factor":4.0}'; --hf-overrides '{"a": 1}'; --hf-overrides.a.b 1;
        --mm-processor-kwargs '{"max_dynamic_patch": 4}'; --default-chat-template-kwargs '{"enable_thinking": false}';
        --allowed-origins '["*"]'; --allow-credentials; --tokenizer-mode auto; --load-format safetensors; -dp 1;
        --tool-call-parser hermes; --device cuda; --quant-policy int8; --cp 1; --node-rank 0; --role Hybrid;
        --speculative-config '{"method": "mtp"}'; -sc '{"method": "ngram"}'; --speculative-algorithm qwen3_5_mtp;
        --lora-modules a=b c=d; --adapters a=b; --mm-processor-kwargs '{"max_pixels": 9}'""",
    ("serve", "notice"): """
        --enable-auto-tool-choice; --enable-reasoning; --reasoning-parser deepseek_r1; --dtype bfloat16; --seed 0;
        --max-log-len 0; --disable-fastapi-docs; --communicator nccl; --disable-metrics; --disable-log-requests;
        --enable-expert-parallel; --mm-encoder-tp-mode data; --async-scheduling; --no-enable-prefix-caching;
        --limit-mm-per-prompt.video 0; --limit-mm-per-prompt '{"image":2}'; --language-model-only; --swap-space 16;
        --speculative-config '{"method": "eagle"}'; --distributed-executor-backend mp; --mm-processor-cache-type shm;
        -O3; -cc.mode=3; --runner pooling; --speculative-algorithm eagle3; --allow-methods GET POST; --async 0;
        --enable-lora; --max-lora-rank 64""",
    ("serve", "refused"): """
        --ssl; --quantization fp8; --kv-cache-dtype fp8; --pipeline-parallel-size 2; --data-parallel-size 4;
        --lora-target-modules q_proj; --tokenizer other; --load-format dummy; --config a.yaml; --cp 2;
        --mm-processor-kwargs '{"fps": 9}'; --media-io-kwargs '{}'; --allowed-local-media-path /;
        --kv-transfer-config '{}'; --proxy-url http://a; --device ascend; --quant-policy 4; --role Decode""",
    ("chat", "honoured"): """
        --revision main; --download-dir here; --chat-template qwen; --backend pytorch; --model-format awq; --tp 2;
        --session-len 99; --quant-policy 8; --rope-scaling-factor 2; --eager-mode; --device cuda; --verbose""",
    ("chat", "notice"): """
        --cache-max-entry-count 0.2; --dtype float16; --trust-remote-code; --model-name a; --communicator nccl;
        --enable-prefix-caching""",
    ("chat", "refused"): "--cp 2; --dllm-block-length 4",
}


def attempt(*words):
    return subprocess.run([BINARY, *words], capture_output=True, text=True, input="", timeout=60)


@pytest.mark.parametrize(("command", "treatment"), TREATMENTS)
def test_each_flag_is_honoured_noted_or_refused_by_name(command, treatment):
    for usage in TREATMENTS[command, treatment].split(";"):
        words = shlex.split(usage)
        outcome = attempt(command, "/no/such/model", *words, *(["--port=0"] if command == "serve" else []))
        first = outcome.stderr.splitlines()[0]
        name = re.escape(words[0].partition(".")[0]) if words[0].startswith("--") else r"--\S+"
        wanted = {
            "honoured": (1, "error: /no/such/model"),
            "notice": (1, f"note: {name} changes nothing: "),
            "refused": (2, f"error: {name} .*is not supported: "),
        }[treatment]
        assert outcome.returncode == wanted[0] and re.match(wanted[1], first), (usage, first)


def test_a_vllm_command_works_with_its_first_word_changed():
    flags = """--served-model-name tiny other --max-model-len 1k --tensor-parallel-size 2 --gpu-memory-utilization 0.5
        --api-key key --quantization awq_marlin --max-num-seqs 3 --max-num-batched-tokens 64 --enable-auto-tool-choice
        --tool-call-parser hermes --allowed-origins ["https://a.test"] --allow-credentials --backend cpu --threads 2"""
    with Server(*flags.split(), plain=True) as server:
        assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [
            ("tiny", 1000),
            ("other", 1000),
        ]
        assert server.client.chat.completions.create(model="other", messages=FRANCE).choices[0].message.content == PARIS
        refused = server.call("/v1/models", Origin="https://a.test")
        assert (refused.status, refused.headers["access-control-allow-credentials"]) == (401, "true")
    for words in ["2 ranks", "3 sequences and 64 tokens", "at most 50% of the free memory"]:
        assert words in "".join(server.log)


def test_respelled_flags_keep_their_meaning_and_their_place():
    model = CHECKPOINTS / "qwen2-awq"
    for given in [["--model", model], [f"--model={model}"]]:
        outcome = attempt("serve", "--served-model-name", "a", *given, "--port=0", "--quantization", "gptq")
        assert "says `gptq`, but the tensors are `awq`" in outcome.stderr
    assert "the model needs" in attempt("serve", model, "--port=0", "--gpu-memory-utilization=1e-9").stderr
    ids = [
        json.loads(attempt("run", model, "Hi", *system, "--max-tokens=1", "--json").stdout)["prompt_ids"]
        for system in [["--system", "--verbose"], ["--system=--verbose"]]
    ]
    assert ids[0] == ids[1]


def test_only_a_typo_gets_a_tip():
    unknown = """--server-url --served-name --max-loras-x --max-seq-len --max-cpu-loras --min-tokens --pp
        --root-path --log-config-file --enable-prompt-adapter --ssl-cert-reqs
        --max-parallel-loading-workers --mem-fraction-static --ctx-size --n-gpu-layers
        --model-path --tp-size --format --typical-p --no-tp --api"""
    for command in ["serve", "chat", "run", "batch"]:
        for flag in unknown.split():
            outcome = attempt(command, "model", flag, "1")
            named = set(re.findall(r"--\w[\w-]*", outcome.stderr))
            assert outcome.returncode == 2 and {flag} <= named <= {flag, "--input", "--output", "--help"}
    for typo, flag in [("--temprature", "--temperature"), ("--temp", "--temperature"), ("--api-kyes", "--api-keys")]:
        assert f"a similar argument exists: '{flag}'" in attempt("serve", "model", typo, "1").stderr


def test_help_is_short_and_has_no_foreign_flags():
    assert len(attempt("--help").stdout.splitlines()) <= 30
    for command in ["serve", "chat", "run", "batch"]:
        flags = re.findall(r"^ +(?:-\w, )?(--[\w-]+)", attempt(command, "--help").stdout, re.MULTILINE)
        assert 20 < len(flags) <= 45 and not {"--dtype", "--served-model-name", "--generation-config"} & set(flags)


@pytest.mark.parametrize(
    "flags", [["--rope-scaling", json.dumps(YARN)], ["--hf-overrides", json.dumps({"rope_scaling": YARN})]]
)
def test_yarn_from_the_command_line_gives_upstreams_logprobs(tmp_path, flags):
    folder = shutil.copytree(CHECKPOINTS / "qwen2-yarn-f32", tmp_path / "model")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": None}))
    upstream = expected("qwen2-yarn-f32")
    logits = load_file(CHECKPOINTS / "expected/qwen2-yarn-f32.safetensors")["logits"][-1].astype(np.float64)
    wanted = np.sort(logits - np.logaddexp.reduce(logits))[-5:]

    def distance(*flags):
        with Server(*flags, model=folder, backend="reference") as server:
            logprobs = server.complete(
                upstream["ids"][: upstream["rows"][-1] + 1], max_tokens=1, logprobs=5, extra_body={"ignore_eos": True}
            )
            return np.abs(np.sort(list(logprobs.choices[0].logprobs.top_logprobs[0].values()))[-5:] - wanted).max()

    assert distance(*flags) < 0.02 < distance()


def test_an_override_that_does_nothing_or_breaks_the_model_says_so():
    def log(overrides):
        return attempt("chat", CHECKPOINTS / "qwen2-awq", "--backend=cpu", "--hf-overrides", overrides).stderr

    assert "--hf-overrides changes nothing" in log('{"text_config": {"rope_theta": 5}}')
    assert "--hf-overrides" not in log('{"rope_theta": 5}')
    assert "error: with --hf-overrides: " in log('{"rope_scaling": {"rope_type": "odd"}}')


def test_lmdeploys_json_is_a_chat_template(tmp_path):
    marks = {"model_name": "mine", "system": "S{{", "meta_instruction": 'Be "it"\\ é😀', "eosys": "\n", "user": "U%}"}
    marks |= {"eoh": "\t", "assistant": "A:", "eoa": "<|im_end|>", "separator": "\r\n", "tool": None}
    (tmp_path / "t.json").write_text(json.dumps(marks), encoding="utf-16")
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", "b"), ("user", "c")]]
    for template in [tmp_path / "t.json", json.dumps(marks)]:
        with Server("--chat-template", template) as server:
            assert server.prompt(messages=turns) == 'S{{Be "it"\\ é😀\nU%}a\tA:b<|im_end|>\r\nU%}c\tA:'
            assert server.prompt(messages=[{"role": "system", "content": "s"}, turns[0]]) == "S{{s\nU%}a\tA:"


def test_its_stop_words_end_answers():
    marks = {"user": "<|im_start|>user\n", "eoh": "<|im_end|>\n", "assistant": "<|im_start|>assistant\n"}
    with Server("--chat-template", json.dumps(marks | {"stop_words": ["."]})) as server:
        assert server.answer() == PARIS.removesuffix(".")


@pytest.mark.parametrize(
    ("template", "code", "words"),
    [
        ("qwen2d5", 0, "note: --chat-template qwen2d5 changes nothing"),
        ("vicuna", 1, "--chat-template vicuna is not supported"),
        ('{"model_name": "qwen", "meta_instruction": "Hi"}', 1, "needs `user` and `assistant`"),
        ('{"user": "", "assistant": "", "stop_words": ["two words"]}', 1, "must be one of the model's tokens"),
        ('{"usr": ""}', 1, "unknown field `usr`"),
        ('{"user": "", "assistant": "",}', 1, "trailing comma at line 1 column 30"),
        ("missing.jinja", 1, "missing.jinja: "),
    ],
)
def test_a_template_that_is_a_name_or_lacks_something_is_explained(template, code, words):
    outcome = attempt("chat", CHECKPOINTS / "qwen2-awq", "--backend=cpu", "--chat-template", template)
    assert outcome.returncode == code and words in outcome.stderr


HOT = {"temperature": 5, "top_k": 30, "top_p": 0.9, "presence_penalty": 1}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--temperature 5 --top-k 30 --top-p 0.9 --presence-penalty 1", HOT),
        (f"--override-generation-config '{json.dumps(HOT)}'", HOT),
        ("--generation-config {folder} --presence-penalty 1", HOT),
        ("--generation-config vllm --override-generation-config.temperature 5", {"temperature": 5, "top_k": -1}),
    ],
)
def test_the_servers_sampling_holds_where_a_request_is_silent(tiny, tmp_path, flags, fields):
    (tmp_path / "generation_config.json").write_text(json.dumps(HOT | {"presence_penalty": 0, "eos_token_id": 1}))
    with Server(*shlex.split(flags.replace("{folder}", str(tmp_path)))) as server:
        answer = server.answer(seed=3, max_tokens=30)
        assert PARIS != answer == tiny.answer(seed=3, max_tokens=30, extra_body=fields)
        assert server.answer(temperature=0, presence_penalty=0) == PARIS


@pytest.mark.parametrize(
    "flag",
    ["--temperature=-1", '--override-generation-config={"top_p": 7}', '--override-generation-config={"num_beams": 2}'],
)
def test_a_bad_default_is_refused_before_the_model_loads(flag):
    assert attempt("serve", "/no/such/model", "--port=0", flag).returncode == 2


@pytest.mark.parametrize("flag", ["--max-tokens=5", '--override-generation-config={"max_new_tokens": 5}'])
def test_the_servers_token_limit_holds_for_every_request(flag):
    with Server(flag) as server:
        answers = [server.chat(max_tokens=asked, extra_body={"ignore_eos": True}) for asked in [None, 2, 99]]
        assert [answer.usage.completion_tokens for answer in answers] == [5, 2, 5]


@pytest.mark.parametrize("flag", ["--max-dynamic-patch=12", '--mm-processor-kwargs={"max_dynamic_patch": 12}'])
def test_the_servers_tiles_hold_where_an_image_does_not_say(flag):
    with Server(flag, model="internvl2-awq") as server:
        images = [about(noise(0), **options) for options in [{}, {"detail": "low"}, {"max_dynamic_patch": 2}]]
        assert [(server.chat(image, max_tokens=1).usage.prompt_tokens - 29) / 4 for image in images] == [9, 1, 3]


def test_the_servers_template_variables_yield_to_a_requests_wishes(thinker):
    on, off = (thinker.prompt(messages=FRANCE, enable_thinking=thinks) for thinks in [True, False])
    with Server('--default-chat-template-kwargs={"enable_thinking": false}', model="qwen3-awq") as server:
        assert server.prompt(messages=FRANCE) == off != on == server.prompt(messages=FRANCE, reasoning_effort="high")
