// The audit trail, newest first. The API reads forwards, so this steps back a window at a time.

const WINDOW = 256;
// A filter that matches nothing must not read a year's log unasked.
const WINDOWS_AT_ONCE = 20;

export class Trail {
  /** @type {?any[]} Null until something is known. */
  entries = null;
  isScanning = true;
  #read;
  #step;
  #wanted;
  // `entries` holds every match in the revisions after #floor, up to #head.
  #floor = 0;
  #head = 0;
  #isPruned = false;

  /**
   * @param {(after: number) => Promise<any>} read Reads a page, with any filter.
   * @param {number} step How many entries to list at first, and how many more each time.
   */
  constructor(read, step) {
    this.#read = read;
    this.#step = this.#wanted = step;
  }

  get hasMore() {
    return this.#floor > 0 && !this.#isPruned;
  }

  /** The earliest revision that has been looked at. */
  get reach() {
    return this.#floor + 1;
  }

  /** Takes effect at the next refresh. */
  extend() {
    this.#wanted = this.entries.length + this.#step;
    this.isScanning = true;
  }

  /** @param {number} head The log's newest revision. */
  async refresh(head) {
    const isLost = head < this.#head || head - this.#head > WINDOW * WINDOWS_AT_ONCE;
    if (this.entries === null || isLost) {
      [this.entries, this.#floor, this.#head] = [null, head, head];
      [this.isScanning, this.#isPruned] = [true, false];
    } else if (head > this.#head) {
      this.entries = [...(await this.#between(this.#head, head)).entries, ...this.entries];
      this.#head = head;
    }
    if (this.isScanning) await this.#goBack();
    if (this.entries.length > this.#wanted) {
      this.#floor = this.entries[this.#wanted].revision;
      this.entries.length = this.#wanted;
      this.#isPruned = false;
    }
  }

  async #goBack() {
    for (let windows = 0; windows < WINDOWS_AT_ONCE && this.hasMore; windows += 1) {
      if (this.entries?.length >= this.#wanted) break;
      const floor = Math.max(0, this.#floor - WINDOW);
      const { entries, isPruned } = await this.#between(floor, this.#floor);
      this.entries = [...(this.entries ?? []), ...entries];
      [this.#floor, this.#isPruned] = [floor, isPruned];
    }
    this.entries ??= [];
    this.isScanning = false;
  }

  async #between(after, last) {
    const entries = [];
    let isPruned = false;
    while (after < last) {
      const page = await this.#read(after);
      entries.push(...page.entries.filter((entry) => entry.revision <= last));
      isPruned ||= page.pruned > 0;
      if (page.next >= page.head) break;
      after = page.next;
    }
    return { entries: entries.reverse(), isPruned };
  }
}
