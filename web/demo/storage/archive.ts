// The saved chats, in IndexedDB. It is a stored format, which docs/pages.md describes.
//
// Each question and each answer is a record of its own. So a streaming answer never rewrites an image, and two tabs on
// one chat add their turns to it without overwriting each other's.

/*! Bundles idb, under the ISC licence: https://github.com/jakearchibald/idb */
import { openDB, type DBSchema, type IDBPDatabase, type IDBPTransaction } from "idb";
import type { Answer, Attachment, Turn } from "../chat/turn.js";
import { warnUnsaved } from "./warning.js";

const NAME = "halfbyte-page";
const VERSION = 1;
const STORES = ["chats", "questions", "answers", "draft"] as const;

export interface SavedChat {
  id: number;
  title: string;
  /** When its last question was asked, in milliseconds since 1970. */
  updated: number;
}

type TurnKey = [chat: number, turn: number];

interface Schema extends DBSchema {
  chats: { key: number; value: SavedChat };
  questions: { key: TurnKey; value: Omit<Turn, "answer"> };
  answers: { key: TurnKey; value: Answer & { turn: number } };
  draft: { key: "images"; value: Attachment[] };
}

type Transaction = IDBPTransaction<Schema, typeof STORES, "readwrite">;

const turnsOf = (chat: number): IDBKeyRange => IDBKeyRange.bound([chat], [chat, Infinity]);

/** A later version's database refuses to open, and so is never written over. */
async function open(): Promise<IDBPDatabase<Schema>> {
  const database = await openDB<Schema>(NAME, VERSION, {
    upgrade(created) {
      for (const store of STORES) created.createObjectStore(store);
    },
    // A later version, in another tab, waits to upgrade it.
    blocking() {
      database.close();
    },
  });
  return database;
}

/** No method fails: without storage, nothing is found and nothing is kept. */
export class Archive {
  private readonly database = open().catch(warnUnsaved);

  /** The latest first. */
  async chats(): Promise<SavedChat[]> {
    const chats = await this.read((database) => database.getAll("chats"));
    return chats.sort((a, b) => b.updated - a.updated);
  }

  turns(chat: number): Promise<Turn[]> {
    return this.read(async (database) => {
      const questions = await database.getAll("questions", turnsOf(chat));
      const answers = await database.getAll("answers", turnsOf(chat));
      const answerOf = new Map(answers.map((answer) => [answer.turn, answer]));
      return questions.map((turn) => ({ ...turn, answer: answerOf.get(turn.id) }));
    });
  }

  draftImages(): Promise<Attachment[]> {
    return this.read(async (database) => (await database.get("draft", "images")) ?? []);
  }

  saveDraftImages(images: Attachment[]): Promise<void> {
    return this.write((all) => [all.objectStore("draft").put(images, "images")]);
  }

  saveQuestion(chat: SavedChat, { id, question, images }: Turn): Promise<void> {
    return this.write((all) => [
      all.objectStore("chats").put(chat, chat.id),
      all.objectStore("questions").put({ id, question, images }, [chat.id, id]),
    ]);
  }

  saveAnswer(chat: number, turn: number, answer: Answer): Promise<void> {
    return this.write((all) => [all.objectStore("answers").put({ ...answer, turn }, [chat, turn])]);
  }

  deleteQuestion(chat: number, turn: number): Promise<void> {
    return this.write((all) => [all.objectStore("questions").delete([chat, turn])]);
  }

  deleteChat(chat: number): Promise<void> {
    return this.write((all) => [
      all.objectStore("chats").delete(chat),
      all.objectStore("questions").delete(turnsOf(chat)),
      all.objectStore("answers").delete(turnsOf(chat)),
    ]);
  }

  private async read<Item>(work: (database: IDBPDatabase<Schema>) => Promise<Item[]>): Promise<Item[]> {
    const database = await this.database;
    return (database && (await work(database).catch(warnUnsaved))) ?? [];
  }

  private async write(work: (transaction: Transaction) => Promise<unknown>[]): Promise<void> {
    try {
      const transaction = (await this.database)?.transaction(STORES, "readwrite");
      if (!transaction) return;
      const requests = work(transaction);
      // Or it would wait for its requests' events, which a page that is closing never gets.
      transaction.commit();
      await Promise.all([...requests, transaction.done]);
    } catch (error) {
      warnUnsaved(error);
    }
  }
}
