// The audit trail, newest first, and a check of its hash chain.

import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { link } from "../core/route.js";
import { Trail } from "../core/trail.js";
import { button, heading, notice } from "../parts/basics.js";
import { entryTable } from "../parts/entries.js";

const PAGE_ENTRIES = 50;
const VERIFY_TIMEOUT_MS = 600_000;
const FILTERS = { grant: "Grant", actor: "Token or agent", kind: "Event, such as revoked" };

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function auditView(context) {
  const { api, route, overview, signal } = context;
  const { grant, actor } = route.query;
  // The table shows `review_due` as "Review due", and either may be typed.
  const kind = route.query.kind?.toLowerCase().replaceAll(" ", "_");
  const read = (after) => api.read("audit", { grant, actor, kind, after }, signal);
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
    const typed = [...new FormData(event.currentTarget)].map(([name, text]) => [name, text.trim()]);
    location.assign(link("audit", "", Object.fromEntries(typed)));
  }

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
    refresh: async () => overview.fleet && trail.refresh(overview.fleet.revision),
    render: () => [
      heading("Audit trail", button("Verify the chain", verify)),
      h("div.verification", { role: "status" }, verification?.()),
      h(
        "form.filters",
        { onsubmit: applyFilters },
        Object.entries(FILTERS).map(field),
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
