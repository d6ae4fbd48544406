// The first items of a paged list, kept current.
//
// A page scans a bounded number of records, so a rare match can take many pages to find. Such a
// scan is repeated only now and then; in between, only the pages with a match are read again.

const CHEAP_SCAN_PAGES = 3;
const RESCAN_PERIOD_MS = 10_000;

export class Listing {
  /** @type {?any[]} Null until something is known. */
  items = null;
  hasMore = false;
  /** Whether `items` is still growing towards what was asked for. */
  isScanning = true;
  #readPage;
  #step;
  #wanted;
  #fruitful = [];
  #rescanAt = 0;

  /**
   * @param {(cursor: any, limit: number) => Promise<{items: {id: string}[], next: any}>} readPage
   * @param {number} step How many to list at first, and how many more each time.
   */
  constructor(readPage, step) {
    this.#readPage = readPage;
    this.#step = this.#wanted = step;
  }

  /** Takes effect at the next refresh. */
  extend() {
    this.#wanted += this.#step;
    this.isScanning = true;
  }

  /** @param {() => void} onProgress Called as a scan finds its first items. */
  async refresh(onProgress) {
    if (this.isScanning || performance.now() >= this.#rescanAt) return this.#scan(onProgress);
    const pages = await Promise.all(this.#fruitful.map((page) => this.#readPage(...page)));
    // Pages can come to overlap.
    const items = pages.flatMap((page) => page.items);
    this.items = [...new Map(items.map((item) => [item.id, item])).values()];
  }

  async #scan(onProgress) {
    const [wanted, items, fruitful] = [this.#wanted, [], []];
    let [cursor, pages] = [null, 0];
    do {
      const request = [cursor, wanted - items.length];
      const page = await this.#readPage(...request);
      items.push(...page.items);
      if (page.items.length) fruitful.push(request);
      [cursor, pages] = [page.next, pages + 1];
      if (this.isScanning && items.length > (this.items?.length ?? 0)) {
        this.items = [...items];
        onProgress();
      }
    } while (cursor !== null && items.length < wanted);
    this.items = items;
    this.hasMore = cursor !== null;
    this.isScanning = wanted !== this.#wanted;
    this.#fruitful = fruitful;
    this.#rescanAt = pages > CHEAP_SCAN_PAGES ? performance.now() + RESCAN_PERIOD_MS : 0;
  }
}
