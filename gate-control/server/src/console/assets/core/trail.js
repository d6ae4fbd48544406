// The audit trail, newest first. What is being read stays: once a page is full, new entries wait.

// A filter that matches nothing must not read a year's log unasked.
const REQUESTS_AT_ONCE = 20;
const PAST_THE_HEAD = Number.MAX_SAFE_INTEGER;

export class Trail {
  isScanning = true;
  /** How many newer entries wait to be shown. It stops counting at a page. */
  unseen = 0;
  /** Whether it has been read back to entries that are past their retention. */
  isPruned = false;
  #read;
  #step;
  #wanted;
  /** @type {?any[]} Every match from the revision `#before` up to where it began. */
  #found = null;
  #before = PAST_THE_HEAD;
  /** Entries up to this revision are found, or counted as unseen. */
  #head = 0;
  #isOutdated = false;

  /**
   * @param {(span: {before: number} | {after: number}) => Promise<any>} read A page, with any filter.
   * @param {number} step How many entries to list at first, and how many more each time.
   */
  constructor(read, step) {
    this.#read = read;
    this.#step = this.#wanted = step;
  }

  /** Null until something is known. */
  get entries() {
    return this.#found?.slice(0, this.#wanted) ?? null;
  }

  get hasMore() {
    return this.#before > 0 || this.#found.length > this.#wanted;
  }

  /** The earliest revision that has been looked at. */
  get reach() {
    return this.#before;
  }

  get hasManyUnseen() {
    return this.unseen >= this.#step;
  }

  /** This and the next take effect at the next refresh. */
  extend() {
    this.#wanted = this.entries.length + this.#step;
    this.isScanning = true;
  }

  showNewest() {
    this.#isOutdated = true;
  }

  /** @param {?number} head The log's newest revision, unless new entries are not wanted. */
  async refresh(head) {
    if (!this.#found || this.#isOutdated) await this.#begin();
    else if (head > this.#head && !this.hasManyUnseen) await this.#goForward();
    if (this.isScanning) await this.#goBack();
  }

  async #begin() {
    const { entries, next, head, isPruned } = await this.#scan(PAST_THE_HEAD, this.#step);
    [this.#found, this.#before, this.#head, this.isPruned] = [entries, next, head, isPruned];
    [this.#wanted, this.unseen, this.#isOutdated, this.isScanning] = [this.#step, 0, false, false];
  }

  async #goForward() {
    for (let requests = 0; requests < REQUESTS_AT_ONCE && !this.hasManyUnseen; requests += 1) {
      const { entries, next, head } = await this.#read({ after: this.#head });
      const hasRoom = !this.unseen && this.#found.length + entries.length <= this.#step;
      if (hasRoom) this.#found = [...entries.reverse(), ...this.#found];
      else this.unseen += entries.length;
      this.#head = next;
      if (next >= head) break;
    }
  }

  async #goBack() {
    const missing = this.#wanted - this.#found.length;
    if (missing > 0 && this.#before > 0) {
      const { entries, next, isPruned } = await this.#scan(this.#before, missing);
      [this.#found, this.#before, this.isPruned] = [[...this.#found, ...entries], next, isPruned];
    }
    this.isScanning = false;
  }

  async #scan(before, enough) {
    const found = { entries: [], next: before, head: null, isPruned: false };
    for (let requests = 0; requests < REQUESTS_AT_ONCE; requests += 1) {
      const page = await this.#read({ before: found.next });
      found.entries.push(...page.entries);
      [found.next, found.isPruned] = [page.next, page.pruned > 0];
      found.head ??= page.head;
      if (found.next === 0 || found.entries.length >= enough) break;
    }
    return found;
  }
}
