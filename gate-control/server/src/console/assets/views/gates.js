// The gates and their leases, with any in trouble first.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { badge, button, empty, grantLink, heading, loading, meter, table, tiles } from "../parts/basics.js";

const PAGE_GATES = 100;
// In the order of listing.
const STATES = {
  silent: ["bad", "its lease has run out, so it denies everything"],
  struck_off: ["bad", "it gets no lease until it enrols again"],
  syncing: ["warn", "it denies everything until it has caught up"],
  live: ["good", null],
  lost: ["quiet", "writes no longer wait for it"],
};
const COLUMNS = {
  Gate: "lead",
  State: "state",
  "Lease renewed": "lease",
  Link: "link",
  Revision: "number",
  "Tokens borrowed": "number",
};

export function isTroubled({ state }) {
  return state !== "live" && state !== "lost";
}

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function gatesView({ overview, redraw }) {
  let listed = PAGE_GATES;

  function showMore() {
    listed += PAGE_GATES;
    redraw();
  }

  function content({ gates, fleet }) {
    if (!gates || !fleet) return loading("Loading gates…");
    if (!gates.length) {
      const names = [h("code", "HALTGATE_URL"), " and ", h("code", "HALTGATE_TOKEN")];
      return empty("No gates", "Start an engine with ", names, " set, and its gate appears here.");
    }
    const rank = (gate) => Object.keys(STATES).indexOf(gate.state);
    const first = gates.toSorted((one, other) => rank(one) - rank(other)).slice(0, listed);
    const rows = first.map((gate) => row(gate, fleet.lease_ms));
    const troubled = gates.filter(isTroubled).length;
    return [
      tiles([
        ["Live", count(gates.filter((gate) => gate.state === "live").length)],
        ["In trouble", count(troubled), troubled > 0 && "bad"],
        ["Lease", duration(fleet.lease_ms)],
        ["Revision", count(fleet.revision)],
      ]),
      h("div.card", table("Gates", COLUMNS, rows)),
      gates.length > listed && button("Show more", showMore, "more"),
      observations(first),
    ];
  }

  return { render: () => [heading("Gates"), content(overview)] };
}

function observations(gates) {
  const rows = gates.flatMap(({ id, gate, would_refuse }) =>
    would_refuse.map(({ reason, grant, model, requests }) => ({
      key: [id, reason, grant, model].join(" "),
      cells: [grant ? grantLink(grant) : "unknown", badge("warn", reason), model ?? "–", gate, count(requests)],
    })),
  );
  const columns = { Grant: "lead", Reason: "state", Model: "link", Gate: "link", Requests: "number" };
  return (
    rows.length > 0 && [
      h("h2", "What observers would have refused"),
      h("div.card", table("Observations", columns, rows.slice(0, PAGE_GATES))),
    ]
  );
}

function row({ gate, id, state, connected, revision, lease_age_ms, lent, token, observes }, leaseMs) {
  const [tone, meaning] = observes ? ["warn", "it only observes, and enforces nothing"] : (STATES[state] ?? ["quiet", null]);
  return {
    key: id,
    cells: [
      [h("span.name", gate), h("div.hint.clipped", token ? `${id}, token ${token}` : id)],
      [badge(tone, state), meaning && h("div.hint", meaning)],
      lease_age_ms === null
        ? "–"
        : [`${duration(lease_age_ms)} ago`, meter(1 - lease_age_ms / leaseMs, tone)],
      connected ? "connected" : "not connected",
      revision === null ? "–" : count(revision),
      count(lent),
    ],
  };
}
