// The frame around every view: navigation, the fleet's switch, and the state of the connection.

import { keepStill } from "./core/anchor.js";
import { h, patch } from "./core/dom.js";
import { clockTime, count } from "./core/format.js";
import { coalesce, follow } from "./core/live.js";
import { mayOperateFleet } from "./core/roles.js";
import { currentRoute, link } from "./core/route.js";
import { button, notice } from "./parts/basics.js";
import { closeDialogs } from "./parts/dialog.js";
import { askAboutFleet } from "./parts/stop-dialog.js";
import { approvalView, approvalsView } from "./views/approvals.js";
import { auditView } from "./views/audit.js";
import { gatesView, isTroubled } from "./views/gates.js";
import { grantView } from "./views/grant.js";
import { grantsView } from "./views/grants.js";
import { receiptView, stopsView } from "./views/stops.js";

/**
 * @typedef {object} Context What a view is given.
 * @property {import("./core/api.js").Api} api
 * @property {import("./core/roles.js").Identity} identity
 * @property {import("./core/route.js").Route} route
 * @property {{fleet: any, gates: any[], approvals: any}} overview The newest readings, or nulls.
 * @property {AbortSignal} signal Aborted when the view is left.
 * @property {() => void} redraw
 * @property {() => void} refresh Reads again now, then redraws.
 *
 * @typedef {{refresh?: () => Promise<unknown>, render: () => any}} View
 */

const SECTIONS = {
  grants: { title: "Grants", list: grantsView, item: grantView },
  approvals: { title: "Approvals", list: approvalsView, item: approvalView },
  gates: { title: "Gates", list: gatesView },
  stops: { title: "Stops", list: stopsView, item: receiptView },
  audit: { title: "Audit", list: auditView },
};
// The list of gates can be long, and other views only count it.
const GATE_COUNT_PERIOD_MS = 5000;

/** Runs the console until its user leaves. Resolves to the reason, if they did not choose to. */
export function openShell(root, api, identity) {
  const session = new AbortController();
  const overview = { fleet: null, gates: null, approvals: null };
  let connection = { problem: null, heardAt: null };
  let gatesReadAt = -Infinity;
  let page;
  let farewell = null;

  const readOverview = async () => {
    const areGatesDue =
      page.section === "gates" || performance.now() - gatesReadAt > GATE_COUNT_PERIOD_MS;
    const readGates = async () => {
      overview.gates = (await api.read("gates")).gates;
      gatesReadAt = performance.now();
    };
    [overview.fleet, overview.approvals] = await Promise.all([
      api.read("fleet"),
      api.read("approvals/stats"),
      areGatesDue && readGates(),
    ]);
    page.refresh();
    return overview.fleet.revision;
  };

  function open() {
    page?.leave.abort();
    const route = currentRoute();
    const section = Object.hasOwn(SECTIONS, route.section) ? route.section : "grants";
    const { list, item = list } = SECTIONS[section];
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
    opened.context = { api, identity, route, overview, signal, redraw, refresh: opened.refresh };
    opened.view = (route.item ? item : list)(opened.context);
    page = opened;
    redraw();
    page.refresh();
  }

  function redraw() {
    if (session.signal.aborted) return;
    const waiting = overview.approvals?.waiting ? `(${overview.approvals.waiting}) ` : "";
    document.title = `${waiting}${SECTIONS[page.section].title} · Haltgate`;
    const attributes = { key: page.key, tabindex: -1, "data-stale": Boolean(connection.problem) };
    const problem = !connection.problem && page.problem && notice("bad", page.problem.message);
    const content = [
      button("Skip to content", () => root.querySelector("main").focus(), "skip"),
      h("div.top", header(page, connection, session), banners(page.context, connection)),
      h("main.page", attributes, problem, page.view.render()),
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
  follow(api, readOverview, report, session.signal);
  return new Promise((resolve) => {
    session.signal.addEventListener("abort", () => {
      closeDialogs();
      resolve(farewell);
    });
  });
}

function focusSearch(event) {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  search.select();
}

function header({ section: current, context }, connection, session) {
  const { overview, identity } = context;
  const { name, role, under } = identity;
  const needAttention = {
    approvals: overview.approvals?.waiting,
    gates: overview.gates?.filter(isTroubled).length,
  };
  const tab = ([section, { title }]) =>
    h(
      "a",
      { href: link(section), "aria-current": section === current && "page" },
      title,
      needAttention[section] > 0 && h("span.count", count(needAttention[section])),
    );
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
    h("span.identity", h("strong", name), role !== name && h("span", role), under && h("span", `under ${under}`)),
    button("Sign out", () => session.abort(), "plain"),
    mayOperateFleet(identity) && button("Pause all", () => askAboutFleet(context, "pause"), "danger"),
  );
}

function banners(context, { problem, heardAt }) {
  const banner = (tone, ...content) =>
    h("div.banner", { key: tone, role: "alert", "data-tone": tone }, content);
  const age = heardAt ? `What you see is from ${clockTime(heardAt)}. ` : "";
  return [
    problem && banner("bad", h("p", h("strong", problem.message), ` ${age}Trying again.`)),
    context.overview.fleet?.paused &&
      banner(
        "warn",
        h("p", h("strong", "The whole fleet is paused."), " Each gate holds all tokens once it hears of that."),
        mayOperateFleet(context.identity) &&
          button("Resume all", () => askAboutFleet(context, "resume")),
      ),
  ];
}
