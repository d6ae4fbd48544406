// One request for approval, and the decisions that can be made about it.

import { h } from "../core/dom.js";
import { words } from "../core/format.js";
import { mayDecide, mayReassign, mayWithdraw } from "../core/roles.js";
import { link } from "../core/route.js";
import { actionDetails, isLong } from "./action.js";
import { badge, button, facts, fromNow, grantLink, notice } from "./basics.js";
import { causeLine, sentences } from "./cause.js";
import { WriteDialog, field } from "./dialog.js";
import { focusAfter } from "./queue-keys.js";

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
    { key: id, tabindex: -1, "data-steady": isListed, "data-settled": isSettled },
    h(
      "header",
      h("h2", h("a.name", { href: link("approvals", id) }, action.tool)),
      badge(tone, state === "unknown" ? "outcome_unknown" : state),
      state === "pending" && approval.escalated && badge("bad", "escalated"),
      state === "pending" && approval.holds_tokens && badge("quiet", "tokens_held"),
      approval.grant_hold && badge("warn", `grant_${approval.grant_hold.state}`),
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
    ["Cannot run now", sentences(approval.grant_hold?.detail)],
    ["Reassigned", causeLine(approval.reassignment)],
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
  const offer = (verb, style) => {
    const control = button(words(verb), () => decide(context, approval, verb), style, subject);
    control.setAttribute("aria-keyshortcuts", verb[0]);
    return control;
  };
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

function decide(context, approval, verb) {
  const { action, grant } = approval;
  ask(context, approval, verb, {
    style: DECISION_STYLES[verb],
    reasonHint: "the agent can read it",
    body: (now) => [h("p", "Asked by ", h("strong", grant), "."), actionDetails(action), held(now)],
    outcome: (answer) => h("div.stack", { role: "status" }, standing(answer), held(answer)),
  });
}

function reassign(context, approval) {
  const to = { name: "to", required: true, autofocus: true };
  ask(context, approval, "reassign", {
    style: "primary",
    reasonHint: "the new approver sees it",
    body: () => field("To", to, "an approver's or admin's token, by name"),
    outcome: ({ approver }) =>
      h("div", { role: "status" }, notice("good", `It is now assigned to ${approver}.`)),
  });
}

// The dialog follows the request, since a colleague or the clock may settle it first.
function ask(context, approval, verb, { body, ...question }) {
  const { id, state, action } = approval;
  let now = approval;
  new WriteDialog(context, {
    ...question,
    title: `${words(verb)} ${action.tool}`,
    body: () => body(now),
    verb: words(verb),
    path: `approvals/${id}/${verb}`,
    async follow({ signal }) {
      now = await context.api.read(`approvals/${id}`, {}, signal);
    },
    settled: () => now.state !== state && h("div", { role: "status" }, standing(now)),
    onClose: (answer) => focusAfter(id, Boolean(answer) || now.state !== state),
  });
}

function standing({ state, decided_by, withdrawn_by, reason }) {
  const [tone, meaning] = STATES[state];
  const who = withdrawn_by ? `Withdrawn by ${withdrawn_by}` : decided_by && `Decided by ${decided_by}`;
  const cause = who && h("span.line", who, reason ? [": ", h("q", reason)] : ".");
  return notice(tone, h("strong", `${words(state === "unknown" ? "claimed" : state)}. `), meaning, cause);
}

function held({ grant_hold }) {
  const title = h("strong", "It cannot run while its grant is held. ");
  return grant_hold && notice("warn", title, sentences(grant_hold.detail));
}
