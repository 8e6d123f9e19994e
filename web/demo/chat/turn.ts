// A question and its answer. The screen, the prompt and the archive are all made from these.

export interface Attachment {
  name: string;
  /** A `data:` URL, which the page, the package and the server all take. */
  url: string;
}

export interface Answer {
  text: string;
  thinking: string;
  /** A base model's continuation is not. */
  isMarkdown: boolean;
  /** The line under it: its speed, and why it ended. */
  stats: string;
  /** How many of the oldest turns its prompt left out. */
  leftOut: number;
  /** Why it did, if that is news. */
  notice: string;
}

export interface Turn {
  /** Ids rise with time. */
  id: number;
  question: string;
  images: Attachment[];
  /** Absent until the model has said something. */
  answer?: Answer;
}
