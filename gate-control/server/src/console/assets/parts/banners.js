// What every view must say: that the page is out of date, or that the fleet is not serving or not gated.

import { h } from "../core/dom.js";
import { clockTime, plural } from "../core/format.js";
import { mayOperateFleet } from "../core/roles.js";
import { link } from "../core/route.js";
import { button } from "./basics.js";
import { causeLine } from "./cause.js";
import { askAboutFleet } from "./stop-dialog.js";

/** @param {import("../shell.js").Context} context */
export function banners(context, { problem, heardAt }) {
  const { pauses = [], paused_models = [], gates = {} } = context.summary.fleet ?? {};
  const fleetPause = pauses.find(({ model }) => model === null);
  const age = heardAt ? `What you see is from ${clockTime(heardAt)}. ` : "";
  const see = (section, label) => h("a", { href: link(section) }, label);
  const mayResume = mayOperateFleet(context.identity);
  return [
    problem && banner("connection", "bad", problem.message, `${age}Trying again.`),
    gates.enforcing === 0 &&
      gates.in_trouble > 0 &&
      banner("gates", "bad", "No enforcing gate is live.", [
        "Their engines refuse everything. ",
        see("gates", "See why"),
      ]),
    fleetPause &&
      banner(
        "fleet",
        "warn",
        "The whole fleet is paused.",
        causeLine(fleetPause.cause),
        mayResume && button("Resume all", () => askAboutFleet(context, "resume")),
      ),
    paused_models.length > 0 &&
      banner("models", "warn", `${plural(paused_models.length, "model")} paused.`, [
        see("overview", paused_models.slice(0, 3).join(", ")),
      ]),
    gates.observing > 0 &&
      banner("observers", "warn", `${plural(gates.observing, "gate")} only observing.`, [
        "No stop or limit is enforced there. ",
        see("gates", "See which"),
      ]),
  ];
}

function banner(key, tone, title, text, control) {
  const attributes = { key, role: "alert", "data-tone": tone };
  return h("div.banner", attributes, h("p", h("strong", title), " ", text), control);
}
