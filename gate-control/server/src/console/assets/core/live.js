// Keeps the page current, and notices when it is not.

import { Problem } from "./api.js";

// Under load the log never rests, so refreshes are spaced.
const SPACING_MS = 400;
// Usage and leases move without an entry in the log, so a wait for one is short.
const LOG_WAIT_MS = 600;
const RETRY_MS = 1000;
const HIDDEN_PERIOD_MS = 15_000;
const OVERDUE_MS = 5000;

/**
 * Calls `refresh` when the log grows, and at least every second, until `signal` is aborted.
 * @param {import("./api.js").Api} api
 * @param {() => Promise<number>} refresh Resolves to the revision that it saw.
 * @param {(problem: ?Problem) => void} report
 * @param {AbortSignal} signal
 */
export async function follow(api, refresh, report, signal) {
  const overdue = new Problem("unreachable", "The control plane is slow to answer.");
  let revision = null;
  while (!signal.aborted) {
    const alarm = setTimeout(report, OVERDUE_MS, overdue);
    try {
      // A hidden tab holds no connection, since all tabs share a few.
      if (revision !== null && !document.hidden) {
        await api.read("audit", { after: revision, wait_ms: LOG_WAIT_MS }, signal);
      }
      revision = await refresh();
      report(null);
    } catch (problem) {
      revision = null;
      report(problem);
    }
    clearTimeout(alarm);
    await rest(document.hidden ? HIDDEN_PERIOD_MS : revision === null ? RETRY_MS : SPACING_MS);
  }
}

/** Waits, but not past the moment when the tab is shown or hidden. */
export function rest(ms) {
  return new Promise((resolve) => {
    const signal = AbortSignal.timeout(ms);
    signal.addEventListener("abort", resolve);
    document.addEventListener("visibilitychange", resolve, { signal });
  });
}

/** Runs `task` one at a time. Any number of calls during a run cause one more. */
export function coalesce(task) {
  let isRunning = false;
  let isWanted = false;
  return async () => {
    isWanted = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isWanted) {
        isWanted = false;
        await task();
      }
    } finally {
      isRunning = false;
    }
  };
}
