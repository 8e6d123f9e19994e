// A chat completion's fields, as a question for the engine.

import {
  FLAG,
  GENERATE_RULES,
  LIST,
  RECORD,
  TEXT,
  checked,
  count,
  isRecord,
  isText,
  oneOf,
  refuse,
  type Rule,
} from "../arguments.js";
import type { CompletionRequest } from "../completion-types.js";
import { question, type Question } from "../question.js";
import type { GenerateOptions } from "../types.js";
import { schemaOf, toolsOf } from "./tools.js";

const MAX_CHOICES = 128;
const MAX_TOP_LOGPROBS = 20;

const OPTION_OF_FIELD = {
  max_tokens: "maxTokens",
  max_completion_tokens: "maxTokens",
  temperature: "temperature",
  top_p: "topP",
  presence_penalty: "presencePenalty",
  frequency_penalty: "frequencyPenalty",
  seed: "seed",
  stop: "stop",
  top_k: "topK",
  min_p: "minP",
  repetition_penalty: "repetitionPenalty",
  ignore_eos: "ignoreEos",
  chat_template_kwargs: "templateVariables",
} as const satisfies Partial<Record<keyof CompletionRequest, keyof GenerateOptions>>;

export type Request = CompletionRequest & { stream?: boolean | null };

function rules(): Record<string, Rule> {
  return {
    messages: LIST,
    stream: FLAG,
    stream_options: RECORD,
    ...Object.fromEntries(Object.entries(OPTION_OF_FIELD).map(([field, option]) => [field, GENERATE_RULES[option]])),
    n: count(1, MAX_CHOICES),
    logprobs: FLAG,
    top_logprobs: count(0, MAX_TOP_LOGPROBS),
    tools: LIST,
    tool_choice: ["a string or an object", (value) => isText(value) || isRecord(value)],
    parallel_tool_calls: FLAG,
    response_format: RECORD,
    separate_reasoning: FLAG,
    enable_thinking: FLAG,
    reasoning_effort: oneOf("none", "minimal", "low", "medium", "high", "xhigh", "max"),
    // These change nothing.
    model: TEXT,
    user: TEXT,
    store: FLAG,
    metadata: RECORD,
  };
}

export interface Decoded {
  /** Without its `null`s. */
  request: Request;
  question: Question;
  /** Whether thinking and calls are told apart from the content. */
  isParsed: boolean;
}

export function decode(given: Request): Decoded {
  const request = checked(given, rules());
  const fields = Object.entries(OPTION_OF_FIELD).filter(([field]) => field in request);
  const options = Object.fromEntries(fields.map(([field, option]) => [option, request[field as keyof Request]]));
  if (request.top_logprobs && !request.logprobs) refuse("`top_logprobs` needs `logprobs` to be true");

  const tools = toolsOf(request);
  const schema = schemaOf(request.response_format);
  const mustParse = tools.tools.length > 0 || schema !== undefined;
  if (mustParse && request.separate_reasoning === false) {
    refuse("`separate_reasoning` cannot be false with `tools` or `response_format`, which apply after the thinking");
  }
  const isParsed = request.separate_reasoning ?? mustParse;
  const demands = {
    ...tools,
    schema,
    isParsed,
    n: request.n,
    topLogprobs: request.logprobs ? (request.top_logprobs ?? 0) : undefined,
    thinking: request.enable_thinking,
    effort: request.reasoning_effort,
  };
  return { request, question: question([request.messages].flat(), options, demands), isParsed };
}
