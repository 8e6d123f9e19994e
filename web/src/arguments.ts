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

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const isText = (value: unknown): boolean => typeof value === "string";
export const count = (least: number, most = MAX_COUNT): Rule => [
  `a whole number from ${least} to ${most}`,
  (value) => Number.isInteger(value) && Number(value) >= least && Number(value) <= most,
];
export const oneOf = (...choices: unknown[]): Rule => [
  choices.map((choice) => JSON.stringify(choice)).join(" or "),
  (value) => choices.includes(value),
];
export const TEXT: Rule = ["a string", isText];
export const FLAG = oneOf(true, false);
export const RECORD: Rule = ["an object", isRecord];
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

/** Returns the options that are set. `null` is as good as unset, and an unknown name is an error. */
export function checked<Options extends object>(options: Options, rules: Record<string, Rule>): Options {
  if (!isRecord(options)) refuse("the options must be an object");
  const set = Object.entries(options).filter(([, value]) => value !== undefined && value !== null);
  for (const [name, value] of set) {
    const rule = Object.hasOwn(rules, name) ? rules[name] : undefined;
    if (!rule) refuse(`\`${name}\` is not supported; the options are ${Object.keys(rules).join(", ")}`);
    if (!rule[1](value)) refuse(`\`${name}\` must be ${rule[0]}`);
  }
  return Object.fromEntries(set) as Options;
}
