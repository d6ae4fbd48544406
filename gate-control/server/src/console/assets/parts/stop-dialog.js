// Pausing, resuming and revoking: a preview, then the receipt.
//
// Nothing stands between an operator and a stop. It does not wait for its preview, and names no
// version. A resumption names the version that was on screen, so it cannot undo a newer pause.

import { h } from "../core/dom.js";
import { plural, words } from "../core/format.js";
import { rest } from "../core/live.js";
import { button, notice } from "./basics.js";
import { WriteDialog } from "./dialog.js";
import { grantNames, receiptDetails } from "./receipt.js";

// Past this, the receipt is shown incomplete and followed.
const WAIT_MS = 1000;
const FOLLOW_PERIOD_MS = 500;
const GRANT_EFFECTS = {
  pause: "Running requests are held, and new ones refused, until it is resumed.",
  resume: "Its own pause ends. Held requests go on, unless something else holds them.",
  revoke: "Running requests end, and its key never works again. This cannot be undone.",
};
const FLEET_EFFECTS = {
  pause: "Every gate holds every request, and refuses new ones, until the fleet is resumed.",
  resume: "Held requests go on. Grants that were paused on their own stay paused.",
};

/** @param {"pause" | "resume" | "revoke"} action */
export function askAboutGrant(context, action, grant) {
  ask(context, action, {
    subject: grant.name,
    // An erased grant's name can be given to another, and its id cannot.
    path: `grants/id:${grant.id}/${action}`,
    effect: GRANT_EFFECTS[action],
    version: grant.version,
  });
}

/** @param {"pause" | "resume"} action */
export function askAboutFleet(context, action) {
  ask(context, action, {
    subject: "the whole fleet",
    path: `fleet/${action}`,
    effect: FLEET_EFFECTS[action],
    version: context.overview.fleet?.version,
  });
}

async function ask(context, action, { subject, path, effect, version }) {
  let reach = () => h("p.hint", "Finding what this reaches…");
  const dialog = new WriteDialog(context, {
    title: `${words(action)} ${subject}`,
    body: () => [h("p", effect), h("div.preview", { "aria-live": "polite" }, reach())],
    verb: words(action),
    style: action === "resume" ? "primary" : "danger",
    reasonHint: "kept in the audit trail",
    path: `${path}?wait_ms=${WAIT_MS}`,
    fields: action === "resume" ? { if_version: version } : {},
    outcome: (receipt, repeat) => [
      receiptDetails(receipt),
      // After a restart of the control plane, only a repeat can complete a receipt.
      !receipt.complete && h("p", button("Ask the gates again", repeat)),
    ],
  });
  followReceipt(context.api, dialog);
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

/** After the answer, gates go on confirming, requests end and actions finish. */
async function followReceipt(api, dialog) {
  while (!dialog.signal.aborted) {
    await rest(FOLLOW_PERIOD_MS);
    const shown = dialog.answer;
    if (!shown) continue;
    const newer = await api.read(`receipts/${shown.id}`, {}, dialog.signal).catch(() => null);
    // A crash can lose a receipt that was complete.
    if (newer && dialog.answer === shown && (newer.complete || !shown.complete)) {
      dialog.answer = newer;
      dialog.draw();
    }
  }
}
