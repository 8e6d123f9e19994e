// The AI SDK's call, as a chat completion's request.

import type * as Sdk from "@ai-sdk/provider";
import type { CompletionMessage, CompletionRequest, Tool, ToolCall } from "../completion-types.js";
import type { ImagePart } from "../types.js";

type Part = { type: "text"; text: string } | ImagePart;

/** `providerOptions.halfbyte` holds more of the request's fields, such as `min_p` or `enable_thinking`. */
export function requestOf(call: Sdk.LanguageModelV3CallOptions): [CompletionRequest, Sdk.SharedV3Warning[]] {
  const { tools = [], toolChoice, responseFormat } = call;
  const functions = tools.filter((tool) => tool.type === "function").map(toolOf);
  const others = tools.filter((tool) => tool.type !== "function");
  const request: CompletionRequest = {
    messages: call.prompt.flatMap(messagesOf),
    max_tokens: call.maxOutputTokens,
    temperature: call.temperature,
    top_p: call.topP,
    top_k: call.topK,
    presence_penalty: call.presencePenalty,
    frequency_penalty: call.frequencyPenalty,
    stop: call.stopSequences,
    seed: call.seed,
    tools: functions,
    tool_choice:
      toolChoice?.type === "tool" ? { type: "function", function: { name: toolChoice.toolName } } : toolChoice?.type,
    response_format: responseFormat?.type === "json" ? { type: "json_object", schema: responseFormat.schema } : null,
    separate_reasoning: true,
    ...call.providerOptions?.halfbyte,
  };
  return [request, others.map(({ id }) => ({ type: "unsupported", feature: `the provider's tool ${id}` }))];
}

function toolOf({ name, description, inputSchema, strict }: Sdk.LanguageModelV3FunctionTool): Tool {
  return { type: "function", function: { name, description, parameters: inputSchema, strict } };
}

function messagesOf(message: Sdk.LanguageModelV3Message): CompletionMessage[] {
  if (message.role === "system") return [{ role: "system", content: message.content }];
  const content: Part[] = [];
  const calls: ToolCall[] = [];
  const results: CompletionMessage[] = [];
  let thinking: string | undefined;
  for (const part of message.content) {
    if (part.type === "text") content.push({ type: "text", text: part.text });
    if (part.type === "file") content.push(image(part.data));
    if (part.type === "reasoning") thinking = (thinking ?? "") + part.text;
    if (part.type === "tool-call") {
      const called = { name: part.toolName, arguments: JSON.stringify(part.input) };
      calls.push({ id: part.toolCallId, type: "function", function: called });
    }
    if (part.type === "tool-result") {
      results.push({ role: "tool", tool_call_id: part.toolCallId, content: resultOf(part.output) });
    }
  }
  if (message.role === "tool") return results;
  if (message.role === "user") return [{ role: "user", content }];
  return [{ role: "assistant", content, reasoning_content: thinking, tool_calls: calls }, ...results];
}

function resultOf(output: Sdk.LanguageModelV3ToolResultOutput): string | Part[] {
  switch (output.type) {
    case "text":
    case "error-text":
      return output.value;
    case "json":
    case "error-json":
      return JSON.stringify(output.value);
    case "execution-denied":
      return output.reason ?? "The user did not allow this call.";
    case "content":
      // The request's own check refuses any other kind of part, by its place.
      return output.value.map((part) => ("data" in part ? image(part.data) : (part as Part)));
  }
}

/** The decoders go by a file's bytes, and refuse one that is no image. The SDK has downloaded any URL. */
function image(data: Sdk.LanguageModelV3DataContent): ImagePart {
  const url = typeof data === "string" ? `data:;base64,${data}` : data instanceof URL ? data.href : data;
  return { type: "image_url", image_url: { url } };
}
