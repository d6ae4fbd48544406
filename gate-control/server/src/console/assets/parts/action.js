// An agent's action, whole: nothing is cut short, folded away or reordered.

import { h } from "../core/dom.js";

// Left to the browser, two right-to-left words would change places, as in `cp FROM TO`.
const RIGHT_TO_LEFT_WORD =
  /([\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]+)/u;

const PATCH = /^(@@|diff --git |\*\*\* Begin Patch|-.*\n\+)/m;
const LINE_KINDS = { "+": "added", "-": "removed", "@": "place", "*": "place" };
// The two halves of an edit that replaces text.
const SIDES = [
  [/^old_?(str|string|text)$/i, "removed"],
  [/^new_?(str|string|text)$/i, "added"],
];
// Deeper values are shown as JSON, since each level takes some of the width.
const DEEPEST_OUTLINE = 4;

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
function members(object, depth = 0) {
  const member = ([name, json]) => {
    const side = typeof json === "string" && SIDES.find(([pattern]) => pattern.test(name))?.[1];
    return h("div", h("dt", inOrder(name)), h("dd", { "data-change": side }, value(json, depth)));
  };
  const entries = Object.entries(object);
  return entries.length ? h("dl.members", entries.map(member)) : h("p.hint", "None");
}

function value(json, depth = 0) {
  if (typeof json === "string") {
    return PATCH.test(json) ? h("code.value.patch", diff(json)) : h("code.value.string", inOrder(json));
  }
  const hasParts = (Array.isArray(json) || isObject(json)) && Object.keys(json).length > 0;
  if (hasParts && depth < DEEPEST_OUTLINE) {
    const item = (part) => h("li", value(part, depth + 1));
    return isObject(json) ? members(json, depth + 1) : h("ol.items", json.map(item));
  }
  const lines = JSON.stringify(json, null, 2).split("\n");
  return h(
    "code.value",
    lines.map((line) => h("div", inOrder(line))),
  );
}

// Colour is all that it adds, so text that only looks like a patch hides nothing.
function diff(patch) {
  const line = (text) => h("div", { "data-change": LINE_KINDS[text[0]] }, inOrder(text));
  return patch.split(/(?<=\n)/).map(line);
}

function inOrder(text) {
  return text.split(RIGHT_TO_LEFT_WORD).map((run, index) => (index % 2 ? h("bdi", run) : run));
}
