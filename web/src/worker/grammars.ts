// Grammars, in a wasm module that the page supplies on first use. A small schema can take gigabytes or hours to compile,
// so the module has a bounded memory of its own, and a deadline. A trap there fails requests, and not the model.

/* eslint-disable @typescript-eslint/only-throw-error -- `wasm/src/grammars.rs` takes a failure's reason as a string */

import bind from "../../build/grammar.js";
import type * as Bound from "../../build/grammar_bindings.js";
import { compile, instantiate } from "./instance.js";
import type { Port } from "./port.js";

const MAX_MEBIBYTES = 512;
const TOO_COSTLY = `a schema takes over ${MAX_MEBIBYTES} MiB, 10 s or the whole stack to enforce; simplify it, with fewer keywords beside \`$ref\`, fewer combined alternatives or fewer patterns`;

/** One instance of the module. Nothing in it is used after a trap. */
class Sandbox {
  isBroken = false;

  run<Result>(work: () => Result): Result {
    if (this.isBroken) throw TOO_COSTLY;
    try {
      return work();
    } catch (thrown) {
      // The module refuses with a string.
      if (typeof thrown === "string") throw thrown;
      this.isBroken = true;
      throw TOO_COSTLY;
    }
  }
}

export class Grammars {
  private current: { sandbox: Sandbox; compiler: Bound.Compiler } | undefined;

  constructor(private readonly port: Port) {}

  get needsVocabulary(): boolean {
    return this.current?.sandbox.isBroken ?? true;
  }

  async compile(constraints: string, vocabulary: string | undefined): Promise<Guide> {
    if (vocabulary !== undefined || !this.current) {
      const { Compiler } = await this.newInstance().catch((cause: unknown) => {
        throw cause instanceof Error ? cause.message : String(cause);
      });
      const sandbox = new Sandbox();
      this.current = { sandbox, compiler: sandbox.run(() => new Compiler(vocabulary ?? "")) };
    }
    const { sandbox, compiler } = this.current;
    return new Guide(sandbox, () => compiler.compile(constraints));
  }

  private async newInstance(): Promise<typeof Bound> {
    const wasm = await this.port.part("grammar", "the grammar compiler");
    return instantiate(bind, await compile(wasm, { shared: false, maxBytes: MAX_MEBIBYTES << 20 }));
  }
}

class Guide {
  private readonly bound: Bound.Guide;

  constructor(
    private readonly sandbox: Sandbox,
    make: () => Bound.Guide,
  ) {
    this.bound = sandbox.run(make);
  }

  fork(): Guide {
    return new Guide(this.sandbox, () => this.bound.fork());
  }

  nextMask(token: number | undefined): Uint32Array {
    return this.sandbox.run(() => this.bound.nextMask(token));
  }

  check(tool: number | undefined, json: string): void {
    this.sandbox.run(() => {
      this.bound.check(tool, json);
    });
  }

  free(): void {
    if (!this.sandbox.isBroken) this.bound.free();
  }
}
