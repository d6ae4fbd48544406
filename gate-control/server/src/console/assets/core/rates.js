// Tokens a second, from successive readings of what each grant has spent.

// Gates report with each heartbeat, so a shorter span would mostly show their timing.
const SPAN_MS = 5000;
const SHORTEST_SPAN_MS = 700;
const FORGET_MS = 30_000;

export class Rates {
  /** @type {Map<string, {at: number, spent: number}[]>} */
  #readings = new Map();

  /** @param {{id: string, spent: number}[]} grants Just read. */
  note(grants) {
    const at = performance.now();
    for (const [id, readings] of this.#readings) {
      if (at - readings.at(-1).at > FORGET_MS) this.#readings.delete(id);
    }
    for (const { id, spent } of grants) {
      const readings = [...(this.#readings.get(id) ?? []), { at, spent }];
      while (readings.length > 2 && at - readings[1].at >= SPAN_MS) readings.shift();
      this.#readings.set(id, readings);
    }
  }

  /** @returns {?number} Null until there are two readings. */
  of({ id }) {
    const readings = this.#readings.get(id);
    if (!readings) return null;
    const [first, last] = [readings[0], readings.at(-1)];
    if (last.at - first.at < SHORTEST_SPAN_MS) return null;
    return (Math.max(0, last.spent - first.spent) * 1000) / (last.at - first.at);
  }
}
