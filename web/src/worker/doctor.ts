// Runs the op suite on the backend that a load would pick.

import bind from "../../build/doctor.js";
import type { Diagnosis } from "../types.js";
import { onDevice } from "./device.js";
import type { Port } from "./port.js";

export async function runDoctor(port: Port): Promise<void> {
  const [first] = await port.commands(true);
  if (first?.kind !== "doctor") return;
  const diagnosis = await onDevice(bind, first, port, ({ doctor }, options) => doctor(options));
  port.report({ kind: "diagnosis", diagnosis: JSON.parse(diagnosis) as Diagnosis });
}
