// How one grant is shown, in a row and on its own page.

import { h } from "../core/dom.js";
import { compact, words } from "../core/format.js";
import { mayOperate } from "../core/roles.js";
import { link } from "../core/route.js";
import { badge, button, grantLink, meter } from "./basics.js";
import { askAboutGrant } from "./stop-dialog.js";

export const STATES = {
  active: { tone: "good" },
  throttled: { tone: "warn", why: "at its rate" },
  exhausted: { tone: "bad", why: "no budget left" },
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
// A pause would show instead of these.
const RUNNING = ["active", "throttled", "exhausted"];
const NEARLY_SPENT = 0.9;

export function grantState(grant) {
  const reason = why(grant);
  return [
    badge(STATES[grant.state].tone, grant.state),
    reason && h("div.hint.clipped", reason),
  ];
}

function why({ name, state, state_from }) {
  if (state_from === "*") return "with the whole fleet";
  if (state_from) return ["with ", grantLink(state_from)];
  if (state === "awaiting_approval") {
    return h("a", { href: link("approvals", "", { grant: name }) }, "see the request");
  }
  return STATES[state].why;
}

/** @param {(tokens: number) => string} format */
export function budget({ spent: ever, unaccounted, budget, per, period_used }, format) {
  if (budget === null) return format(ever);
  const spent = period_used ?? ever;
  const used = budget === 0 ? 1 : (period_used ?? ever + unaccounted) / budget;
  const whole = ` of ${format(budget)}${per ? ` per ${per}` : ""}`;
  const tone = used >= 1 ? "bad" : used >= NEARLY_SPENT ? "warn" : "quiet";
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

/** @param {boolean} offersAll Another state can hide a pause, and a row has no room for both. */
export function grantActions(context, grant, offersAll = false) {
  const { name, state, state_from } = grant;
  if (!mayOperate(context.identity) || STATES[state].isFinal) return null;
  const isOwnPause = state === "paused" && !state_from;
  const offer = (action, style) =>
    button(words(action), () => askAboutGrant(context, action, grant), style, name);
  return h(
    "div.buttons",
    !isOwnPause && offer("pause"),
    (isOwnPause || (offersAll && !RUNNING.includes(state))) && offer("resume"),
    offer("revoke", "risky"),
  );
}
