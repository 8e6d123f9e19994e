// Storage may be denied or full. The page then goes on without it, and says so.

import { byId } from "../chat/dom.js";
import { messageOf } from "../chat/wording.js";

export function warnUnsaved(cause: unknown): undefined {
  const warning = byId("unsaved", HTMLElement);
  warning.textContent ||= `This browser cannot save the chat, so a reload may lose it: ${messageOf(cause)}`;
  return undefined;
}
