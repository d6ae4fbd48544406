// How one grant is shown, in a row and on its own page.

import { h } from "../core/dom.js";
import { compact, relative, words } from "../core/format.js";
import { mayLoosen, mayOperate } from "../core/roles.js";
import { link } from "../core/route.js";
import { badge, button, grantLink, meter } from "./basics.js";
import { CHANGES, askToChange } from "./change-dialog.js";
import { askAboutGrant } from "./stop-dialog.js";

export const STATES = {
  active: { tone: "good" },
  throttled: { tone: "warn", why: "at its rate" },
  exhausted: { tone: "bad", why: "out of budget" },
  unattended: { tone: "warn", why: "until its key checks in" },
  paused: { tone: "warn", why: "until resumed" },
  awaiting_approval: { tone: "warn" },
  review_due: { tone: "warn", why: "until renewed" },
  quarantined: { tone: "warn", why: "restored from a backup" },
  expired: { tone: "bad", why: "unless extended" },
  revoked: { tone: "bad", isFinal: true },
  completed: { tone: "quiet", isFinal: true },
  archived: { tone: "quiet", isFinal: true },
  erased: { tone: "quiet", isFinal: true },
};
const RUNNING = ["active", "throttled", "exhausted"];

export function grantState(grant) {
  const reason = why(grant);
  return [
    badge(STATES[grant.state].tone, grant.state),
    reason && h("div.hint.clipped", { title: grant.state_detail }, reason),
  ];
}

function why({ name, state, state_from, state_cause }) {
  if (state_from === "*") return "with the whole fleet";
  if (state_from) return ["with ", grantLink(state_from)];
  if (state === "awaiting_approval") {
    return h("a", { href: link("approvals", "", { grant: name }) }, "see the request");
  }
  const by = state_cause?.by?.replace(/^token:/, "");
  return by ? `by ${by}, ${relative(state_cause.since)}` : STATES[state].why;
}

/** @param {(tokens: number) => string} format */
export function budget({ spent: ever, unaccounted, budget, per, period_used, warn_at }, format) {
  if (budget === null) return format(ever);
  const spent = period_used ?? ever;
  const used = budget === 0 ? 1 : (period_used ?? ever + unaccounted) / budget;
  const whole = ` of ${format(budget)}${per ? ` per ${per}` : ""}`;
  const tone = used >= 1 ? "bad" : 100 * used >= warn_at ? "warn" : "quiet";
  return [format(spent), h("span.hint", whole), meter(used, tone)];
}

/** @param {import("../core/rates.js").Rates} rates */
export function tokenRate(grant, rates) {
  // An average would trail on for some seconds after a stop.
  if (!RUNNING.includes(grant.state)) return h("span.hint", "–");
  const rate = rates.of(grant);
  if (!rate) return h("span.hint", rate === null ? "…" : "idle");
  return h("strong.rate", rate < 1 ? "<1" : compact(Math.round(rate)));
}

/** @param {boolean} offersBoth A second pause outdates a late resume, but a row has no room for it. */
export function grantActions(context, grant, offersBoth = false) {
  const { identity } = context;
  if (!mayOperate(identity) || STATES[grant.state].isFinal) return null;
  const offersResume = grant.pause_receipt !== null && mayLoosen(identity, grant);
  const offer = (action, style) =>
    button(words(action), () => askAboutGrant(context, action, grant), style, grant.name);
  return h(
    "div.buttons",
    (!offersResume || offersBoth) && offer("pause"),
    offersResume && offer("resume"),
    offer("revoke", "risky"),
  );
}

/** Buttons for those of these actions that suit the grant, and that this person may take. */
export function grantChanges(context, grant, actions = Object.keys(CHANGES)) {
  const may = (action) => (action === "edit" ? mayOperate : mayLoosen)(context.identity, grant);
  const offer = (action) =>
    button(CHANGES[action].label, () => askToChange(context, action, grant), null, grant.name);
  const offered = actions.filter((action) => may(action) && CHANGES[action].suits(grant));
  return offered.length > 0 && !STATES[grant.state].isFinal && h("div.buttons", offered.map(offer));
}
