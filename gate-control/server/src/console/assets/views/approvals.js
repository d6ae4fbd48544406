// The queue of actions that wait for a person, and what became of earlier ones.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { mayDecide } from "../core/roles.js";
import { link } from "../core/route.js";
import { SteadyListing } from "../core/steady-listing.js";
import { approvalCard } from "../parts/approval-card.js";
import { empty, grantLink, heading, loading, more, tiles } from "../parts/basics.js";
import { listenForQueueKeys } from "../parts/queue-keys.js";

const LARGEST_PAGE = 200;
// A queue is read from its oldest, so that a new request joins its end and none drops off.
const QUEUE = { isQueue: true, state: "pending", step: 100 };
const TABS = {
  mine: { ...QUEUE, label: "Mine", filter: { mine: true }, none: "Nothing is waiting for you" },
  waiting: { ...QUEUE, label: "Waiting", none: "Nothing is waiting" },
  decided: { label: "Decided", filter: { decided: true }, none: "Nobody has decided any" },
  unknown: { label: "No outcome", state: "unknown", none: "No outcome is unknown" },
  all: { label: "All", none: "No requests yet" },
};

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function approvalsView(context) {
  const { api, identity, route, summary, signal } = context;
  const { grant } = route.query;
  const shown = Object.hasOwn(TABS, route.query.show) ? route.query.show : "waiting";
  const { isQueue, state = null, filter, step = 20, none } = TABS[shown];
  const readPage = async (cursor, limit) => {
    const from = isQueue ? { after: cursor ?? 0 } : { before: cursor };
    const query = { ...filter, ...from, state, grant, limit: Math.min(limit, LARGEST_PAGE) };
    const page = await api.read("approvals", query, signal);
    return { items: page.approvals, next: page.next };
  };
  const listing = new SteadyListing(new Listing(readPage, step), {
    readOne: (id) => api.read(`approvals/${id}`, {}, signal),
    rank: ({ revision }) => (isQueue ? revision : -revision),
  });
  listenForQueueKeys(signal);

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
    return [
      isQueue && items.length > 0 && mayDecide(identity, {}) && keys(),
      items.map(card),
      listing.hasMore && more(context, listing, isQueue ? "Show newer" : "Show older"),
      items.every(isSettled) && empty(none, "Agents' requests appear here as they come."),
    ];
  }

  return {
    refresh: () => listing.refresh(context.redraw),
    render: () => [
      heading("Approvals", tabs()),
      grant
        ? h("p", "From ", grantLink(grant), " and the grants below it.")
        : figures(summary.approvals ?? {}),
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

function keys() {
  const key = (letter, meaning) => [h("kbd", letter), ` ${meaning} `];
  return h("p.hint.keys", key("j", "next"), key("k", "previous"), key("a", "approve"), key("r", "reject"));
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
