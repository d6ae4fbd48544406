// Why something is in its state: who did it and when, and what ends it.

import { h } from "../core/dom.js";
import { link } from "../core/route.js";
import { fromNow } from "./basics.js";

/** @param {any} cause A `Cause`, or null. */
export function causeLine(cause) {
  if (!cause?.since) return null;
  const { since, by, reason, receipt } = cause;
  const when = receipt ? h("a", { href: link("stops", receipt) }, fromNow(since)) : fromNow(since);
  if (!by) return h("span.cause", "Began ", fromNow(since), ".");
  return h("span.cause", "By ", h("bdi", by), ", ", when, reason ? [": ", h("q", reason)] : ".");
}

/** The API's sentences, with the commands in them as code. */
export function sentences(text) {
  return text?.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}
