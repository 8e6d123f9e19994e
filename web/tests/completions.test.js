// Tools, schemas, thinking, several choices and embeddings, in Node. parity.test.js holds them to the server's results.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { basename, join } from "node:path";
import { after, test } from "node:test";
import { generateText, streamText } from "ai";
import { HalfbyteError, load } from "halfbyte";
import { createHalfbyte } from "halfbyte/ai-sdk";
import { CHECKPOINTS, FRANCE, PARIS, expected, imagePath } from "./rig.js";

const CPU = { backend: "cpu" };
const open = (name) => load(join(CHECKPOINTS, name), CPU);
const [model, thinker, embedder] = await Promise.all(["qwen2-awq", "qwen3-awq", "qwen3-embedding"].map(open));
after(() => Promise.all([model, thinker, embedder].map((each) => each.dispose())));

const { create } = model.chat.completions;
const TWO_CALLS = expected("qwen2-awq").chats[6];
const refused = (message) => ({ name: "HalfbyteError", code: "request", message });
const bound = (schema) => ({ messages: FRANCE, response_format: { type: "json_schema", json_schema: { schema } } });
const contentOf = async (request) => (await create(request)).choices[0].message.content;

test("every family's template is shown the tools as upstream shows them, and its calls are read", async () => {
  const names = readdirSync(join(CHECKPOINTS, "expected")).filter((file) => file.endsWith(".json"));
  let checked = 0;
  for (const name of names.map((file) => basename(file, ".json"))) {
    const chats = expected(name).chats?.filter(({ tools, text }) => tools && /tool_call|"name"/.test(text)) ?? [];
    if (chats.length === 0) continue;
    const each = await open(name);
    for (const { messages, tools, chat_template_kwargs, prompt_ids, text } of chats) {
      const { choices, usage } = await each.chat.completions.create({ messages, tools, chat_template_kwargs });
      const [{ message, finish_reason }] = choices;
      assert.deepEqual([usage.prompt_tokens, finish_reason], [prompt_ids.length, "tool_calls"], name);
      for (const { function: call } of message.tool_calls) {
        for (const word of [call.name, ...Object.values(JSON.parse(call.arguments)).filter((value) => value.trim)])
          assert.ok(text.includes(word), name);
      }
      checked++;
    }
    await each.dispose();
  }
  assert.ok(checked >= 5, `only ${checked} chats`);
});

test("thinking stays in the content unless it is asked apart", async () => {
  const ask = async (fields) =>
    (await thinker.chat.completions.create({ messages: FRANCE, ...fields })).choices[0].message;
  const said = { role: "assistant", content: PARIS, refusal: null };
  assert.deepEqual(await ask({}), { ...said, content: expected("qwen3-awq").chats[0].text });
  const thought = "That is Paris.";
  assert.deepEqual(await ask({ separate_reasoning: true }), {
    ...said,
    reasoning_content: thought,
    reasoning: thought,
  });
  for (const off of [{ enable_thinking: false }, { reasoning_effort: "none" }]) assert.deepEqual(await ask(off), said);
});

test("a stream adds up to the whole completion", async () => {
  const { messages, tools } = TWO_CALLS;
  const requests = [
    [model, { messages, tools, logprobs: true }],
    [thinker, { messages: FRANCE, separate_reasoning: true, logprobs: true, top_logprobs: 1 }],
    ...[1, 2, 3].map((seed) => [model, { ...bound({ type: "array" }), n: 4, temperature: 5, seed, max_tokens: 9 }]),
  ];
  const summary = ({ content, reasoning, tool_calls }, logprobs, finish) => {
    return [content ?? "", reasoning ?? "", (tool_calls ?? []).map((call) => call.function), logprobs ?? [], finish];
  };
  for (const [{ chat }, request] of requests) {
    const whole = await chat.completions.create(request);
    const sums = whole.choices.map(() => summary({}, [], null));
    let usage;
    const streamed = { ...request, stream: true, stream_options: { include_usage: true } };
    for await (const chunk of await chat.completions.create(streamed)) {
      usage = chunk.usage;
      for (const { index, delta, logprobs, finish_reason } of chunk.choices) {
        assert.equal(sums[index][4], null, "nothing follows a finish reason");
        const more = summary(delta, logprobs?.content, finish_reason);
        sums[index] = more.map((part, at) => (at === 4 ? part : sums[index][at].concat(part)));
      }
    }
    const wanted = whole.choices.map((choice) =>
      summary(choice.message, choice.logprobs?.content, choice.finish_reason),
    );
    assert.deepEqual([sums, usage.total_tokens], [wanted, whole.usage.total_tokens]);
  }
});

test("at any temperature, each choice meets its schema", async () => {
  const number = { type: "integer", minimum: 3, maximum: 40 };
  const schema = { type: "array", items: { anyOf: [number, { enum: ["a", null] }] }, minItems: 2, maxItems: 2 };
  const { choices } = await create({ ...bound(schema), n: 64, temperature: 50, seed: 1 });
  for (const { message } of choices) {
    const items = JSON.parse(message.content);
    const isAllowed = (item) => item === "a" || item === null || (Number.isInteger(item) && item >= 3 && item <= 40);
    assert.ok(items.length === 2 && items.every(isAllowed), message.content);
  }
  assert.ok(new Set(choices.map(({ message }) => message.content)).size > 20);
});

test("an answer that fails what no grammar enforces is an error", async () => {
  // Three numbers, of the two that there are.
  const twins = {
    type: "array",
    items: { type: "integer", minimum: 1, maximum: 2 },
    minItems: 3,
    maxItems: 3,
    uniqueItems: true,
  };
  await assert.rejects(create(bound(twins)), refused(/fails the schema in `response_format`.*uniqueItems/));
  const parameters = { type: "object", properties: { twins }, required: ["twins"] };
  const tools = [TWO_CALLS.tools[0], { type: "function", function: { name: "f", parameters, strict: true } }];
  const request = { messages: FRANCE, tools, tool_choice: { type: "function", function: { name: "f" } } };
  await assert.rejects(create(request), refused(/fails the schema in `tools\[1].function.parameters`/));
});

test("a schema that explodes is refused, and the model and other schemas go on", async () => {
  const level = (at) => ({ $ref: `#/$defs/${at + 1}`, type: "object" });
  const levels = Array.from({ length: 26 }, (_, at) => {
    return { type: "object", properties: { a: level(at), b: level(at) }, additionalProperties: false };
  });
  const inMemory = { $ref: "#/$defs/0", $defs: { ...levels, 26: { type: "object", additionalProperties: false } } };
  const patterns = Array.from({ length: 3000 }, (_, at) => [`^k${at}$`, true]);
  const inTime = { type: "object", patternProperties: Object.fromEntries(patterns) };
  for (const schema of [inMemory, inTime]) {
    await assert.rejects(create(bound(schema)), refused(/^a schema takes over 512 MiB, 10 s/));
    assert.deepEqual([await contentOf({ messages: FRANCE }), await contentOf(bound({ const: 7 }))], [PARIS, "7"]);
  }
});

test("a bad field is refused by name", async () => {
  const { tools } = TWO_CALLS;
  const tool = (fields) => ({ tools: [{ type: "function", function: { name: "f", ...fields } }] });
  const cases = [
    [{ n: 129 }, /^`n` must be a whole number from 1 to 128/],
    [{ top_logprobs: 1 }, /^`top_logprobs` needs `logprobs`/],
    [{ logprobs: true, top_logprobs: 21 }, /^`top_logprobs` must be/],
    [{ reasoning_effort: "lots" }, /^`reasoning_effort` must be/],
    [{ tools, separate_reasoning: false }, /^`separate_reasoning` cannot be false/],
    [{ tools: [{ type: "web_search" }] }, /^`tools\[0].type` must be "function"/],
    [tool({ name: "" }), /^`tools\[0].function.name` must have from 1/],
    [tool({ parameters: "{}" }), /^`tools\[0].function.parameters` must be an object/],
    [tool({ strict: true, parameters: { type: "nothing" } }), /^`tools` has a schema that cannot be enforced/],
    [{ tools: Array(129).fill(tools[0]) }, /^`tools` may have at most 128/],
    [{ tool_choice: "required" }, /^`tool_choice` needs `tools`/],
    [{ tools, tool_choice: "any" }, /^`tool_choice` must be none, auto/],
    [{ tools, tool_choice: { type: "function", function: { name: "g" } } }, /^`tool_choice` must name functions/],
    [{ response_format: {} }, /^`response_format.type` must be/],
    [{ response_format: { type: "json_schema", schema: {} } }, /^`response_format.schema` is not supported/],
    [bound({ $ref: "#/nowhere" }), /^`response_format` has a schema that cannot be enforced/],
    [bound(JSON.parse(`${'{"items":'.repeat(60)}{}${"}".repeat(60)}`)), /^`response_format` may have 48 levels/],
    [{ ...bound({}), ignore_eos: true }, /^`ignore_eos` cannot go with a schema/],
    [{ messages: [{ role: "assistant", tool_calls: [{}] }] }, /^`messages\[0].tool_calls\[0].function` must be/],
  ];
  for (const [fields, message] of cases) {
    await assert.rejects(create({ messages: FRANCE, stream: true, ...fields }), refused(message));
  }
  assert.equal(await contentOf({ messages: FRANCE }), PARIS);
});

test("embeddings are upstream's, from a path or from picked files", async (t) => {
  const folder = join(CHECKPOINTS, "qwen3-embedding");
  const paths = readdirSync(folder, { recursive: true }).filter((path) => path.includes("."));
  const picked = (path) =>
    Object.assign(new File([readFileSync(join(folder, path))], basename(path)), { webkitRelativePath: `mine/${path}` });
  const fromFiles = await load(paths.map(picked), CPU);
  t.after(() => fromFiles.dispose());
  const file = readFileSync(join(CHECKPOINTS, "expected/qwen3-embedding.safetensors"));
  const start = 8 + file.readUInt32LE();
  const { data_offsets, shape } = JSON.parse(file.subarray(8, start)).embeddings;
  const upstream = (row, at) => file.readFloatLE(start + data_offsets[0] + 4 * (row * shape[1] + at));
  for (const each of [embedder, fromFiles]) {
    for (const [row, { text, prompt_name, ids }] of expected("qwen3-embedding").embeddings.entries()) {
      const { data, usage } = await each.embeddings.create({ input: text, prompt_name });
      const distance = Math.hypot(...data[0].embedding.map((number, at) => number - upstream(row, at)));
      assert.ok(usage.total_tokens === ids.length && distance < 0.004, `${text}: ${distance}`);
    }
  }
});

test("a full list of texts keeps its order, and a bad one is refused by its place", async () => {
  const embed = embedder.embeddings.create;
  const input = Array.from({ length: 2048 }, (_, at) => "Oslo ".repeat(1 + (at % 3)));
  const { data } = await embed({ input, dimensions: 4 });
  for (const [at, { index, embedding }] of data.entries())
    assert.deepEqual([index, embedding], [at, data[at % 3].embedding]);
  assert.notDeepEqual(data[0].embedding, data[1].embedding);

  assert.deepEqual([embedder.info.canEmbed, model.info.canEmbed], [true, false]);
  const cases = [
    [() => embed({ input: [...input, "more"] }), /^`input` must have from 1 to 2048/],
    [() => embed({}), /^`input` must have from 1/],
    [() => embed({ input: [1, 2] }), /^`input` must be a string/],
    [() => embed({ input: ["a", "word ".repeat(9000)] }), /^`input\[1]`: the prompt has \d+ tokens/],
    [() => embed({ input: "a", dimensions: 9999 }), /^`dimensions` is 9999/],
    [() => embed({ input: "a", prompt_name: "poem" }), /poem/],
    [() => model.embeddings.create({ input: "a" }), /gives no embeddings/],
    [() => embedder.generate("a").text(), /use `embeddings.create`/],
  ];
  for (const [call, message] of cases) await assert.rejects(call, refused(message));
});

test("the AI SDK's provider takes images and options, and passes on failures and aborts", async (t) => {
  const provider = createHalfbyte(CPU);
  t.after(() => provider.dispose());
  const seer = provider(join(CHECKPOINTS, "internvl2-awq"));
  for (const image of [readFileSync(imagePath("wide")), readFileSync(imagePath("wide"), "base64")]) {
    const content = [
      { type: "image", image },
      { type: "text", text: "What is this?" },
    ];
    const { text } = await generateText({ model: seer, messages: [{ role: "user", content }] });
    assert.equal(text, expected("internvl2-awq").chats[2].text);
  }

  const ask = { model: provider(thinker), messages: FRANCE };
  assert.equal((await generateText(ask)).reasoningText, "That is Paris.");
  const direct = await generateText({ ...ask, providerOptions: { halfbyte: { enable_thinking: false } } });
  assert.deepEqual([direct.text, direct.reasoningText], [PARIS, undefined]);

  await assert.rejects(generateText({ ...ask, model: provider("./nowhere") }), HalfbyteError);
  const errors = [];
  await streamText({ ...ask, topP: 7, onError: ({ error }) => errors.push(error.message) }).consumeStream();
  assert.match(errors.join(), /`top_p` is 7/);

  const control = new AbortController();
  const endless = { ...ask, abortSignal: control.signal, providerOptions: { halfbyte: { ignore_eos: true } } };
  const types = [];
  for await (const { type } of streamText(endless).fullStream) if (types.push(type) === 9) control.abort();
  assert.equal(types.at(-1), "abort");
});
