// One request for approval, and the decisions that can be made about it.

import { h } from "../core/dom.js";
import { words } from "../core/format.js";
import { mayDecide, mayReassign, mayWithdraw } from "../core/roles.js";
import { link } from "../core/route.js";
import { actionDetails, isLong } from "./action.js";
import { badge, button, facts, fromNow, grantLink, notice } from "./basics.js";
import { WriteDialog } from "./dialog.js";

const STATES = {
  pending: ["warn", "It is waiting for a decision."],
  approved: ["good", "The agent may run it once, exactly as shown."],
  rejected: ["bad", "The agent may not run it in this version of its plan."],
  expired: ["quiet", "It was not decided, or not claimed, in time."],
  void: ["quiet", "It was cancelled before it ran."],
  unknown: ["warn", "It was claimed, with no outcome yet. It may be running, or may have run."],
  succeeded: ["good", "It ran."],
  failed: ["bad", "It ran, and failed."],
};
const DECISION_STYLES = { approve: "primary", reject: "danger", withdraw: "danger" };

/** @param {import("../shell.js").Context} context */
export function approvalCard(context, approval, { isListed = false, isSettled = false } = {}) {
  const { id, state, action, grant } = approval;
  const [tone] = STATES[state];
  return h(
    "article.card.approval",
    { key: id, "data-steady": isListed, "data-settled": isSettled },
    h(
      "header",
      h("h2", h("a.name", { href: link("approvals", id) }, action.tool)),
      badge(tone, state === "unknown" ? "outcome_unknown" : state),
      state === "pending" && approval.escalated && badge("bad", "escalated"),
      state === "pending" && approval.holds_tokens && badge("quiet", "tokens_held"),
      h("p.hint", "asked by ", grantLink(grant), " ", fromNow(approval.requested_at)),
    ),
    isListed && isLong(action)
      ? h("p", h("a", { href: link("approvals", id) }, "Read this long action in full"))
      : actionDetails(action),
    circumstances(approval),
    state === "pending" && !approval.isGone ? decisions(context, approval) : fate(context, approval),
  );
}

function circumstances(approval) {
  const { state, action, approver, backup, decided_by, repeat_of } = approval;
  const isPending = state === "pending";
  return facts([
    ["Decided by", decided_by && [decided_by, ", ", fromNow(approval.decided_at)]],
    ["Withdrawn by", approval.withdrawn_by],
    ["Reason", approval.reason],
    ["Claim", state === "approved" && fromNow(approval.claim_by)],
    ["Claimed", fromNow(approval.claimed_at)],
    ["Outcome", approval.detail],
    ["Void because", approval.void_because && words(approval.void_because)],
    ["Repeats", repeat_of && h("a", { href: link("approvals", repeat_of) }, "an earlier request")],
    ["Policy", approval.why],
    ["Owner", approval.owner],
    ["Assigned to", isPending ? (approver ?? "any approver") : approver],
    ["Backup", backup],
    ["Escalates", isPending && !approval.escalated && fromNow(approval.escalates_at)],
    ["Expires", isPending && fromNow(approval.deadline)],
    ["Call", action.call_id],
    ["Plan version", action.plan_version],
  ]);
}

function decisions(context, approval) {
  const { identity } = context;
  const subject = `${approval.action.tool} for ${approval.grant}`;
  const offer = (verb, style) =>
    button(words(verb), () => decide(context, approval, verb), style, subject);
  const deciders = approval.approver ? `${approval.approver} or an admin` : "approvers and admins";
  return h(
    "footer.buttons",
    !mayDecide(identity, approval) && h("p.hint", `Only ${deciders} can decide.`),
    mayReassign(identity, approval) &&
      button("Reassign", () => reassign(context, approval), "plain", subject),
    mayDecide(identity, approval) && [offer("reject", "risky"), offer("approve", "primary")],
  );
}

// Withdraw is at the far end from Approve, so that a press that comes too late lands on nothing.
function fate(context, approval) {
  const { state, action, grant, isGone } = approval;
  const withdraw = () => decide(context, approval, "withdraw");
  const isOffered = state === "approved" && !isGone && mayWithdraw(context.identity, approval);
  return h(
    "footer.fate",
    isOffered && button("Withdraw", withdraw, "risky", `${action.tool} for ${grant}`),
    h("p", isGone ? "It is no longer kept." : STATES[state][1]),
  );
}

function decide(context, { id, action, grant }, verb) {
  new WriteDialog(context, {
    title: `${words(verb)} ${action.tool}`,
    body: () => [h("p", "Asked by ", h("strong", grant), "."), actionDetails(action)],
    verb: words(verb),
    style: DECISION_STYLES[verb],
    reasonHint: "the agent can read it",
    path: `approvals/${id}/${verb}`,
    outcome: ({ state }) => {
      const [tone, meaning] = STATES[state];
      return h("div", { role: "status" }, notice(tone, h("strong", `${words(state)}. `), meaning));
    },
  });
}

function reassign(context, { id, action }) {
  const field = { name: "to", required: true, autofocus: true, autocapitalize: "off" };
  new WriteDialog(context, {
    title: `Reassign ${action.tool}`,
    body: () => h("label.field", "To (an approver's or admin's token, by name)", h("input", field)),
    verb: "Reassign",
    style: "primary",
    reasonHint: "kept in the audit trail",
    path: `approvals/${id}/reassign`,
    outcome: ({ approver }) =>
      h("div", { role: "status" }, notice("good", `It is now assigned to ${approver}.`)),
  });
}
