// Changing a grant's limits and dates.

import { h } from "../core/dom.js";
import { count, dateTime, parseTokens } from "../core/format.js";
import { field } from "./dialog.js";
import { askForReceipt, grantPath } from "./stop-dialog.js";

const TIME_HINT = "a duration from now such as 7d, a date in UTC, or never";
const first = (name, required = true) => ({ name, required, autofocus: true });

/** Each action, with its button's label, whether a grant has any use for it, and its form. */
export const CHANGES = {
  "top-up": {
    label: "Top up",
    suits: ({ budget }) => budget !== null,
    body: ({ per }) => [
      h("p", per ? "The tokens are added for this period only." : "They are added to its budget."),
      field("Tokens to add", first("tokens"), "such as 50k"),
    ],
    fields: ({ tokens }) => ({ tokens: parseTokens("A top-up", tokens) }),
  },
  extend: {
    label: "Extend",
    suits: ({ expires_at }) => expires_at !== null,
    body: ({ expires_at }) => [
      h("p", `Its expiry is now ${dateTime(expires_at)}.`),
      field("New expiry", first("expires"), TIME_HINT),
    ],
  },
  renew: {
    label: "Renew",
    suits: ({ review_at }) => review_at !== null,
    body: () => [
      h("p", "Its review is done. Unless you give a time, the same interval starts again."),
      field("Next review", first("review", false), TIME_HINT),
    ],
    fields: ({ review }) => ({ review: review || null }),
  },
  release: {
    label: "Release",
    suits: ({ state, state_from }) => state === "quarantined" && !state_from,
    body: () => h("p", "It came from a backup. Check that it was not stopped after that was made."),
  },
  edit: {
    label: "Edit limits",
    verb: "Save",
    suits: () => true,
    body: (grant) => [
      h("p", "Each binds this grant and all below it. An empty field is no limit."),
      h("div.fields", Object.entries(LIMITS).map(limitField(grant))),
    ],
    fields: editedLimits,
  },
};

const LIMITS = {
  budget: ["Budget", "tokens"],
  per: ["Per", "day, week or month"],
  rate: ["Rate", "such as 60k/min"],
  burst: ["Burst", "tokens"],
  check_in: ["Check-in", "such as 30s"],
};

/** @param {keyof CHANGES} action */
export function askToChange(context, action, grant) {
  const { label, verb = label, body, fields = (typed) => typed } = CHANGES[action];
  askForReceipt(context, {
    title: `${label}${action === "edit" ? " of" : ""} ${grant.name}`,
    body: () => body(grant),
    verb,
    path: `${grantPath(grant)}/${action}`,
    fields: (typed) => fields(typed, grant),
  });
}

function shownLimit(grant, name) {
  return typeof grant[name] === "number" ? count(grant[name]) : (grant[name] ?? "");
}

function limitField(grant) {
  return ([name, [label, hint]], index) =>
    field(label, { name, value: shownLimit(grant, name), autofocus: index === 0 }, hint);
}

// Only what was changed is sent, so that a colleague's edit of another limit stays.
function editedLimits(typed, grant) {
  const body = {};
  for (const [name, [label]] of Object.entries(LIMITS)) {
    const text = typed[name];
    if (text === shownLimit(grant, name)) continue;
    if (name === "budget" && !text) body.unlimited = true;
    else if (name !== "budget" && name !== "burst") body[name] = text || "none";
    else if (text) body[name] = parseTokens(`The ${label.toLowerCase()}`, text);
    else if (typed.rate) throw new Error("A rate always has a burst. Give one, or remove the rate.");
  }
  // Or a burst that was never chosen would follow the new rate, and not the form.
  if (body.rate && typed.rate && typed.burst) body.burst = parseTokens("The burst", typed.burst);
  if (!Object.keys(body).length) throw new Error("No limit is different.");
  return body;
}
