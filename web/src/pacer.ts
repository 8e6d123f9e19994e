// Even streaming. One wait for the GPU yields a burst of pieces, which are spread over the time until the next burst.

/** Pieces this close are always one burst, and timers are no finer. */
const MIN_GAP_MS = 4;
/** Pieces further apart are never one burst. It is about a frame, which a page may paint between two of them. */
const MAX_GAP_MS = 20;
/** More than one wait yields. It tells a fast and even stream from a burst. */
const MAX_BURST_PIECES = 16;

export class Pacer<Piece> {
  /** The newest burst's last pieces. */
  private readonly held: Piece[] = [];
  private burst = { start: 0, latest: -Infinity, pieces: 0 };
  /** The burst before it, and the time from its start to the newest one's. */
  private previous = { pieces: 0, period: 0 };
  private timer: ReturnType<typeof setTimeout> | undefined;

  constructor(private readonly show: (piece: Piece) => void) {}

  push(piece: Piece): void {
    const now = performance.now();
    if (this.startsBurst(now)) {
      // Messages arrive on time in a background tab, where timers do not, so no backlog outlives a burst.
      this.flush();
      this.previous = { pieces: this.burst.pieces, period: now - this.burst.start };
      this.burst = { start: now, latest: now, pieces: 0 };
    }
    this.burst.latest = now;
    this.burst.pieces++;
    this.held.push(piece);
    if (this.isBursty()) this.showDue();
    else this.flush();
  }

  /** Shows what is held, at once. */
  flush(): void {
    for (const piece of this.drop()) this.show(piece);
  }

  /** Returns what is held, without showing it. */
  drop(): Piece[] {
    clearTimeout(this.timer);
    return this.held.splice(0);
  }

  private meanGap(): number {
    return this.previous.pieces === 0 ? 0 : this.previous.period / this.previous.pieces;
  }

  private startsBurst(now: number): boolean {
    const longestGap = Math.min(Math.max(this.meanGap() / 2, MIN_GAP_MS), MAX_GAP_MS);
    return now - this.burst.latest > longestGap || this.burst.pieces === MAX_BURST_PIECES;
  }

  private isBursty(): boolean {
    return this.previous.pieces > 1 && this.meanGap() > MIN_GAP_MS;
  }

  private showDue(): void {
    clearTimeout(this.timer);
    const spacing = this.previous.period / Math.max(this.previous.pieces, this.burst.pieces);
    while (this.held.length > 0) {
      const shown = this.burst.pieces - this.held.length;
      const wait = this.burst.start + shown * spacing - performance.now();
      if (wait > 0) {
        this.timer = setTimeout(this.showDue.bind(this), Math.ceil(wait));
        return;
      }
      this.show(this.held.shift() as Piece);
    }
  }
}
