// The script of `doctor`'s worker, and of its helpers.

import bind from "../../build/doctor.js";
import { runDoctor } from "./doctor.js";
import { takeOver } from "./scope.js";

takeOver(bind, runDoctor);
