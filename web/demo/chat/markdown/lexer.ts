// Marked's lexer, set up for what models write, and with bounds that keep any text's cost linear.

/*! Bundles Marked, under the MIT licence: https://github.com/markedjs/marked */
import { Hooks, Lexer, Tokenizer, type Token, type Tokens } from "marked";

/** Each level reads its text once more, so these bound time as well as depth. Deeper markers stay text. */
const MAX_BLOCK_DEPTH = 8;
const MAX_INLINE_DEPTH = 6;
/** An open mark looks for its partner in all the rest, so a paragraph is read in pieces that are short and have few. */
const SHORT_PIECE = /[^]{1,4096}$|[^]{1,4096}\n|[^]{1,4096} |[^]{1,4096}/g;
const FEW_MARKS = /(?:[^*_~]*[*_~]+){1,128}[^*_~]*|[^]+/g;
/** Marked reads a line again for each of its list markers, whatever the depth. A no-break space ends such a run. */
const MANY_MARKERS = /^((?:[ \t>]*(?:[-*+]|\d{1,9}[.)])(?=[ \t])){64})[ \t]/gm;
/** Marked pads every row to the header's width. */
const MAX_COLUMNS = 64;
/** A table ends at a line with no pipe, or at this many. */
const TABLE_LINES = /^(?:[^\n|]*\|[^\n]*(?:\n|$)){2,1000}/;
/** A quote ends at a line with no marker. Marked would read it again for each such line. */
const QUOTE_LINES = /^(?: {0,3}>[^\n]*(?:\n|$))+/;
/** A paragraph also ends at a thought, at an item of any number, or at this many lines. */
const PARAGRAPH_LINES = /^[^\n]*(?:\n(?! {0,3}(?:<think>|\d{1,9}[.)] ))[^\n]+){0,1000}/;

/** `42.` is an answer, not an empty list. */
const BARE_MARKER = /^ {0,3}\d{1,9}[.)](?:\n|$)/;
const THOUGHT = /^ *<think>([^]*?)(?:<\/think>|$)/;
/** Chinese and Japanese put no space after these, so CommonMark would not let `**注意：**你好` close. */
const WIDE_PUNCTUATION = /[‘-”…\u3001-\u303f\uff01-\uff65]/g;

/** Asterisks after an operand multiply, as in `2*3*4` or `f(x)**2`, though CommonMark lets them open emphasis. */
const OPERAND_END = /[A-Za-z0-9)\]]/;
const OPERATOR = /^\*+/;
/** Python's `__init__`. Models write bold with asterisks. */
const DUNDER = /^__[a-z][a-z_]+__/;

/** `depth` counts the blocks around `source`. At depth 0, a token of type `html` is a thought. */
export function lex(source: string, depth: number): Token[] {
  const hooks = new Hooks();
  hooks.emStrongMask = asLetters;
  const lexer = new BoundedLexer({ gfm: true, hooks, tokenizer: new ChatTokenizer(depth) });
  return lexer.lex(source.replace(MANY_MARKERS, "$1\u00a0"));
}

export function canNest(depth: number): boolean {
  return depth < MAX_BLOCK_DEPTH;
}

/** The start of `source`, if it is text that only looks like emphasis. */
function literalMarks(source: string, before: string): string | undefined {
  const start = source.slice(0, 64);
  return (DUNDER.exec(start) ?? (OPERAND_END.test(before) ? OPERATOR.exec(start) : null))?.[0];
}

function asLetters(text: string): string {
  return text.replace(WIDE_PUNCTUATION, "a");
}

class BoundedLexer extends Lexer {
  private inlineDepth = 0;

  override inlineTokens(source: string, tokens: Token[] = []): Token[] {
    if (this.inlineDepth === MAX_INLINE_DEPTH) return [{ type: "text", raw: source, text: source }];
    this.inlineDepth++;
    for (const [short] of source.matchAll(SHORT_PIECE)) {
      for (const [piece] of short.matchAll(FEW_MARKS)) super.inlineTokens(piece, tokens);
    }
    this.inlineDepth--;
    return tokens;
  }
}

class ChatTokenizer extends Tokenizer {
  constructor(private depth: number) {
    super();
  }

  override blockquote(source: string): Tokens.Blockquote | undefined {
    return this.nested(() => super.blockquote(QUOTE_LINES.exec(source)?.[0] ?? ""));
  }

  override list(source: string): Tokens.List | undefined {
    return BARE_MARKER.test(source) ? undefined : this.nested(() => super.list(source));
  }

  private nested<T>(read: () => T): T | undefined {
    if (!canNest(this.depth)) return undefined;
    this.depth++;
    try {
      return read();
    } finally {
      this.depth--;
    }
  }

  override table(source: string): Tokens.Table | undefined {
    const lines = TABLE_LINES.exec(source)?.[0] ?? "";
    const divider = lines.split("\n", 2)[1] ?? "";
    return divider.split("|").length <= MAX_COLUMNS + 2 ? super.table(lines) : undefined;
  }

  /** The only element is `<think>`. One that is still open runs to the end. */
  override html(source: string): Tokens.HTML | undefined {
    const thought = this.depth === 0 ? THOUGHT.exec(source) : null;
    return thought ? { type: "html", raw: thought[0], text: thought[1] ?? "", block: true, pre: false } : undefined;
  }

  override paragraph(source: string): Tokens.Paragraph | undefined {
    return super.paragraph(PARAGRAPH_LINES.exec(source)?.[0] ?? source);
  }

  override emStrong(source: string, masked: string, before = ""): Tokens.Em | Tokens.Strong | undefined {
    // After code or a link Marked gives no character, but its mask of those ends in a bracket.
    const raw = literalMarks(source, before || (masked.at(-source.length - 1) === "]" ? "]" : ""));
    // Marked takes any token from here, and this one keeps the rest of the marks from being tried in turn.
    if (raw) return { type: "text", raw, text: raw } as unknown as Tokens.Em;
    const opensAtWidePunctuation = /^\*+[‘“\u3008-\u301b\uff08]/.test(source.slice(0, 4));
    return super.emStrong(source, masked, opensAtWidePunctuation ? " " : before);
  }

  /** A single tilde means "about". */
  override del(source: string, masked: string, before?: string): Tokens.Del | undefined {
    return source.startsWith("~~") ? super.del(source, masked, before) : undefined;
  }

  // Tags stay text. Definitions and underlined headings would change what is already on the screen.
  override tag = () => undefined;
  override def = () => undefined;
  override reflink = () => undefined;
  override lheading = () => undefined;
}
