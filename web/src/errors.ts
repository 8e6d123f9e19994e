/** What kind of thing went wrong. Later releases may add more. */
export type ErrorCode =
  /** The server has no such model or file. */
  | "not-found"
  /** The repository is gated or private. */
  | "unauthorized"
  /** The server does not let this page read it. */
  | "cors"
  /** The server does not answer range requests. */
  | "no-ranges"
  /** The server cannot be reached, or keeps failing. */
  | "network"
  /** A file is missing, damaged, or asks for something that halfbyte does not implement. */
  | "file"
  /** An argument cannot be served as given. The model stays usable. */
  | "request"
  /** The model does not fit. */
  | "memory"
  /** The backend is unavailable or has failed. */
  | "backend"
  /** The model was used after `dispose`. */
  | "disposed";

/** The message names the place, the cause and, where there is one, the fix. */
export class HalfbyteError extends Error {
  override readonly name = "HalfbyteError";

  constructor(
    readonly code: ErrorCode,
    message: string,
  ) {
    super(message);
  }
}
