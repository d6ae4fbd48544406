// Entries of the audit trail, as a table.

import { h } from "../core/dom.js";
import { count, words } from "../core/format.js";
import { link } from "../core/route.js";
import { button, empty, grantLink, loading, more, table, timestamp } from "./basics.js";

// One entry of an import holds hundreds.
const LISTED_EVENTS = 3;
const COLUMNS = { Event: "lead", Time: "time", By: "actor", Reason: "reason", Entry: "number" };
// The fields of an event that tell a person something.
const TELLING = [
  "owner",
  "budget",
  "expires_at",
  "selector",
  "grants",
  "token",
  "role",
  "lease_ms",
  "version",
  "tool",
  "arguments",
  "to",
  "model",
  "used",
];

/** @param {import("../core/trail.js").Trail} trail */
export function entryTable(context, trail) {
  if (trail.isScanning && !trail.entries?.length) return loading("Reading the audit trail…");
  const showNewest = () => {
    trail.showNewest();
    context.refresh();
  };
  const unseen = trail.hasManyUnseen ? "many" : count(trail.unseen);
  const reach = trail.hasMore ? `None since entry ${count(trail.reach)}.` : "None in the trail.";
  return [
    // Its room is kept, so that the rows do not move when it appears.
    h("div.unseen", trail.unseen > 0 && button(`Show new entries (${unseen})`, showNewest)),
    trail.entries.length
      ? h("div.card", table("Audit trail", COLUMNS, trail.entries.map(row)))
      : empty("No entries match", reach),
    more(context, trail, "Look further back"),
    trail.isPruned && !trail.hasMore && h("p.hint", "Earlier entries are past their retention."),
  ];
}

function row({ revision, at, actor, reason, events, has_receipt }) {
  const aboutApproval = events.find((event) => event.approval);
  // Asking too often for a rejected action pauses the grant, in the same entry.
  const isOnlyApproval = aboutApproval && events.every((event) => event.approval);
  const hasReceipt = !isOnlyApproval && has_receipt;
  const unlisted = events.length - LISTED_EVENTS;
  return {
    key: revision,
    cells: [
      [
        events.slice(0, LISTED_EVENTS).map(describe),
        unlisted > 0 && h("div.hint", `and ${count(unlisted)} more`),
      ],
      timestamp(at),
      actor,
      reason ?? aboutApproval?.remark,
      hasReceipt ? h("a", { href: link("stops", revision) }, revision) : revision,
    ],
  };
}

function describe(event) {
  const subject = event.grant ? grantLink(event.name) : h("bdi", event.name ?? event.gate);
  const fields = { tool: event.action?.tool, ...event };
  const details = TELLING.filter((field) => (fields[field] ?? "") !== "").map((field) => {
    const value = typeof fields[field] === "number" ? count(fields[field]) : fields[field];
    return h("span.detail", h("span.hint", `${field.replace("_", " ")} `), h("bdi", value));
  });
  return h("div.event", h("strong", title(event)), " ", subject, details);
}

function title({ kind, approval, step, succeeded }) {
  if (!approval) return words(kind);
  const outcome = succeeded ? "succeeded" : "failed";
  const label = words(`${kind}: ${step === "finished" ? outcome : step}`);
  return h("a", { href: link("approvals", approval) }, label);
}
