// The script of a model's worker, and of its helpers.

import bind from "../../build/engine.js";
import { runModel } from "./model.js";
import { takeOver } from "./scope.js";

takeOver(bind, runModel);
