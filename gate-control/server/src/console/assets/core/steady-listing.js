// A listing whose items stay in their places. One that leaves the list is still shown, as it now is.

import { isOnScreen } from "./anchor.js";

// Of those that have left. Older ones go once they are off the screen.
const KEPT = 20;

/**
 * @typedef {object} Terms
 * @property {(id: string) => Promise<any>} readOne
 * @property {(item: any) => string | number} rank Ascends in the listing's own order.
 * @property {"in-order" | "last" | "never"} [newcomers] Where an item goes that comes unasked.
 */

export class SteadyListing {
  #listing;
  #terms;
  /** @type {?{item: any, rank: string | number}[]} */
  #places = null;
  /** Those that have left, earliest first, and whether each has been read since. */
  #left = new Map();

  /**
   * @param {import("./listing.js").Listing} listing
   * @param {Terms} terms
   */
  constructor(listing, terms) {
    [this.#listing, this.#terms] = [listing, { newcomers: "in-order", ...terms }];
  }

  /** Null until something is known. One that can no longer be read has `isGone`. */
  get items() {
    return this.#places?.map(({ item }) => item) ?? null;
  }

  get hasMore() {
    return this.#listing.hasMore;
  }

  get isScanning() {
    return this.#listing.isScanning;
  }

  extend() {
    this.#listing.extend();
  }

  async refresh(onProgress) {
    const newcomers = this.isScanning ? "in-order" : this.#terms.newcomers;
    await this.#listing.refresh(() => {
      this.#merge(newcomers);
      onProgress();
    });
    this.#merge(newcomers);
    const isDue = ({ item: { id, isGone } }) =>
      this.#left.has(id) && !isGone && (!this.#left.get(id) || isOnScreen(id));
    await Promise.all(this.#places.filter(isDue).map((place) => this.#readAgain(place)));
  }

  #merge(newcomers) {
    const unplaced = new Map(this.#listing.items.map((item) => [item.id, item]));
    const dropped = new Set();
    for (const place of (this.#places ??= [])) {
      const { id } = place.item;
      place.item = unplaced.get(id) ?? place.item;
      if (unplaced.delete(id)) this.#left.delete(id);
      else if (!this.#left.has(id)) this.#left.set(id, false);
    }
    for (const id of [...this.#left.keys()].slice(0, -KEPT)) {
      if (!isOnScreen(id) && this.#left.delete(id)) dropped.add(id);
    }
    const added = newcomers === "never" ? [] : [...unplaced.values()];
    this.#places = [
      ...this.#places.filter(({ item }) => !dropped.has(item.id)),
      ...added.map((item) => ({ item, rank: this.#terms.rank(item) })),
    ];
    if (newcomers === "in-order") this.#places.sort((a, b) => (a.rank > b.rank) - (a.rank < b.rank));
  }

  async #readAgain(place) {
    try {
      place.item = await this.#terms.readOne(place.item.id);
    } catch (problem) {
      if (problem.code !== "not_found") throw problem;
      place.item = { ...place.item, isGone: true };
    }
    this.#left.set(place.item.id, true);
  }
}
