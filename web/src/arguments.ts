// Checks what callers pass, since not all of them use TypeScript. The engine checks the ranges of numbers.

import { HalfbyteError } from "./errors.js";
import type { DeviceOptions, GenerateOptions, LoadOptions } from "./types.js";

const MAX_COUNT = 2 ** 31;
const MAX_STOP_STRINGS = 64;
const MAX_THREADS = 64;
export const MAX_PIXELS = 2 ** 30;

export function refuse(message: string): never {
  throw new HalfbyteError("request", message);
}

/** What a value must be, in words and as a test. */
export type Rule = readonly [string, (value: unknown) => boolean];
type Guard<Value> = readonly [string, (value: unknown) => value is Value];

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export const isText = (value: unknown): value is string => typeof value === "string";
export const count = (least: number, most = MAX_COUNT): Rule => [
  `a whole number from ${least} to ${most}`,
  (value) => Number.isInteger(value) && Number(value) >= least && Number(value) <= most,
];
export const oneOf = (...choices: unknown[]): Rule => [
  choices.map((choice) => JSON.stringify(choice)).join(" or "),
  (value) => choices.includes(value),
];
export const TEXT: Guard<string> = ["a string", isText];
export const FLAG = oneOf(true, false);
export const RECORD: Guard<Record<string, unknown>> = ["an object", isRecord];
export const LIST: Guard<unknown[]> = ["a list", Array.isArray];
const NUMBER: Rule = ["a finite number", Number.isFinite];
const CALLBACK: Rule = ["a function", (value) => typeof value === "function"];
const SIGNAL: Rule = ["an AbortSignal", (value) => isRecord(value) && "aborted" in value];

export const DEVICE_RULES: Record<keyof DeviceOptions, Rule> = {
  backend: oneOf("auto", "webgpu", "cpu"),
  webgpuKernels: oneOf(
    "baseline",
    "f16",
    "subgroups",
    "f16-subgroups",
    "dot4",
    "f16-dot4",
    "subgroups-dot4",
    "f16-subgroups-dot4",
  ),
  threads: count(1, MAX_THREADS),
  signal: SIGNAL,
};

export const LOAD_RULES: Record<keyof LoadOptions, Rule> = {
  ...DEVICE_RULES,
  contextLength: count(1),
  quantize: oneOf("int4", "int8"),
  quantizeVision: oneOf("int8"),
  maxPixels: count(1, MAX_PIXELS),
  embedding: oneOf("int8"),
  cache: FLAG,
  token: ["an access token", (value) => typeof value === "string" && /^[!-~]+$/.test(value)],
  endpoint: TEXT,
  onProgress: CALLBACK,
  onNotice: CALLBACK,
};

export const GENERATE_RULES: Record<keyof GenerateOptions, Rule> = {
  maxTokens: count(0),
  temperature: NUMBER,
  topK: count(0),
  topP: NUMBER,
  minP: NUMBER,
  repetitionPenalty: NUMBER,
  presencePenalty: NUMBER,
  frequencyPenalty: NUMBER,
  seed: ["a whole number", Number.isSafeInteger],
  stop: [
    `a string, or a list of at most ${MAX_STOP_STRINGS}`,
    (value) => isText(value) || (Array.isArray(value) && value.length <= MAX_STOP_STRINGS && value.every(isText)),
  ],
  ignoreEos: FLAG,
  templateVariables: RECORD,
  signal: SIGNAL,
};

export function required<Value>(value: unknown, [wanted, passes]: Guard<Value>, place: string): Value {
  return passes(value) ? value : refuse(`\`${place}\` must be ${wanted}`);
}

export function optional<Value>(value: unknown, guard: Guard<Value>, place: string): Value | undefined {
  return value === undefined || value === null ? undefined : required(value, guard, place);
}

/** Returns the options that are set. `null` is as good as unset, and an unknown name is an error, after `prefix`. */
export function checked<Options extends object>(options: Options, rules: Record<string, Rule>, prefix = ""): Options {
  if (!isRecord(options)) refuse("the options must be an object");
  const set = Object.entries(options).filter(([, value]) => value !== undefined && value !== null);
  for (const [name, value] of set) {
    const rule = Object.hasOwn(rules, name) ? rules[name] : undefined;
    if (!rule) refuse(`\`${prefix}${name}\` is not supported; the options are ${Object.keys(rules).join(", ")}`);
    if (!rule[1](value)) refuse(`\`${prefix}${name}\` must be ${rule[0]}`);
  }
  return Object.fromEntries(set) as Options;
}
