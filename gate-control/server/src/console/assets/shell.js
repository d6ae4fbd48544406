// The frame around every view: navigation, the fleet's switch, and the state of the connection.

import { keepStill } from "./core/anchor.js";
import { h, patch } from "./core/dom.js";
import { count } from "./core/format.js";
import { coalesce, follow } from "./core/live.js";
import { mayOperateFleet } from "./core/roles.js";
import { currentRoute, link } from "./core/route.js";
import { banners } from "./parts/banners.js";
import { button, empty, notice } from "./parts/basics.js";
import { closeDialogs } from "./parts/dialog.js";
import { askAboutFleet } from "./parts/stop-dialog.js";
import { approvalView, approvalsView } from "./views/approvals.js";
import { auditView } from "./views/audit.js";
import { gatesView } from "./views/gates.js";
import { grantView } from "./views/grant.js";
import { grantsView } from "./views/grants.js";
import { overviewView } from "./views/overview.js";
import { receiptView, stopsView } from "./views/stops.js";
import { usageView } from "./views/usage.js";

/**
 * @typedef {object} Context What a view is given.
 * @property {import("./core/api.js").Api} api
 * @property {import("./core/roles.js").Identity} identity
 * @property {import("./core/route.js").Route} route
 * @property {{fleet: any, approvals: any}} summary The newest readings, or nulls.
 * @property {AbortSignal} signal Aborted when the view is left.
 * @property {() => void} redraw
 * @property {() => void} refresh Reads again now, then redraws.
 *
 * @typedef {{refresh?: () => Promise<unknown>, render: () => any}} View
 */

// An item goes into an API path, so it must fit its section's pattern.
const GRANT_NAME = /^\w[\w.@+:-]*(\/\w[\w.@+-]*)*$/;
const SECTIONS = {
  overview: { title: "Overview", list: overviewView },
  grants: { title: "Grants", list: grantsView, item: [GRANT_NAME, grantView] },
  approvals: { title: "Approvals", list: approvalsView, item: [/^[\da-f]{16}$/, approvalView] },
  gates: { title: "Gates", list: gatesView },
  stops: { title: "Stops", list: stopsView, item: [/^\d{1,15}$/, receiptView] },
  audit: { title: "Audit", list: auditView },
  usage: { title: "Usage", list: usageView, hasNoTab: true },
};

/** Runs the console until its user leaves. Resolves to the reason, if they did not choose to. */
export function openShell(root, api, identity) {
  const session = new AbortController();
  const summary = { fleet: null, approvals: null };
  let connection = { problem: null, heardAt: null };
  let page;
  let farewell = null;

  const readSummary = async () => {
    [summary.fleet, summary.approvals] = await Promise.all([
      api.read("fleet"),
      api.read("approvals/stats"),
    ]);
    page.refresh();
    return summary.fleet.revision;
  };

  function open() {
    page?.leave.abort();
    const route = currentRoute();
    const section = Object.hasOwn(SECTIONS, route.section) ? route.section : "overview";
    const opened = { section, leave: new AbortController(), key: Math.random(), problem: null };
    const signal = AbortSignal.any([session.signal, opened.leave.signal]);
    opened.refresh = coalesce(async () => {
      try {
        await opened.view.refresh?.();
        opened.problem = null;
      } catch (error) {
        if (error.name !== "AbortError") opened.problem = error;
      }
      redraw();
    });
    opened.context = { api, identity, route, summary, signal, redraw, refresh: opened.refresh };
    opened.view = viewOf(route)(opened.context);
    page = opened;
    redraw();
    page.refresh();
  }

  function redraw() {
    if (session.signal.aborted) return;
    const waiting = summary.approvals?.waiting ? `(${summary.approvals.waiting}) ` : "";
    document.title = `${waiting}${SECTIONS[page.section].title} · Haltgate`;
    const attributes = { key: page.key, tabindex: -1, "data-stale": Boolean(connection.problem) };
    const problem = !connection.problem && page.problem && notice("bad", page.problem.message);
    const content = [
      button("Skip to content", () => root.querySelector("main").focus(), "skip"),
      h("div.top", header(page, connection, session), banners(page.context, connection)),
      h("main.page", attributes, problem, render(page.view)),
    ];
    keepStill(() => patch(root, content));
  }

  function navigate() {
    closeDialogs();
    open();
    root.querySelector("main").focus({ preventScroll: true });
    scrollTo(0, 0);
  }

  function report(problem) {
    if (problem?.code === "unauthenticated") {
      farewell = "Your token has been revoked.";
      session.abort();
    }
    connection = { problem, heardAt: problem ? connection.heardAt : Date.now() };
    redraw();
  }

  open();
  addEventListener("hashchange", navigate, { signal: session.signal });
  addEventListener("keydown", focusSearch, { signal: session.signal });
  follow(api, readSummary, report, session.signal);
  return new Promise((resolve) => {
    session.signal.addEventListener("abort", () => {
      closeDialogs();
      resolve(farewell);
    });
  });
}

function viewOf({ section, item }) {
  const known = Object.hasOwn(SECTIONS, section) ? SECTIONS[section] : {};
  const [pattern, itemView] = known.item ?? [];
  const view = item ? pattern?.test(item) && itemView : known.list;
  const hint = h("a", { href: link("overview") }, "Go to the overview");
  return view || (() => ({ render: () => empty("There is no such page", hint) }));
}

// A fault in one view must not take the banners and the fleet's switch with it.
function render(view) {
  try {
    return view.render();
  } catch (error) {
    console.error(error);
    return notice("bad", "This page cannot be shown. The haltgate command still works.");
  }
}

function focusSearch(event) {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  search.select();
}

function header({ section: current, context }, connection, session) {
  const { summary, identity } = context;
  const { name, role, under } = identity;
  const counts = {
    approvals: ["warn", summary.approvals?.waiting],
    gates: ["bad", summary.fleet?.gates.in_trouble],
  };
  const tab = ([section, { title, hasNoTab }]) => {
    const [tone, number] = counts[section] ?? [];
    const attributes = { href: link(section), "aria-current": section === current && "page" };
    const badge = number > 0 && h("span.count", { "data-tone": tone }, count(number));
    return !hasNoTab && h("a", attributes, title, badge);
  };
  const [tone, status] = connection.problem
    ? ["bad", "Disconnected"]
    : connection.heardAt
      ? ["good", "Live"]
      : ["quiet", "Connecting"];
  return h(
    "header.bar",
    h("span.brand", h("img", { src: "console/icon.svg", alt: "" }), h("span", "Haltgate")),
    h("nav", { "aria-label": "Views" }, Object.entries(SECTIONS).map(tab)),
    h("span.connection", { role: "status", "data-tone": tone }, status),
    h("span.identity", h("strong", name), role !== name && h("span", role)),
    under && h("span.scope.chip", `under ${under}`),
    button("Sign out", () => session.abort(), "plain"),
    mayOperateFleet(identity) && button("Pause all", () => askAboutFleet(context, "pause"), "danger"),
  );
}
