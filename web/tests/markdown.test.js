// The demo's Markdown renderer, against Chromium's DOM.

import assert from "node:assert/strict";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { build } from "esbuild";
import { launch, WEB } from "./rig.js";

let browser, page;

before(async () => {
  const { outputFiles } = await build({
    entryPoints: [join(WEB, "demo/chat/markdown/view.ts")],
    bundle: true,
    globalName: "markdown",
    write: false,
  });
  browser = await launch();
  page = await browser.newPage();
  await page.addScriptTag({ content: outputFiles[0].text });
  await page.evaluate(() => {
    globalThis.render = (pieces) => {
      const root = document.createElement("div");
      const view = new globalThis.markdown.MarkdownView(root);
      for (const piece of pieces) view.append(piece);
      return root;
    };
  });
});

after(() => browser?.close());

const link = (href, label = href) => `<a href="${href}" rel="noopener noreferrer" target="_blank">${label}</a>`;
const items = (...texts) => texts.map((text) => `<li><p>${text}</p></li>`).join("");
const block = (code, language) =>
  `<div class="code"${language ? ` data-language="${language}"` : ""}><pre tabindex="0"><code>${code}</code></pre>` +
  '<button class="copy quiet" aria-label="Copy code"></button></div>';
const thinking = (html) => `<details><summary>Thinking</summary>${html}</details>`;

const CASES = {
  paragraphs: [
    ["", ""],
    ["a\nb\n\n\nc", "<p>a\nb</p><p>c</p>"],
    ["a\r\n\r\nb", "<p>a</p><p>b</p>"],
    ["42.", "<p>42.</p>"],
  ],
  "headings and rules": [
    ["# a\n## *b*\n###### c", "<h3>a</h3><h4><em>b</em></h4><h6>c</h6>"],
    ["#hashtag", "<p>#hashtag</p>"],
    ["a\n\n---\n* * *\nb", "<p>a</p><hr><hr><p>b</p>"],
  ],
  emphasis: [
    ["*a* _b_ **c** __d__ ~~e~~", "<p><em>a</em> <em>b</em> <strong>c</strong> <strong>d</strong> <del>e</del></p>"],
    ["***a***", "<p><em><strong>a</strong></em></p>"],
    ["**a *b***", "<p><strong>a <em>b</em></strong></p>"],
    ["*a **b** c*", "<p><em>a <strong>b</strong> c</em></p>"],
    ["2*3*4, 2**3**4, a*b + c*d, (a)*(b)*c, x[0]*y*z", "<p>2*3*4, 2**3**4, a*b + c*d, (a)*(b)*c, x[0]*y*z</p>"],
    ["**2*3*4** is *24*", "<p><strong>2*3*4</strong> is <em>24</em></p>"],
    ["`a`*2*3 and __init__.py", "<p><code>a</code>*2*3 and __init__.py</p>"],
    ["**注意：**你好", "<p><strong>注意：</strong>你好</p>"],
    ["你好**“世界”**吗", "<p>你好<strong>“世界”</strong>吗</p>"],
    ["snake_case_name, 2 * 3 * 4, ~5~", "<p>snake_case_name, 2 * 3 * 4, ~5~</p>"],
    ["**open", "<p>**open</p>"],
    ["\\*a\\* c:\\dir", "<p>*a* c:\\dir</p>"],
  ],
  code: [
    ["`*a*` `` ` `` `open", "<p><code>*a*</code> <code>`</code> `open</p>"],
    ["```js\n\t*a*\n\nb\n```\nc", `${block("\t*a*\n\nb", "js")}<p>c</p>`],
    ["a\n```\n# still open", `<p>a</p>${block("# still open")}`],
    ["````\n```\n````", block("```")],
    ["~~~\n<think>\n~~~", block("&lt;think&gt;")],
    ["    ```\n    a\n    ```\n\n    *b*", `${block("a")}<p><em>b</em></p>`],
    ["```a```", "<p><code>a</code></p>"],
  ],
  lists: [
    ["a:\n- b\n* c\n\nd", `<p>a:</p><ul>${items("b", "c")}</ul><p>d</p>`],
    ["1. a\n\n2. b\nc", `<ol>${items("a", "b\nc")}</ol>`],
    ["3) a\n- b", `<ol start="3">${items("a")}</ol><ul>${items("b")}</ul>`],
    ["1. a\n  - b\n  - c\n2. d", `<ol><li><p>a</p><ul>${items("b", "c")}</ul></li>${items("d")}</ol>`],
    ["a\n4. b\n5. c", `<p>a</p><ol start="4">${items("b", "c")}</ol>`],
    ["- [ ] a\n- [x] b", `<ul>${items("[ ] a", "[x] b")}</ul>`],
    ["- a\n\t- b", `<ul><li><p>a</p><ul>${items("b")}</ul></li></ul>`],
    ["1. a\n   ```\n   b\n     c\n   ```", `<ol><li><p>a</p>${block("b\n  c")}</li></ol>`],
  ],
  quotes: [
    ["> a\n> > b\n\nc", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>"],
    ["> - a", `<blockquote><ul>${items("a")}</ul></blockquote>`],
  ],
  tables: [
    [
      "x\n| a | b |\n|:-:|--:|\n| `c\\|d` | e | extra |\ny",
      '<p>x</p><table tabindex="0"><thead><tr><th class="center">a</th><th class="right">b</th></tr></thead>' +
        '<tbody><tr><td class="center"><code>c|d</code></td><td class="right">e</td></tr></tbody></table><p>y</p>',
    ],
    ["a | b\nc | d", "<p>a | b\nc | d</p>"],
  ],
  links: [
    ['[*a*](https://a.test/b_(c) "title")', `<p>${link("https://a.test/b_(c)", "<em>a</em>")}</p>`],
    ["(see http://a.test/b_c).", `<p>(see ${link("http://a.test/b_c")}).</p>`],
    ["<https://a.test/>", `<p>${link("https://a.test/")}</p>`],
    ["[https://a.test/](https://b.test/)", `<p>${link("https://b.test/", "https://a.test/")}</p>`],
    ["a[0] [b", "<p>a[0] [b</p>"],
  ],
  "only http(s) is linked, and images are not loaded": [
    ["[a](javascript:alert(1)) [b](data:text/html,c) [c](//a.test) [d](/e) [e](http://)", "<p>a b c d e</p>"],
    ["![a](https://a.test/b.png)", `<p>${link("https://a.test/b.png", "a")}</p>`],
    ['[a](https://a.test/"onclick="b)', `<p>${link("https://a.test/%22onclick=%22b", "a")}</p>`],
  ],
  "HTML stays text": [
    ["<img src=x onerror=alert(1)> &amp;", "<p>&lt;img src=x onerror=alert(1)&gt; &amp;amp;</p>"],
    ['```"><b>\na', block("a")],
  ],
  thinking: [
    ["<think>\na\n\n*b*\n</think>\n\nc", `${thinking("<p>a</p><p><em>b</em></p>")}<p>c</p>`],
    ["<think>a</think>b\nc", `${thinking("<p>a</p>")}<p>b\nc</p>`],
    ["a\n<think>b</think>", `<p>a</p>${thinking("<p>b</p>")}`],
    ["<think>still open", thinking("<p>still open</p>")],
  ],
};

for (const [name, cases] of Object.entries(CASES)) {
  test(name, async () => {
    for (const [source, html] of cases) {
      const rendered = await page.evaluate(
        (source) => [[source], [...source]].map((pieces) => globalThis.render(pieces).innerHTML),
        source,
      );
      assert.deepEqual(rendered, [html, html], `${JSON.stringify(source)}, whole and by character`);
    }
  });
}

/** Every element that may appear, with its attributes. */
const ALLOWED = {
  ...Object.fromEntries(
    "p h3 h4 h5 h6 hr em strong del code ul li blockquote thead tbody tr details summary"
      .split(" ")
      .map((tag) => [tag, []]),
  ),
  a: ["href", "rel", "target"],
  ol: ["start"],
  div: ["class", "data-language"],
  button: ["class", "aria-label"],
  pre: ["tabindex"],
  table: ["tabindex"],
  th: ["class"],
  td: ["class"],
};

// prettier-ignore
const FRAGMENTS = [
  "\n", "\n", "\n", "\n\n", "\r\n", " ", "  ", "\t", "a", "word", "🌍", "*", "**", "_", "~~", "`", "```", "~~~", "\\",
  "# ", "## ", "### ", "#### ", "- ", "\n- ", "\n  - ", "1. ", "\n7. ", "> ", "---", "|", "\na|b\n", "\n-|:-:\n",
  "\na|b\n-|-:\nc|d", "[", "![", "]", "](", ")", "](https://a.test/)", "](javascript:alert(1))", "http://b.test/", "<",
  ">", '"', "<think>", "\n<think>", "</think>", "<script>", "<img src=x onerror=alert(1)>", "&lt;",
];

test("random text makes only allowed DOM, and the same however it is split", async () => {
  let state = 1;
  const below = (limit) => (state = (state * 48271) % 0x7fffffff) % limit;
  const documents = Array.from({ length: 3000 }, () => {
    const source = Array.from({ length: 1 + below(60) }, () => FRAGMENTS[below(FRAGMENTS.length)]).join("");
    const pieces = [];
    for (let start = 0; start < source.length;) pieces.push(source.slice(start, (start += 1 + below(8))));
    return pieces;
  });

  // As JSON, which is far quicker than Playwright's own encoding and also keeps half a surrogate pair.
  const json = await page.evaluate((json) => {
    const results = JSON.parse(json).map((pieces) => {
      const whole = globalThis.render([pieces.join("")]);
      return {
        whole: whole.innerHTML,
        streamed: globalThis.render(pieces).innerHTML,
        elements: [...whole.querySelectorAll("*")].map((element) => [element.localName, element.getAttributeNames()]),
        links: [...whole.querySelectorAll("a")].map((a) => [a.protocol, a.rel, a.querySelectorAll("a").length].join()),
      };
    });
    return JSON.stringify(results);
  }, JSON.stringify(documents));

  const seen = new Set();
  for (const [index, { whole, streamed, elements, links }] of JSON.parse(json).entries()) {
    const pieces = JSON.stringify(documents[index]);
    assert.equal(streamed, whole, pieces);
    for (const [tag, attributes] of elements) {
      seen.add(tag);
      assert.ok(tag in ALLOWED && attributes.every((name) => ALLOWED[tag].includes(name)), `<${tag}> in ${pieces}`);
    }
    for (const link of links) assert.match(link, /^https?:,noopener noreferrer,0$/, pieces);
  }
  assert.deepEqual([...seen].sort(), Object.keys(ALLOWED).sort(), "the fragments reach every element");
});

test("streaming keeps the nodes that it has made, so an opened thought stays open", async () => {
  const kept = await page.evaluate(() => {
    const root = document.createElement("div");
    const view = new globalThis.markdown.MarkdownView(root);
    view.append("<think>a");
    const text = root.querySelector("p").firstChild;
    root.firstChild.open = true;
    for (const piece of [" b", "\n\nc", "</think>", "\n\nd\n\ne\n\n", "f"]) view.append(piece);
    return [root.firstChild.open, root.contains(text), text.data];
  });
  assert.deepEqual(kept, [true, true, "a b"]);
});

test("pathological text is quick and shallow", async () => {
  // At this size a linear pass takes a fraction of a second, and a quadratic one takes minutes.
  const fill = (unit) => unit.repeat(200_000 / unit.length);
  // prettier-ignore
  const units = [
    "*", "*a ", "**a *b ", "_a ", "[", "[a](", "[a](b()", "![", "]", "> ", "- ", "1. ", "\\", "|", "#", "<http://",
    "http://a.test/.", "<think>", "<think>\n", "<think>a</think>", "- a\n\n", "a|b\n",
    "a\n# b\n", "a\n<think></think>", "a|b\n-|-\nc\n", "|\n# |\n", "> - a\nb\n", "    ", "~~a ", "a@", "<a ", "[a]: b\n",
  ];
  const sources = [
    ...units.map(fill),
    `${fill("*a ")}${fill("a* ")}`,
    `a${fill(" ")}b`,
    `- -${fill(" ")}b`,
    `a${fill("`")}`,
    `${fill("`")}a\``,
    `http://a.test/${fill(".")}`,
    `- a${fill("\n")}b`,
    `${fill("- ")}a\nb`,
    fill("a>*"),
    `${"a|".repeat(5000)}\n${"-|".repeat(5000)}\n${"b|\n".repeat(5000)}`,
    Array.from({ length: 600 }, (_, length) => `a${"`".repeat(length)}`).join(""),
    Array.from({ length: 600 }, (_, indent) => `${"  ".repeat(indent)}- a`).join("\n"),
  ];
  for (const source of sources) {
    const { seconds, depth } = await page.evaluate((source) => {
      const start = performance.now();
      const root = globalThis.render([source]);
      const seconds = (performance.now() - start) / 1000;
      let depth = 0;
      for (let level = [root]; level.length > 0; depth++) level = level.flatMap((element) => [...element.children]);
      return { seconds, depth };
    }, source);
    const name = JSON.stringify(source.slice(0, 20));
    assert.ok(seconds < 5, `${name} took ${seconds} s`);
    assert.ok(depth <= 40, `${name} is ${depth} deep`);
  }
});
