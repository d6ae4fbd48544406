// An agent's action, whole: nothing is cut short, folded away or reordered.

import { h } from "../core/dom.js";

// Left to the browser, two right-to-left words would change places, as in `cp FROM TO`.
const RIGHT_TO_LEFT_WORD =
  /([\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]+)/u;

// A long action can take a node for each of its characters.
const LONGEST_IN_A_LIST = 4000;

/** @param {any} action A `ToolCall`. */
export function isLong(action) {
  return JSON.stringify(action).length > LONGEST_IN_A_LIST;
}

/** @param {any} action A `ToolCall`. */
export function actionDetails({ arguments: given, environment, effect }) {
  const part = (title, content) => h("section", h("h3", title), content);
  return h(
    "div.action",
    effect && h("p.effect", h("span.hint", "The agent expects: "), h("bdi", effect)),
    part("Arguments", isObject(given) ? members(given) : value(given)),
    part("Environment", members(environment)),
  );
}

function isObject(json) {
  return json !== null && Object.getPrototypeOf(json) === Object.prototype;
}

// Each value has a box of its own, so that its text cannot pass for another member.
function members(object) {
  const member = ([name, json]) => h("div", h("dt", inOrder(name)), h("dd", value(json)));
  const entries = Object.entries(object);
  return entries.length ? h("dl.members", entries.map(member)) : h("p.hint", "None");
}

function value(json) {
  if (typeof json === "string") return h("code.value.string", inOrder(json));
  const lines = JSON.stringify(json, null, 2).split("\n");
  return h(
    "code.value",
    lines.map((line) => h("div", inOrder(line))),
  );
}

function inOrder(text) {
  return text.split(RIGHT_TO_LEFT_WORD).map((run, index) => (index % 2 ? h("bdi", run) : run));
}
