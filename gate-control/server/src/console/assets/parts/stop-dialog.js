// Pausing, resuming and revoking: a preview, then the receipt.
//
// Nothing stands between an operator and a stop. It does not wait for its preview, and names no
// version. A resumption ends only the pause that was on screen, whatever else has changed since.

import { h } from "../core/dom.js";
import { plural, words } from "../core/format.js";
import { notice } from "./basics.js";
import { WriteDialog, field } from "./dialog.js";
import { grantNames, receiptDetails } from "./receipt.js";

// Past this, the receipt is shown incomplete and followed.
const WAIT_MS = 1000;
const GRANT_EFFECTS = {
  pause: "Its requests are held, running ones and new ones, until it is resumed.",
  resume: "Its own pause ends. Held requests go on, unless something else holds them.",
  revoke: "Running requests end, and its key never works again. This cannot be undone.",
};
const FLEET_EFFECTS = {
  pause: "Every gate holds every request until the fleet is resumed.",
  resume: "Held requests go on. Grants and models that were paused on their own stay paused.",
};

/** A write that ends in a receipt, which the dialog then keeps current. */
export function askForReceipt(context, question) {
  return new WriteDialog(context, {
    style: "primary",
    reasonHint: "kept in the audit trail",
    ...question,
    path: `${question.path}?wait_ms=${WAIT_MS}`,
    outcome: receiptDetails,
    // After the answer, gates go on confirming, requests end and actions finish.
    async follow(dialog) {
      const shown = dialog.answer;
      const newer = shown && (await context.api.read(`receipts/${shown.id}`, {}, dialog.signal));
      // A crash can lose a receipt that was complete.
      if (newer && (newer.complete || !shown.complete)) dialog.answer = newer;
    },
  });
}

/** An erased grant's name can be given to another, and its id cannot. */
export const grantPath = (grant) => `grants/id:${grant.id}`;

/** @param {"pause" | "resume" | "revoke"} action */
export function askAboutGrant(context, action, grant) {
  const read = () => context.api.read(grantPath(grant));
  ask(context, action, {
    subject: grant.name,
    path: `${grantPath(grant)}/${action}`,
    effect: GRANT_EFFECTS[action],
    fields: action === "resume" ? samePause(grant, read, (it) => it.pause_receipt) : undefined,
  });
}

/** @param {"pause" | "resume"} action */
export function askAboutFleet(context, action) {
  ask(context, action, {
    subject: "the whole fleet",
    path: `fleet/${action}`,
    effect: FLEET_EFFECTS[action],
    fields: action === "resume" ? sameSwitch(context, null) : undefined,
  });
}

export function askToPauseModel(context) {
  const model = { name: "model", required: true, autofocus: true };
  askForReceipt(context, {
    title: "Pause a model",
    body: () => [
      h("p", "Every request that runs it is held until it is resumed, whatever its grant."),
      field("Model", model, "exactly as engines name it"),
    ],
    verb: "Pause",
    style: "danger",
    path: "fleet/pause",
  });
}

export function askToResumeModel(context, model) {
  const condition = sameSwitch(context, model);
  askForReceipt(context, {
    title: `Resume ${model}`,
    body: () => h("p", "Requests for this model go on, unless something else holds them."),
    verb: "Resume",
    path: "fleet/resume",
    fields: async () => ({ model, ...(await condition()) }),
  });
}

function sameSwitch({ api, summary }, model) {
  // A model keeps the revision of its first pause, so only the version can tell of a second.
  const pauseOf = ({ pauses, version }) =>
    model === null ? pauses.find((pause) => pause.model === null)?.revision : version;
  return samePause(summary.fleet, () => api.read("fleet"), pauseOf);
}

// The version keeps a pause from slipping in between that read and the write.
function samePause(shown, read, pauseOf) {
  return async () => {
    const now = await read();
    if (pauseOf(now) && pauseOf(now) !== pauseOf(shown)) {
      throw new Error("It may have been paused again meanwhile. Close this, and look again.");
    }
    return { if_version: now.version };
  };
}

async function ask(context, action, { subject, path, effect, fields }) {
  let reach = () => h("p.hint", "Finding what this reaches…");
  const dialog = askForReceipt(context, {
    title: `${words(action)} ${subject}`,
    body: () => [h("p", effect), h("div.preview", { "aria-live": "polite" }, reach())],
    verb: words(action),
    style: action === "resume" ? "primary" : "danger",
    path,
    fields,
  });
  try {
    const { grants, grants_affected } = await context.api.preview(path, dialog.signal);
    reach = () => [
      h("h3", `This reaches ${plural(grants_affected, "grant")}`),
      grantNames(grants, grants_affected),
    ];
  } catch (problem) {
    reach = () => notice("warn", `There is no preview. ${problem.message} You can still go ahead.`);
  }
  dialog.draw();
}
