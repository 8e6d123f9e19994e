// The chat that both pages share, on each of them: over a real server, and over the real package.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { after, describe, test } from "node:test";
import { crc32 } from "node:zlib";
import {
  COUNT,
  FOLLOW_UP,
  FRANCE,
  MARKUP,
  PHONE,
  QUESTION,
  answer,
  ask,
  assertAccessible,
  box,
  button,
  configure,
  drop,
  endless,
  folder,
  lastReply,
  load,
  message,
  newChat,
  press,
  saying,
  send,
  shown,
  stats,
  streaming,
  visitDemo,
  visitServer,
} from "./page.js";
import { CHECKPOINTS, WEB, expected, imagePath, launch, scratch } from "./rig.js";

const browser = await launch({ webgpu: false });
after(() => browser.close());

/** Each opens its page with a model ready. `ready` gets there again after a reload. */
const PAGES = {
  "the server's page": async (t, model, options) => {
    const { page } = await visitServer(t, browser, { model, ...options });
    const ready = (tab = page) => tab.locator("#send:enabled").waitFor();
    await ready();
    return { page, ready };
  },
  "the demo": async (t, model = "qwen2-awq", options) => {
    const routes = { "/model/": resolve(CHECKPOINTS, model) };
    const { page } = await visitDemo(t, browser, { model: "/model", routes, ...options });
    const ready = (tab = page) => load(tab);
    await ready();
    return { page, ready };
  },
};

const titles = (page) => page.locator(".saved-chat").allTextContents();
const clipboard = (page) => page.evaluate(() => navigator.clipboard.readText());
const attach = (page, files) => page.locator("#attach-files").setInputFiles(files);
const CODE = "\n\n```py\nprint(2*3*4, '<b>', a_very_long_name_that_makes_this_line_wider_than_a_phone)\n```\n\n2*3*4";

function file(name, bytes) {
  const path = join(scratch(), name);
  writeFileSync(path, bytes);
  return path;
}

for (const [name, visit] of Object.entries(PAGES)) {
  describe(name, () => {
    test("the conversation, the draft and the settings survive a reload, and the chat goes on", async (t) => {
      const { page, ready } = await visit(t, "internvl2-awq");
      const [, , WIDE] = expected("internvl2-awq").chats;
      await attach(page, imagePath("wide"));
      assert.equal(await ask(page, "What is this?"), WIDE.text);
      const before = await stats(page);
      await configure(page, { "Top-k": 1, "Max tokens": 50 });
      await attach(page, imagePath("small"));
      await button(page, "Remove small.png").waitFor();
      await box(page).fill(`two\nlines ${MARKUP}`);

      await page.reload();
      await lastReply(page).waitFor();
      await ready();
      assert.deepEqual([await shown(page), await stats(page)], [["What is this?", WIDE.text], before]);
      // This rejects if a Content-Security-Policy forbids the picture.
      assert.equal(
        await page.locator(".turn.user img").evaluate((image) => image.decode().then(() => image.alt)),
        "wide.png",
      );
      assert.equal(await box(page).inputValue(), `two\nlines ${MARKUP}`);
      assert.equal(await page.getByLabel("Max tokens").inputValue(), "50");
      await button(page, "Send").click();
      await answer(page);
      const images = await page.locator(".turn.user img").evaluateAll((all) => all.map(({ alt }) => alt));
      assert.deepEqual([images, (await shown(page)).length], [["wide.png", "small.png"], 4]);

      await configure(page, {});
      await button(page, "Reset").click();
      await page.waitForFunction(() => localStorage.getItem("halfbyte-page:1:max-tokens") === "");
      await page.reload();
      assert.deepEqual([await box(page).inputValue(), await page.getByLabel("Max tokens").inputValue()], ["", ""]);
    });

    test("earlier chats can be reopened and deleted", async (t) => {
      const { page } = await visit(t);
      await ask(page, QUESTION);
      await newChat(page);
      await configure(page, { "Max tokens": 2 });
      await ask(page, MARKUP);
      await page.reload();
      await button(page, QUESTION).click();
      await page.getByText(FRANCE.text).waitFor();
      assert.deepEqual(
        [await titles(page), await shown(page)],
        [
          [MARKUP, QUESTION],
          [QUESTION, FRANCE.text],
        ],
      );
      assert.equal(await page.locator("img[src=x]").count(), 0);

      // The second click lands on the row that moves up.
      await button(page, `Delete ${MARKUP}`).dblclick({ delay: 100 });
      await page.reload();
      await lastReply(page).waitFor();
      assert.deepEqual(await titles(page), [QUESTION]);
      await button(page, `Delete ${QUESTION}`).click();
      await page.locator("#chats").waitFor({ state: "hidden" });
      assert.deepEqual(await shown(page), []);
    });

    test("two tabs on one chat lose neither's turn", async (t) => {
      const { page, ready } = await visit(t);
      await ask(page, QUESTION);
      const other = await page.context().newPage();
      await other.goto(page.url());
      await ready(other);
      await configure(other, { "Max tokens": 2 });
      await ask(other, "from the other tab");
      await configure(page, { "Max tokens": 2 });
      await ask(page, "from the first");
      await page.reload();
      await lastReply(page).waitFor();
      assert.deepEqual(await page.locator(".turn.user").allTextContents(), [
        QUESTION,
        "from the other tab",
        "from the first",
      ]);
    });

    test("an answer in progress survives a reload or a new chat, and a double click does not stop it", async (t) => {
      const { page, ready } = await visit(t, endless());
      await box(page).fill(QUESTION);
      await button(page, "Send").dblclick();
      await streaming(page);
      const [, seen] = await shown(page);
      await page.reload();
      assert.match(await stats(page), /interrupted$/);
      const [question, kept, ...more] = await shown(page);
      assert.deepEqual([question, kept.length >= seen.length, more], [QUESTION, true, []]);

      await ready();
      await newChat(page);
      await box(page).fill("Go on.");
      // A key that is held down repeats.
      await button(page, "Send").focus();
      await page.keyboard.down("Enter");
      await streaming(page);
      await page.keyboard.down("Enter");
      await page.keyboard.up("Enter");
      await box(page).fill("a draft");
      assert.equal(await page.locator(".turn[aria-busy]").count(), 1);
      await button(page, "Stop").dblclick({ delay: 200 });
      assert.deepEqual([(await answer(page), await shown(page)).length, await box(page).inputValue()], [2, "a draft"]);

      await newChat(page);
      await send(page, "A third.");
      await streaming(page);
      await newChat(page);
      await button(page, "A third.").click();
      assert.match(await stats(page), /tokens.*stopped$/);
    });

    test("a message that cannot be answered goes back to the box, and leaves no trace", async (t) => {
      const { page } = await visit(t, folder("short", { "config.json": { max_position_embeddings: 64 } }));
      const assertReturns = async (text, problem) => {
        const before = await shown(page);
        await send(page, text);
        assert.match(await message(page, "message-error"), problem);
        assert.deepEqual([await box(page).inputValue(), await shown(page)], [text, before]);
      };
      await assertReturns(QUESTION.repeat(20), /the prompt is too long; shorten it/);
      assert.doesNotMatch(await message(page, "message-error"), /`/);
      await page.locator("#chats").waitFor({ state: "hidden" });
      assert.equal(await ask(page, QUESTION), FRANCE.text);
      await assertReturns(QUESTION.repeat(20), /too long/);
      assert.equal(await page.locator(".turn .notice, .left-out").count(), 0, "nothing is dropped in vain");
      await configure(page, { "Top-p": 7 });
      await assertReturns(QUESTION, /Top-p/);
      await configure(page, { "Top-p": "", "Repetition penalty": 0 });
      await assertReturns(QUESTION, /repetition_penalty/);

      await button(page, "Regenerate").click();
      assert.match(await message(page, "turn-error"), /repetition_penalty/);
      await page.reload();
      await lastReply(page).waitFor();
      assert.deepEqual([await shown(page), await box(page).inputValue()], [[QUESTION, FRANCE.text], QUESTION]);
    });

    test("an answer says which limit ended it, and turns that no longer fit are marked", async (t) => {
      const { page } = await visit(t, endless(96));
      await configure(page, { "Max tokens": 3 });
      await ask(page, QUESTION);
      assert.match(await stats(page), /^3 tokens · first after [\d.]+ s · cut off at the token limit$/);
      await configure(page, { "Max tokens": 500 });
      await ask(page, QUESTION);
      assert.match(await stats(page), /cut off: the context is full$/);
      assert.notEqual(await ask(page, QUESTION), "");
      await page.reload();
      assert.match(await lastReply(page).locator(".notice").textContent(), /context is full, so the oldest turn was/);
      assert.equal(await page.locator(".left-out").count(), 1);
    });

    test("arithmetic keeps its asterisks, and an answer and its code can be copied", async (t) => {
      const { page } = await visit(t, saying(CODE));
      assert.match(await ask(page, QUESTION), /2\*3\*4\.$/);
      await button(page, "Copy code").click();
      await page.locator(".code > [data-outcome=Copied]").waitFor();
      assert.equal(await clipboard(page), CODE.split("\n")[3]);
      await button(page, "Copy answer").click();
      await page.locator(".turn-foot > [data-outcome=Copied]").waitFor();
      assert.equal(await clipboard(page), FRANCE.text.replace(" Paris", CODE));

      // Over plain HTTP there is no clipboard.
      await page.evaluate(() => delete Navigator.prototype.clipboard);
      await button(page, "Copy code").click();
      assert.equal(await page.evaluate(() => getSelection().toString().trim()), CODE.split("\n")[3]);
    });

    for (const model of ["qwen3-awq", "qwen3_5-awq"]) {
      test(`thinking is folded away, whether ${model}'s template or its answer opens it`, async (t) => {
        const { page } = await visit(t, model);
        assert.equal(await ask(page, QUESTION), FRANCE.text);
        await page.reload();
        await lastReply(page).getByText("Thinking").click();
        assert.equal(await lastReply(page).locator("details .markdown").innerText(), "That is Paris.");
      });
    }

    test("a damaged image, or a file that is none, is refused as it is attached", async (t) => {
      const { page } = await visit(t, "internvl2-awq");
      const png = readFileSync(imagePath("wide"));
      const vast = Buffer.from(png);
      for (const side of [16, 20]) vast.writeUInt32BE(9000, side);
      vast.writeUInt32BE(crc32(vast.subarray(12, 29)), 29);
      const jpeg = await page.screenshot({ type: "jpeg" });
      const cases = [
        ["empty.png", "", /^empty.png is damaged/],
        ["text.gif", "not a picture", /^text.gif is damaged/],
        ["cut.png", png.subarray(0, png.length / 2), /^cut.png is damaged/],
        ["cut.jpg", jpeg.subarray(0, jpeg.length / 2), /^cut.jpg is damaged/],
        ["scrambled.png", Buffer.from(png).fill(7, 200, 900), /^scrambled.png is damaged/],
        ["vast.png", vast, /^vast.png has over 67 megapixels/],
        ["heavy.png", Buffer.alloc(2 ** 25 + 1), /^heavy.png is over 32 MiB/],
        ["scan.tiff", "II*", /^scan.tiff is not PNG, JPEG, WebP or GIF/],
      ];
      for (const [name, bytes, problem] of cases) {
        await attach(page, file(name, bytes));
        await page
          .locator("#message-error:not(:empty), #attachments li")
          .filter({ hasText: new RegExp(`${name}|×`) })
          .waitFor();
        assert.match(await page.locator("#message-error").textContent(), problem);
      }
      assert.equal(await page.locator("#attachments li").count(), 0);
    });

    test("a dropped PDF gets a message, and the chat goes on", async (t) => {
      const { page } = await visit(t);
      await configure(page, { "System prompt": FOLLOW_UP.messages[0].content });
      await ask(page, QUESTION);
      for (const [name, target] of [
        ["one.pdf", "#message"],
        ["two.pdf", "#scroller"],
        ["notes.json", "#message"],
      ]) {
        await drop(page, file(name, "%PDF-1.4"), target);
        await page.getByText(`${name} cannot be attached`).waitFor();
      }
      await configure(page, { "Max tokens": 1 });
      await ask(page, QUESTION);
      assert.equal((await shown(page)).length, 4);
    });

    test("what version 1 saved opens, and a later version's is left alone", async (t) => {
      const { page, ready } = await visit(t);
      const saved = JSON.parse(readFileSync(join(WEB, "tests/saved-chats-1.json"), "utf8"));
      const fill = ({ version, memos, records }) =>
        new Promise((resolve) => {
          sessionStorage.clear();
          for (const [key, text] of Object.entries(memos)) localStorage.setItem(key, text);
          indexedDB.open("halfbyte-page", version).onsuccess = ({ target: { result: database } }) => {
            const transaction = database.transaction(database.objectStoreNames, "readwrite");
            for (const [store, key, value] of records) transaction.objectStore(store).put(value, key);
            transaction.oncomplete = () => resolve(database.close());
          };
        });
      await page.evaluate(fill, saved);
      await page.reload();
      await button(page, "Remove dot.gif").waitFor({ state: "attached" });
      await lastReply(page).waitFor();
      assert.deepEqual([await titles(page), await shown(page)], [["Hello."], ["Hello.", "Hi.", "Unanswered."]]);
      assert.deepEqual([await box(page).inputValue(), await page.getByLabel("Seed").inputValue()], ["A draft.", "7"]);

      await page.evaluate(fill, { version: 2, memos: {}, records: [] });
      await page.reload();
      assert.match(await message(page, "unsaved"), /cannot save the chat/);
      await ready();
      assert.equal(await ask(page, QUESTION), FRANCE.text);
      assert.equal((await page.evaluate(() => indexedDB.databases()))[0].version, 2);
    });

    test("on a phone, the keyboard reaches everything, and axe finds nothing serious", async (t) => {
      const { page } = await visit(t, saying(CODE), PHONE);
      await assertAccessible(page, "an empty chat");
      await page.keyboard.type(QUESTION);
      await page.keyboard.press("Enter");
      await answer(page);
      await press(page, "Copy code");
      await page.locator("[data-outcome=Copied]").waitFor();
      await press(page, "Copy answer");
      await assertAccessible(page, "an answer");

      await press(page, "Menu");
      await press(page, "Settings");
      await press(page, "top-p", "7");
      await assertAccessible(page, "the menu");
      await press(page, "Back to chat");
      await press(page, "Regenerate");
      await message(page, "message-error");
      await assertAccessible(page, "an error");

      await press(page, "Menu");
      await press(page, "top-p", "Backspace");
      await press(page, "New chat");
      await page.locator("#empty").waitFor();
      await page.keyboard.type(COUNT.messages[0].content);
      await page.keyboard.press("Enter");
      assert.equal(await answer(page), COUNT.text);
      await press(page, "Menu");
      await press(page, `Delete ${COUNT.messages[0].content}`);
      await page.locator(".saved-chat").nth(1).waitFor({ state: "detached" });
      await press(page, QUESTION);
      await page.locator(".code").waitFor();

      await page.setViewportSize({ width: 1280, height: 800 });
      await assertAccessible(page, "a wide screen");
    });
  });
}
