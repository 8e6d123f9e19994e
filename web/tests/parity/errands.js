// What a program does with chat completions, embeddings and the AI SDK. It runs unchanged over the server and the package.

import { Output, embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const user = (content) => [{ role: "user", content }];
const city = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const tools = ["get_weather", "get_time"].map((name) => ({ type: "function", function: { name, parameters: city } }));
const schema = {
  type: "object",
  properties: { city: { enum: ["Oslo", "Bogotá"] }, sure: { type: "boolean" } },
  required: ["city", "sure"],
  additionalProperties: false,
};
const COLOMBIA = "What is the capital of Colombia?";
const THINK = { role: "system", content: "Think first." };
const TWO_CITIES = [THINK, ...user("Tell me about Bogotá and Tokyo.")];
const RESULTS = { Oslo: "snowy", Bogotá: "noon", Tokyo: "midnight" };

const REQUESTS = {
  schema: {
    messages: [THINK, ...user(COLOMBIA)],
    response_format: { type: "json_schema", json_schema: { name: "a", schema } },
  },
  "forced call": {
    messages: user("Tell me about Oslo."),
    tools,
    tool_choice: { type: "function", function: { name: "get_weather" } },
  },
  "one call": { messages: TWO_CITIES, tools: tools.slice(1), parallel_tool_calls: false },
  "no call": { messages: user(COLOMBIA), tools, tool_choice: "none" },
  choices: { messages: user(COLOMBIA), n: 3, temperature: 9, seed: 5, max_tokens: 4, separate_reasoning: true },
  logprobs: { messages: user(COLOMBIA), logprobs: true, top_logprobs: 2, separate_reasoning: true },
};

/** `api` has `chat.completions`, as OpenAI's client does. */
export async function chatErrands(api) {
  const create = async (request) => {
    const { choices, usage } = await api.chat.completions.create({ model: "tiny", ...request });
    return { choices, usage: { ...usage, prompt_tokens_details: undefined } };
  };
  const results = {};
  for (const [name, request] of Object.entries(REQUESTS)) results[name] = await create(request);

  const first = await create({ messages: TWO_CITIES, tools: tools.slice(1) });
  const { message } = first.choices[0];
  const answers = message.tool_calls.map(({ id, function: call }) => {
    return { role: "tool", tool_call_id: id, content: RESULTS[JSON.parse(call.arguments).city] };
  });
  results.loop = [first, await create({ messages: [...TWO_CITIES, message, ...answers], tools: tools.slice(1) })];
  return results;
}

export async function embeddingErrands(api) {
  const create = async (request) => {
    const { data, usage } = await api.embeddings.create({ model: "tiny", encoding_format: "float", ...request });
    return { data, usage };
  };
  return [
    await create({ input: ["It is snowy in Oslo.", "Bogotá"] }),
    await create({ input: COLOMBIA, prompt_name: "query", dimensions: 32 }),
  ];
}

export async function sdkErrands(model, embedder) {
  const getTime = tool({ inputSchema: z.object({ city: z.string() }), execute: ({ city }) => RESULTS[city] });
  const loop = { model, system: THINK.content, prompt: TWO_CITIES[1].content, tools: { get_time: getTime } };
  const summary = ({ text, reasoningText, toolCalls, finishReason, usage }) => {
    const calls = toolCalls.map(({ toolName, input }) => [toolName, input]);
    return { text, reasoningText, calls, finishReason, tokens: [usage.inputTokens, usage.outputTokens] };
  };
  const whole = await generateText({ ...loop, stopWhen: stepCountIs(2) });
  const streamed = streamText({ ...loop, stopWhen: stepCountIs(2) });
  const pieces = [];
  for await (const piece of streamed.textStream) pieces.push(piece);
  const output = Output.object({ schema: z.object({ city: z.enum(["Oslo", "Bogotá"]) }).strict() });
  return {
    text: (await generateText({ model, prompt: COLOMBIA })).text,
    whole: whole.steps.map(summary),
    streamed: (await streamed.steps).map(summary),
    comesInPieces: pieces.length > 1,
    object: (await generateText({ model, system: THINK.content, prompt: COLOMBIA, output })).output,
    embeddings: (await embedMany({ model: embedder, values: ["Oslo", COLOMBIA] })).embeddings,
  };
}
