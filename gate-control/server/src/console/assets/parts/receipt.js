// What a write achieved, gate by gate.

import { h } from "../core/dom.js";
import { count, latency, plural } from "../core/format.js";
import { link } from "../core/route.js";
import { badge, facts, notice, table, timestamp } from "./basics.js";
import { sentences } from "./cause.js";

const LISTED_GATES = 50;
const LISTED_GRANTS = 100;
// The worst first.
export const OUTCOME_TONES = { pending: "bad", observing: "bad", fenced: "warn", confirmed: "good" };
const ACTION_GROUPS = {
  under_way: ["Under way", "A stop cannot interrupt a tool, so these may still finish."],
  cancelled: ["Cancelled", "These will never run."],
  done: ["Done", "These had already run."],
};

/** The worst of its gates' outcomes, and the longest that any took, or null. */
export function summarize({ complete, gates }) {
  const isFenced = gates.some((gate) => gate.outcome === "fenced");
  const times = gates.map((gate) => gate.latency_us).filter((us) => us !== null);
  return {
    outcome: !complete ? "pending" : isFenced ? "fenced" : "confirmed",
    us: complete && times.length ? Math.max(...times) : null,
  };
}

export function receiptDetails(receipt) {
  const { id, grants, grants_affected, actions } = receipt;
  return h(
    "section.stack",
    { "aria-label": "Receipt" },
    h("div.stack", { role: "status" }, holds(receipt), verdict(receipt), lostGates(receipt)),
    facts([
      ["Receipt", h("a", { href: link("stops", id) }, id)],
      ["By", receipt.actor],
      ["At", timestamp(receipt.at)],
      ["Reason", receipt.reason],
      ["Model", receipt.model],
      ["Tokens spent", grants_affected > 0 && count(receipt.tokens_spent)],
    ]),
    receipt.gates.length > 0 && gateOutcomes(receipt.gates),
    receipt.requests.length > 0 && cutRequests(receipt.requests),
    grants_affected > 0 &&
      h("div", h("h3", plural(grants_affected, "grant")), grantNames(grants, grants_affected)),
    actions && Object.keys(ACTION_GROUPS).map((group) => actionGroup(group, actions[group])),
    receipt.notice && h("p.hint", receipt.notice),
  );
}

export function grantNames(names, total) {
  const listed = names.slice(0, LISTED_GRANTS);
  return (
    listed.length > 0 &&
    h(
      "ul.names",
      listed.map((name) => h("li", name)),
      total > listed.length && h("li.hint", `and ${count(total - listed.length)} more`),
    )
  );
}

function holds({ still_held }) {
  const line = ({ detail }) => h("span.line", sentences(detail));
  return still_held.length > 0 && notice("warn", h("strong", "Still held."), still_held.map(line));
}

function lostGates({ gates_lost, lost_gates }) {
  const unnamed = gates_lost - lost_gates.length;
  const names = lost_gates.join(", ") + (unnamed > 0 ? ` and ${count(unnamed)} more` : "");
  const title = h("strong", `${plural(gates_lost, "gate")} lost: `);
  return gates_lost > 0 && notice("warn", title, `${names}. A lost gate denies everything.`);
}

function cutRequests(requests) {
  const item = ({ request_id, grant, model, gate }) =>
    h("li", request_id ?? "no id", h("span.hint", ` ${grant}, ${model ?? "any model"}, on ${gate}`));
  return h("div", h("h3", "Requests cut"), h("ul.names", requests.map(item)));
}

function verdict(receipt) {
  const { outcome, us } = summarize(receipt);
  const total = receipt.gates.length + receipt.gates_unlisted;
  const those = (wanted) => {
    const matching = receipt.gates.filter((gate) => gate.outcome === wanted);
    const unlisted = wanted === "confirmed" ? receipt.gates_unlisted : 0;
    return `${count(matching.length + unlisted)} of ${plural(total, "gate")}`;
  };
  // Green would say that all is well.
  const hasCatch = receipt.still_held.length > 0 || receipt.gates_lost > 0 || !total;
  const tone = outcome === "confirmed" && hasCatch ? "quiet" : OUTCOME_TONES[outcome];
  const say = (title, text) => notice(tone, h("strong", title), " ", text);
  if (outcome === "pending" && receipt.observers > 0) {
    const who = `${plural(receipt.observers, "gate")} only observing.`;
    return say("Committed, but not enforced everywhere.", who);
  }
  if (outcome === "pending") {
    const who = total ? those("pending") : "Some gates";
    return say("Committed, but not complete.", `${who} may not have it until a lease has passed.`);
  }
  const title = us === null ? "Complete." : `Complete in ${latency(us)}.`;
  if (receipt.gates_unknown) {
    const cause = "The control plane stopped before it recorded each gate.";
    return say(title, `${cause} Every lease from before this write has run out.`);
  }
  if (outcome === "fenced") {
    const meaning = "A fenced gate has applied it, or denies everything.";
    return say(title, `${those("fenced")} did not answer within a lease. ${meaning}`);
  }
  if (total) return say(title, `${those("confirmed")} confirmed.`);
  return say(title, receipt.gates_lost > 0 ? "No gate was live." : "No gate was enrolled.");
}

function gateOutcomes(gates) {
  const rank = (gate) => Object.keys(OUTCOME_TONES).indexOf(gate.outcome);
  const worstFirst = (one, other) => rank(one) - rank(other) || other.latency_us - one.latency_us;
  const row = ({ id, gate, outcome, latency_us, cut, open }) => ({
    key: id,
    cells: [
      h("span.name", gate),
      badge(OUTCOME_TONES[outcome], outcome),
      latency_us === null ? "–" : latency(latency_us),
      cut === null ? "–" : count(cut),
      open === null ? "–" : count(open),
    ],
  });
  const columns = {
    Gate: "lead",
    Outcome: "state",
    Took: "number",
    "Requests cut": "number",
    "Still open": "number",
  };
  return [
    table("Gate outcomes", columns, gates.toSorted(worstFirst).slice(0, LISTED_GATES).map(row)),
    gates.length > LISTED_GATES &&
      h("p.hint", `The slowest ${LISTED_GATES} of ${plural(gates.length, "gate")}.`),
  ];
}

function actionGroup(group, { count: total, actions }) {
  const [title, meaning] = ACTION_GROUPS[group];
  const item = ({ id, tool, grant }) =>
    h("li", h("a", { href: link("approvals", id) }, tool), h("span.hint", ` ${grant}`));
  return (
    total > 0 &&
    h(
      "div",
      h("h3", `${title}: ${plural(total, "action")} `, h("span.hint", meaning)),
      h("ul.names", actions.map(item)),
    )
  );
}
