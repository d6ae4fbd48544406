// The queue of actions that wait for a person, and what became of earlier ones.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { link } from "../core/route.js";
import { SteadyListing } from "../core/steady-listing.js";
import { approvalCard } from "../parts/approval-card.js";
import { empty, grantLink, heading, loading, more, tiles } from "../parts/basics.js";

const TABS = {
  waiting: { label: "Waiting", state: "pending", step: 100, none: "Nothing is waiting" },
  unknown: { label: "Outcome unknown", state: "unknown", step: 20, none: "No outcome is unknown" },
  all: { label: "All", state: null, step: 20, none: "No requests yet" },
};

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function approvalsView(context) {
  const { api, route, overview, signal } = context;
  const { grant } = route.query;
  const shown = Object.hasOwn(TABS, route.query.show) ? route.query.show : "waiting";
  const { state, step, none } = TABS[shown];
  const readPage = async (before, limit) => {
    const page = await api.read("approvals", { state, grant, before, limit }, signal);
    return { items: page.approvals, next: page.next };
  };
  const listing = new SteadyListing(new Listing(readPage, step), {
    readOne: (id) => api.read(`approvals/${id}`, {}, signal),
    rank: (approval) => -approval.revision,
  });

  function tabs() {
    const tab = ([show, { label }]) => {
      const href = link("approvals", "", { show, grant });
      return h("a", { href, "aria-current": show === shown && "page" }, label);
    };
    return h("nav.tabs", { "aria-label": "Requests" }, Object.entries(TABS).map(tab));
  }

  function cards() {
    const { items } = listing;
    if (!items) return loading("Loading requests…");
    const isSettled = (approval) => approval.isGone || (state !== null && approval.state !== state);
    const card = (approval) =>
      approvalCard(context, approval, { isListed: true, isSettled: isSettled(approval) });
    const older = listing.hasMore && more(context, listing, "Show older");
    const newestFirst = [...items.map(card), older];
    return [
      // A new request joins the end of the queue, and does not move the one being read.
      shown === "waiting" ? newestFirst.reverse() : newestFirst,
      items.every(isSettled) && empty(none, "Agents' requests appear here as they come."),
    ];
  }

  return {
    refresh: () => listing.refresh(context.redraw),
    render: () => [
      heading("Approvals", tabs()),
      grant
        ? h("p", "From ", grantLink(grant), " and the grants below it.")
        : figures(overview.approvals ?? {}),
      cards(),
    ],
  };
}

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function approvalView(context) {
  let approval = null;
  return {
    refresh: async () => {
      approval = await context.api.read(`approvals/${context.route.item}`, {}, context.signal);
    },
    render: () => [
      heading("Request for approval"),
      approval ? approvalCard(context, approval) : loading("Loading the request…"),
    ],
  };
}

// They take their room before they are known.
function figures({ waiting, longest_wait_ms, approved, rejected, decision_p50_ms }) {
  const time = (ms) => (Number.isFinite(ms) ? duration(ms) : "–");
  const number = (it) => (Number.isFinite(it) ? count(it) : "–");
  return tiles([
    ["Waiting", number(waiting), waiting > 0 && "warn"],
    ["Longest wait", time(longest_wait_ms)],
    ["Approved / rejected", `${number(approved)} / ${number(rejected)}`],
    ["Median decision", time(decision_p50_ms)],
  ]);
}
