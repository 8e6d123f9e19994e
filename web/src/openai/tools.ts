// `tools`, `tool_choice` and `response_format`. The engine checks the schemas, and the names against each other.

import { LIST, RECORD, TEXT, checked, isRecord, oneOf, optional, refuse, required } from "../arguments.js";
import type { CompletionRequest } from "../completion-types.js";

const MODES = ["none", "auto", "required"];

interface Tools {
  tools: readonly unknown[];
  toolChoice?: string;
  allowedTools?: string[];
  oneCall: boolean;
}

export function toolsOf({ tools: given, tool_choice, parallel_tool_calls }: CompletionRequest): Tools {
  const tools = given ?? [];
  tools.forEach(checkTool);
  const oneCall = parallel_tool_calls === false;
  const choice: unknown = tool_choice ?? "auto";
  if (isMode(choice)) return { tools, toolChoice: choice, oneCall };
  if (isRecord(choice) && choice.type === "function") {
    return { tools, toolChoice: "required", allowedTools: [nameOf(choice, "tool_choice")], oneCall: true };
  }
  const allowed = isRecord(choice) && choice.type === "allowed_tools" ? choice.allowed_tools : undefined;
  if (!isRecord(allowed) || !isMode(allowed.mode)) {
    refuse("`tool_choice` must be none, auto, required, a function, or allowed_tools with a mode");
  }
  const place = "tool_choice.allowed_tools.tools";
  const allowedTools = required(allowed.tools, LIST, place).map((tool, index) => nameOf(tool, `${place}[${index}]`));
  return { tools, toolChoice: allowed.mode, allowedTools, oneCall };
}

function isMode(value: unknown): value is string {
  return typeof value === "string" && MODES.includes(value);
}

function functionOf(tool: unknown, place: string): Record<string, unknown> {
  const fields = required(tool, RECORD, place);
  if ((fields.type ?? "function") !== "function") refuse(`\`${place}.type\` must be "function"`);
  return required(fields.function, RECORD, `${place}.function`);
}

function nameOf(tool: unknown, place: string): string {
  return required(functionOf(tool, place).name, TEXT, `${place}.function.name`);
}

function checkTool(tool: unknown, index: number): void {
  const place = `tools[${index}]`;
  nameOf(tool, place);
  const { parameters, strict } = functionOf(tool, place);
  optional(parameters, RECORD, `${place}.function.parameters`);
  optional(strict, ["true or false", (value) => typeof value === "boolean"], `${place}.function.strict`);
}

export function schemaOf(format: object | null | undefined): object | undefined {
  if (!format) return undefined;
  const { type, schema, json_schema } = format as Record<string, unknown>;
  const onlyFields = { text: {}, json_object: { schema: RECORD }, json_schema: { json_schema: RECORD } };
  if (type !== "text" && type !== "json_object" && type !== "json_schema") {
    refuse("`response_format.type` must be text, json_object or json_schema");
  }
  checked(format, { type: oneOf(type), ...onlyFields[type] }, "response_format.");
  if (type === "text") return undefined;
  const place = "response_format.json_schema";
  const given = type === "json_object" ? schema : required(json_schema, RECORD, place).schema;
  return optional(given, RECORD, `${place}.schema`) ?? { type: "object" };
}
