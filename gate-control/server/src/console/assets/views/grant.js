// One grant: all that is known of it, its children, and what has been done to it.

import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { Rates } from "../core/rates.js";
import { link } from "../core/route.js";
import { Trail } from "../core/trail.js";
import { facts, fromNow, grantLink, heading, loading, notice, timestamp } from "../parts/basics.js";
import { causeLine, sentences } from "../parts/cause.js";
import { entryTable } from "../parts/entries.js";
import { STATES, budget, grantActions, grantChanges, grantState, tokenRate } from "../parts/grant-parts.js";
import { GrantTree } from "../parts/grant-tree.js";

const PAGE_ENTRIES = 20;

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function grantView(context) {
  const { api, summary, signal } = context;
  const name = context.route.item;
  const rates = new Rates();
  const children = new GrantTree(context, { parent: name });
  const readTrail = (span) => api.read("audit", { grant: name, ...span }, signal);
  const trail = new Trail(readTrail, PAGE_ENTRIES);
  let grant = null;

  async function refresh() {
    grant = await api.read(`grants/${name}`, {}, signal);
    rates.note([grant]);
    context.redraw();
    await Promise.all([
      grant.has_children && children.refresh(),
      trail.refresh(summary.fleet?.revision),
    ]);
  }

  function render() {
    if (!grant) return [heading(path(name)), loading("Loading the grant…")];
    return [
      heading(path(grant.name), grantActions(context, grant, true)),
      h(
        "div.card.padded.stack",
        grantChanges(context, grant),
        explanation(grant),
        grant.purpose && h("p", grant.purpose),
        details(grant, rates),
      ),
      children.top.items?.length > 0 && [h("h2", "Grants below"), children.render()],
      h("h2", "History"),
      entryTable(context, trail),
    ];
  }

  return { refresh, render };
}

function path(name) {
  const segments = name.split("/");
  const ancestor = (segment, index) => [
    grantLink(segments.slice(0, index + 1).join("/"), segment),
    "/",
  ];
  return [segments.slice(0, -1).map(ancestor), segments.at(-1)];
}

function explanation({ state, state_detail, state_cause }) {
  const cause = h("span.line", causeLine(state_cause));
  return state_detail && notice(STATES[state].tone, sentences(state_detail), cause);
}

function details(grant, rates) {
  const when = (time) => time && [timestamp(time), h("div.hint", fromNow(time))];
  const chips = (texts) => texts.length > 0 && texts.map((text) => h("bdi.chip", text));
  const approvals = link("approvals", "", { grant: grant.name, show: "all" });
  return facts([
    ["State", grantState(grant)],
    ["Owner", grant.owner],
    ["Tokens spent", budget(grant, count)],
    ["Tokens a second", tokenRate(grant, rates)],
    ["Remaining", grant.remaining === null ? "unlimited" : count(grant.remaining)],
    ["Budget resets", when(grant.resets_at)],
    ["Rate", grant.rate && `${grant.rate}, with a burst of ${count(grant.burst)}`],
    ["Check-in", grant.check_in && [`every ${grant.check_in}, last `, fromNow(grant.checked_in_at)]],
    ["Lent to gates", grant.lent > 0 && count(grant.lent)],
    ["Unaccounted", grant.unaccounted > 0 && count(grant.unaccounted)],
    ["Models", chips(grant.models) || "all"],
    ["Labels", chips(Object.entries(grant.labels).map((label) => label.join("=")))],
    ["Created", when(grant.created_at)],
    ["Review", when(grant.review_at) ?? "never"],
    ["Expires", when(grant.expires_at) ?? "never"],
    ["Key", `generation ${grant.key_generation}${grant.delegated ? ", delegated" : ""}`],
    ["Actions", h("a", { href: approvals }, "Requests for approval")],
    ["Usage", h("a", { href: link("usage", "", { under: grant.name }) }, "Over time")],
  ]);
}
