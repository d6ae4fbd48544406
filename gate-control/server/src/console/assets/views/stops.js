// Recent stops: how long each took, and its receipt.

import { h } from "../core/dom.js";
import { count, latency, words } from "../core/format.js";
import { link } from "../core/route.js";
import { badge, empty, heading, loading, table, tiles, timestamp } from "../parts/basics.js";
import { latencyChart } from "../parts/latency-chart.js";
import { OUTCOME_TONES, receiptDetails, summarize } from "../parts/receipt.js";

const COLUMNS = {
  Stop: "lead",
  Outcome: "state",
  Took: "number",
  Gates: "number",
  Time: "time",
  By: "actor",
};

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function stopsView({ api, summary, signal }) {
  /** @type {?Map<number, any>} Oldest first. */
  let known = null;

  async function read(id) {
    // A complete receipt's times never change.
    if (known?.get(id)?.complete) return [[id, known.get(id)]];
    try {
      const receipt = await api.read(`receipts/${id}`, {}, signal);
      return [[id, { ...receipt, ...summarize(receipt) }]];
    } catch (problem) {
      // It is past its retention.
      if (problem.code === "not_found") return [];
      throw problem;
    }
  }

  async function refresh() {
    if (!summary.fleet) return;
    known = new Map((await Promise.all(summary.fleet.recent_stops.map(read))).flat());
  }

  function content() {
    if (!known) return loading("Loading receipts…");
    if (!known.size) return empty("No stops yet", "A pause or revocation leaves a receipt here.");
    const stops = [...known.values()];
    const timed = stops.filter((stop) => stop.us !== null);
    const open = (id) => location.assign(link("stops", id));
    return [
      figures(stops, timed),
      timed.length > 0 && latencyChart(timed, summary.fleet.lease_ms * 1000, open),
      h("div.card", table("Stops", COLUMNS, stops.toReversed().map(row))),
    ];
  }

  return { refresh, render: () => [heading("Stops"), content()] };
}

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function receiptView({ api, route, signal }) {
  let receipt = null;
  return {
    refresh: async () => {
      receipt = await api.read(`receipts/${route.item}`, {}, signal);
    },
    render: () =>
      receipt
        ? [heading(title(receipt)), h("div.card.padded", receiptDetails(receipt))]
        : [heading("Receipt"), loading("Loading the receipt…")],
  };
}

function title({ action, model, grants, grants_affected }) {
  if (model) return `${words(action)} ${model}`;
  if (action.endsWith("-all") || !grants.length) return words(action);
  const others = grants_affected > 1 ? ` and ${count(grants_affected - 1)} more` : "";
  // A request is a stop when it repeats a rejected action once too often.
  return `${words(action === "request-action" ? "pause" : action)} ${grants[0]}${others}`;
}

function figures(stops, timed) {
  const times = timed.map((stop) => stop.us).sort((one, other) => one - other);
  const quantile = (share) =>
    times.length ? latency(times[Math.ceil(share * times.length) - 1]) : "–";
  const fenced = stops.filter((stop) => stop.outcome === "fenced").length;
  return tiles([
    ["Median", quantile(0.5)],
    ["90th percentile", quantile(0.9)],
    ["Slowest", quantile(1)],
    ["With a fenced gate", `${count(fenced)} of ${count(stops.length)}`, fenced > 0 && "warn"],
  ]);
}

function standing({ complete, outcome, observers, gates, gates_unknown, gates_lost }) {
  if (!complete) return ["bad", observers > 0 ? "not_enforced" : "incomplete"];
  if (gates_unknown) return ["quiet", "complete"];
  if (gates_lost > 0) return ["warn", "gates_lost"];
  return gates.length ? [OUTCOME_TONES[outcome], outcome] : ["quiet", "no_gates"];
}

function row(stop) {
  const { id, us, gates, gates_unlisted, reason } = stop;
  return {
    key: id,
    cells: [
      [
        h("a.name", { href: link("stops", id) }, title(stop)),
        reason && h("div.hint.clipped", reason),
      ],
      badge(...standing(stop)),
      us === null ? "–" : latency(us),
      count(gates.length + gates_unlisted),
      timestamp(stop.at),
      stop.actor,
    ],
  };
}
