// The audit trail, newest first, and a check of its hash chain.

import { h } from "../core/dom.js";
import { count, dateTime } from "../core/format.js";
import { link } from "../core/route.js";
import { Trail } from "../core/trail.js";
import { button, heading, notice } from "../parts/basics.js";
import { entryTable } from "../parts/entries.js";

const PAGE_ENTRIES = 50;
const VERIFY_TIMEOUT_MS = 600_000;
const FILTERS = { grant: "Grant", actor: "Token or agent", kind: "Event" };
const TIMES = { since: "From", until: "Until" };

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function auditView(context) {
  const { api, route, summary, signal } = context;
  const { grant, actor, kind, since, until } = route.query;
  const read = (span) => api.read("audit", { grant, actor, kind, since, until, ...span }, signal);
  const trail = new Trail(read, PAGE_ENTRIES);
  let verification = null;
  let isVerifying = false;

  function report(draw) {
    verification = draw;
    context.redraw();
  }

  async function verify() {
    if (isVerifying) return;
    isVerifying = true;
    report(() => notice("quiet", "Checking every entry…"));
    try {
      const result = await api.read("audit/verify", {}, signal, VERIFY_TIMEOUT_MS);
      report(() => verdict(result));
    } catch (problem) {
      report(() => notice("warn", "The check did not finish. ", problem.message));
    }
    isVerifying = false;
  }

  function applyFilters(event) {
    event.preventDefault();
    const typed = [...new FormData(event.currentTarget)].map(([name, text]) => [
      name,
      // The field is in local time, and the address must mean the same to everyone.
      name in TIMES && text ? new Date(text).toISOString() : text.trim(),
    ]);
    location.assign(link("audit", "", Object.fromEntries(typed)));
  }

  const timeField = ([name, label]) => {
    const time = Date.parse(route.query[name]);
    const value = Number.isFinite(time) && dateTime(time).replace(" ", "T");
    return h("label", label, h("input", { name, type: "datetime-local", step: 1, value }));
  };
  const field = ([name, label]) =>
    h("input", {
      name,
      type: "search",
      "aria-label": label,
      placeholder: label,
      autocapitalize: "off",
      value: route.query[name],
    });
  return {
    refresh: () => trail.refresh(until ? null : summary.fleet?.revision),
    render: () => [
      heading("Audit trail", button("Verify the chain", verify)),
      h("div.verification", { role: "status" }, verification?.()),
      h(
        "form.filters",
        { onsubmit: applyFilters },
        Object.entries(FILTERS).map(field),
        Object.entries(TIMES).map(timeField),
        h("button", "Filter"),
      ),
      entryTable(context, trail),
    ],
  };
}

function verdict({ valid, entries, hash, problem }) {
  if (!valid) return notice("bad", h("strong", "The chain is broken: "), problem);
  const extent = `${count(entries)} entries, ending in `;
  return notice("good", h("strong", "The chain is sound: "), extent, h("code", hash));
}
