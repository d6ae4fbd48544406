// What needs attention now.

import { h } from "../core/dom.js";
import { compact, count } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { mayOperateFleet } from "../core/roles.js";
import { link } from "../core/route.js";
import { SteadyListing } from "../core/steady-listing.js";
import { badge, button, fromNow, grantLink, heading, loading, meter, table, tiles } from "../parts/basics.js";
import { causeLine } from "../parts/cause.js";
import { gateTable } from "../parts/gate-parts.js";
import { STATES, budget, grantChanges, grantState } from "../parts/grant-parts.js";
import { askToPauseModel, askToResumeModel } from "../parts/stop-dialog.js";
import { UsagePanel } from "../parts/usage-panel.js";

const LISTED_REQUESTS = 5;
// In the API's order, each with the action that ends it.
const CURES = {
  exhausted: "top-up",
  unattended: "edit",
  review_due: "renew",
  quarantined: "release",
  throttled: "edit",
  near_budget: "top-up",
};

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function overviewView(context) {
  const { api, identity, summary, signal } = context;
  const usage = new UsagePanel(context);
  let overview = null;
  let requests = [];
  const readConcerns = async () => ({
    items: overview.concerns.map(({ concern, grant }) => ({ ...grant, concern })),
    next: null,
  });
  const concerns = new SteadyListing(new Listing(readConcerns, 1), {
    readOne: (id) => api.read(`grants/id:${id}`, {}, signal),
    rank: ({ concern }) => Object.keys(CURES).indexOf(concern),
    newcomers: "last",
  });

  async function refresh() {
    const mine = { mine: true, after: 0, limit: LISTED_REQUESTS };
    [overview, { approvals: requests }] = await Promise.all([
      api.read("overview", {}, signal),
      api.read("approvals", mine, signal),
    ]);
    await concerns.refresh(context.redraw);
    usage.refresh();
  }

  function content() {
    const { fleet, approvals } = summary;
    if (!overview || !fleet) return loading("Loading the overview…");
    const pauses = fleet.pauses.filter(({ model }) => model !== null);
    const unlisted = overview.concern_count - overview.concerns.length;
    return [
      figures(overview, fleet, approvals),
      h("div.pair", spenders(overview.spenders), usage.render()),
      section("Gates in trouble", overview.gates_in_trouble, (gates) => gateTable(context, gates)),
      section("Grants that need attention", concerns.items ?? [], (grants) => [
        concernTable(context, grants),
        unlisted > 0 && h("p.hint", `And ${count(unlisted)} more. Filter the grants by state.`),
      ]),
      section("Paused models", pauses, () => pauseTable(context, pauses)),
      section("Waiting for you", requests, () => requestTable(requests)),
    ];
  }

  const pauseModel = () =>
    mayOperateFleet(identity) && button("Pause a model", () => askToPauseModel(context));
  return { refresh, render: () => [heading("Overview", pauseModel()), content()] };
}

function section(title, items, show) {
  const attributes = { key: title, "aria-label": title };
  return items.length > 0 && h("section.stack", attributes, h("h2", title), show(items));
}

function figures({ tokens_per_second, concern_count }, { gates }, { mine, waiting }) {
  const all = gates.live + gates.in_trouble;
  const to = (href, text) => h("a", { href }, text);
  return tiles([
    ["Tokens a second", rate(tokens_per_second)],
    ["Need attention", count(concern_count), concern_count > 0 && "warn"],
    [
      "Gates live",
      to(link("gates"), all ? `${count(gates.live)} of ${count(all)}` : "none enrolled"),
      gates.in_trouble > 0 ? "bad" : !all && "warn",
    ],
    [
      "Waiting for you",
      to(link("approvals", "", { show: "mine" }), `${count(mine)} of ${count(waiting)}`),
      mine > 0 && "warn",
    ],
  ]);
}

function rate(tokens) {
  return tokens > 0 && tokens < 1 ? "<1" : compact(Math.round(tokens));
}

// These rows change places, so they have no buttons.
function spenders(fastest) {
  const row = ({ grant, tokens_per_second }) =>
    h(
      "li",
      { key: grant.id },
      h("span.clipped", grantLink(grant.name), " ", h("span.hint", grant.owner)),
      h("span", grant.state !== "active" && badge(STATES[grant.state].tone, grant.state)),
      meter(tokens_per_second / fastest[0].tokens_per_second, "good"),
      h("strong.number", rate(tokens_per_second)),
    );
  return h(
    "section.card.padded.spenders",
    { "aria-label": "Fastest spenders" },
    h("header", h("h2", "Fastest spenders"), h("span.hint", "tokens/s, over 10 s")),
    fastest.length ? h("ol", fastest.map(row)) : h("p.hint", "Nothing in the last ten seconds."),
  );
}

function concernTable(context, grants) {
  const row = (grant) => ({
    key: grant.id,
    "data-steady": true,
    "data-settled": !grant.concern,
    cells: [
      [grantLink(grant.name), h("div.hint.clipped", grant.owner)],
      grant.concern === "near_budget" && grant.state === "active"
        ? badge("warn", grant.concern)
        : grantState(grant),
      fromNow(grant.state_cause?.since),
      budget(grant, compact),
      grant.concern && grantChanges(context, grant, [CURES[grant.concern]]),
    ],
  });
  const columns = { Grant: "lead", State: "state", Since: "review", "Tokens spent": "spent" };
  return h("div.card", table("Grants", { ...columns, Actions: "actions" }, grants.map(row)));
}

function pauseTable(context, pauses) {
  const resume = (model) => button("Resume", () => askToResumeModel(context, model), null, model);
  const row = ({ model, cause }) => ({
    key: model,
    cells: [
      h("span.name", model),
      causeLine(cause),
      mayOperateFleet(context.identity) && h("div.buttons", resume(model)),
    ],
  });
  const columns = { Model: "lead", Paused: "why", Actions: "actions" };
  return h("div.card", table("Paused models", columns, pauses.map(row)));
}

function requestTable(requests) {
  const row = ({ id, action, grant, requested_at, deadline }) => ({
    key: id,
    cells: [
      h("a.name", { href: link("approvals", id) }, action.tool),
      grantLink(grant),
      fromNow(requested_at),
      fromNow(deadline),
    ],
  });
  const columns = { Tool: "lead", Grant: "why", Asked: "time", Expires: "time" };
  return h("div.card", table("Requests", columns, requests.map(row)));
}
