// OpenAI's messages, as `Message` in `wasm/src/question.rs`. Callers send back whole replies with fields of their own, so
// unknown ones are let through, unused.

import { LIST, RECORD, TEXT, isRecord, isText, optional, refuse, required } from "./arguments.js";
import { checkedImage, type GivenImage } from "./images.js";

const ROLES = ["system", "developer", "user", "assistant", "tool"];

/** Each image goes to `images`, and leaves `null` among its message's parts. */
export function messages(prompt: unknown, images: GivenImage[]): object[] {
  if (!Array.isArray(prompt) || prompt.length === 0) refuse("`messages` must be a list of at least one message");
  return prompt.map((message: unknown, index) => {
    const place = `messages[${index}]`;
    const fields = isRecord(message) ? message : {};
    const { role, content } = fields;
    if (typeof role !== "string" || !ROLES.includes(role)) {
      refuse(`\`${place}.role\` must be one of ${ROLES.join(", ")}`);
    }
    const calls = optional(fields.tool_calls, LIST, `${place}.tool_calls`) ?? [];
    return {
      role,
      parts: parts(role === "assistant" ? (content ?? "") : content, `${place}.content`, images),
      name: optional(fields.name, TEXT, `${place}.name`),
      reasoning: [fields.reasoning_content, fields.reasoning].find(isText),
      calls: calls.map((call, at) => toolCall(call, `${place}.tool_calls[${at}]`)),
      callId: optional(fields.tool_call_id, TEXT, `${place}.tool_call_id`),
    };
  });
}

function parts(content: unknown, place: string, images: GivenImage[]): (string | null)[] {
  if (typeof content === "string") return [content];
  return [content].flat().map((part: unknown, at) => {
    if (isRecord(part) && part.type === "text" && typeof part.text === "string") return part.text;
    if (!isRecord(part) || part.type !== "image_url") {
      refuse(`\`${place}\` must be a string, or a list of \`text\` and \`image_url\` parts`);
    }
    images.push(checkedImage(part.image_url, `${place}[${at}].image_url`));
    return null;
  });
}

function toolCall(call: unknown, place: string): [id: string, name: string, json: string] {
  const fields = required(call, RECORD, place);
  const called = required(fields.function, RECORD, `${place}.function`);
  return [
    optional(fields.id, TEXT, `${place}.id`) ?? "",
    required(called.name, TEXT, `${place}.function.name`),
    optional(called.arguments, TEXT, `${place}.function.arguments`) ?? "",
  ];
}
