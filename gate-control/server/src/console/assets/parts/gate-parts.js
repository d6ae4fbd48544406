// How gates are shown, and forgetting one that is lost.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { mayOperateFleet } from "../core/roles.js";
import { badge, button, fromNow, meter, table } from "./basics.js";
import { askForReceipt } from "./stop-dialog.js";

// In the order of listing. One that is in trouble keeps its place as it goes from silent to lost.
const TONES = { silent: "bad", struck_off: "bad", lost: "bad", syncing: "warn", live: "good" };
const COLUMNS = {
  Gate: "lead",
  State: "state",
  "Lease renewed": "lease",
  "Tokens borrowed": "number",
  Actions: "actions",
};

export function worstFirst(gates) {
  const rank = (gate) => ["bad", "warn", "good"].indexOf(tone(gate));
  return gates.toSorted((one, other) => rank(one) - rank(other));
}

/** @param {import("../shell.js").Context} context */
export function gateTable(context, gates) {
  const rows = gates.map((gate) => row(context, gate));
  return h("div.card", table("Gates", COLUMNS, rows));
}

function tone({ state, observes }) {
  return observes && state === "live" ? "warn" : (TONES[state] ?? "warn");
}

function row(context, gate) {
  const { gate: name, id, state, state_detail, state_since, lease_age_ms, token, observes } = gate;
  const link = gate.connected ? `at revision ${gate.revision ?? "–"}` : "not connected";
  const leaseLeft = 1 - lease_age_ms / (context.summary.fleet?.lease_ms ?? Infinity);
  const mayForget = state === "lost" && mayOperateFleet(context.identity);
  return {
    key: id,
    cells: [
      [
        h("span.name", name),
        h("div.hint.clipped", [id, token && `token ${token}`, link].filter(Boolean).join(", ")),
      ],
      [
        badge(tone(gate), observes && state === "live" ? "observing" : state),
        state !== "live" && h("span.hint", " ", fromNow(state_since)),
        state_detail && h("div.hint", state_detail),
      ],
      lease_age_ms === null ? "–" : [`${duration(lease_age_ms)} ago`, meter(leaseLeft, tone(gate))],
      count(gate.lent),
      mayForget && h("div.buttons", button("Forget", () => forget(context, gate), null, name)),
    ],
  };
}

function forget(context, { gate, id }) {
  askForReceipt(context, {
    title: `Forget ${gate}`,
    body: () => h("p", "Do this if its engine is gone. What it had borrowed stays unaccounted."),
    verb: "Forget",
    path: `gates/${id}/forget`,
  });
}
