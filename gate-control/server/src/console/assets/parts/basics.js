// Small pieces that every view uses.

import { h } from "../core/dom.js";
import { dateTime, relative, words } from "../core/format.js";
import { link } from "../core/route.js";

/** @typedef {"good" | "warn" | "bad" | "quiet"} Tone */

/**
 * @param {string} [style] `primary`, `danger`, `risky` or `plain`.
 * @param {string} [subject] Tells it from others of the same label, for a screen reader.
 */
export function button(label, onclick, style, subject) {
  const name = subject && `${label} ${subject}`;
  return h("button", { type: "button", class: style, onclick, "aria-label": name }, label);
}

/** @param {Tone} tone */
export function badge(tone, state) {
  return h("span.badge", { "data-tone": tone }, words(state));
}

/** @param {Tone} tone */
export function notice(tone, ...content) {
  return h("p.notice", { "data-tone": tone, role: tone === "bad" && "alert" }, content);
}

export function heading(title, ...tools) {
  return h("div.heading", h("h1", title), h("div.tools", tools));
}

export function loading(what) {
  return h("p.placeholder.loading", { role: "status" }, what);
}

export function empty(title, ...hint) {
  return h("div.placeholder", h("strong", title), h("p", hint));
}

/** @param {any[]} pairs Each a term and its value. Those without a value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h(
    "dl.facts",
    known.map(([term, value]) => h("div", { key: term }, h("dt", term), h("dd", value))),
  );
}

/** @param {[string, string, (Tone | false)?][]} figures Each a label, a value and a tone. */
export function tiles(figures) {
  const tile = ([label, value, tone]) =>
    h("div.card", { "data-tone": tone }, h("dt", label), h("dd", value));
  return h("dl.tiles", figures.map(tile));
}

/**
 * On a phone, each row becomes a card whose cells are labelled by their columns.
 * @param {string} name Its label, and in lower case its class.
 * @param {Record<string, string>} columns Each heading, and its cells' class.
 * @param {{key: any, cells: any[]}[]} rows Any other field is an attribute of the row.
 */
export function table(name, columns, rows) {
  const headings = Object.keys(columns);
  const attributes = (heading) => ({ class: columns[heading], "data-label": heading });
  const cell = (content, index) => h("td", attributes(headings[index]), content);
  const head = headings.map((heading) => h("th", attributes(heading), h("span", heading)));
  const body = rows.map(({ cells, ...row }) => h("tr", row, cells.map(cell)));
  return h(
    `table.${name.toLowerCase().replaceAll(" ", "-")}`,
    { "aria-label": name },
    h("thead", h("tr", head)),
    h("tbody", body),
  );
}

/** A bar that repeats a figure beside it. */
export function meter(fraction, tone) {
  const width = `${(100 * Math.min(1, Math.max(0, fraction))).toFixed(1)}%`;
  const attributes = { "aria-hidden": "true", "data-tone": tone };
  return h("svg.meter", attributes, h("rect", { width, height: "100%" }));
}

export function fromNow(time) {
  return time && h("time", { datetime: time, title: dateTime(time) }, relative(time));
}

export function timestamp(time) {
  return time && h("time", { datetime: time, title: time }, dateTime(time));
}

export function grantLink(name, label = name) {
  return h("a.name", { href: link("grants", name) }, label);
}

/** Offers more of a `Listing` or a `Trail`. */
export function more(context, list, label) {
  const extend = () => {
    list.extend();
    context.redraw();
    context.refresh();
  };
  if (!list.hasMore) return list.isScanning && h("p.hint", "Looking for more…");
  return h("button.more", { onclick: extend }, list.isScanning ? "Loading…" : label);
}

export function select(label, value, choices, onchange) {
  const option = ([name, text]) => h("option", { value: name, selected: name === value }, text);
  return h(
    "select",
    { "aria-label": label, onchange: (event) => onchange(event.currentTarget.value) },
    Object.entries(choices).map(option),
  );
}
