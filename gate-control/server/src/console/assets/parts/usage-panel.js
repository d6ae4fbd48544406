// Usage over time, as stacked bars by team or by model.

import { h } from "../core/dom.js";
import { compact, count, dateTime } from "../core/format.js";
import { rememberQuery } from "../core/route.js";
import { grantLink, notice, select } from "./basics.js";

const HOUR_MS = 3_600_000;
const SPANS = {
  day: { label: "24 hours", since: "23h", every: "hour", barMs: HOUR_MS },
  week: { label: "7 days", since: "6d", every: "day", barMs: 24 * HOUR_MS },
  month: { label: "30 days", since: "29d", every: "day", barMs: 24 * HOUR_MS },
};
const GROUPINGS = { team: "By team", model: "By model" };
// As many as have a colour. The API adds up the rest.
const SERIES = 6;
// A report is far more work than any other read, so consoles share one for this long.
const MAX_AGE_MS = 30_000;

const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
const sum = (rows) => rows.reduce((total, { tokens }) => total + tokens, 0);

export class UsagePanel {
  #context;
  #choice;
  #reading = { report: null, problem: null, at: -Infinity };

  /** @param {import("../shell.js").Context} context */
  constructor(context) {
    const { by, span } = context.route.query;
    this.#context = context;
    this.#choice = {
      by: Object.hasOwn(GROUPINGS, by) ? by : "team",
      span: Object.hasOwn(SPANS, span) ? span : "day",
    };
  }

  /** It returns at once, so that the rest of a view does not wait for the report. */
  refresh() {
    if (performance.now() - this.#reading.at > MAX_AGE_MS) this.#read(this.#reading);
  }

  render() {
    const { by, span } = this.#choice;
    const { report, problem } = this.#reading;
    const spans = Object.fromEntries(Object.entries(SPANS).map(([name, it]) => [name, it.label]));
    return h(
      "figure.card.chart.usage",
      h(
        "figcaption",
        h("h2", "Tokens over time"),
        select("Group by", by, GROUPINGS, (by) => this.#choose({ by })),
        select("Span", span, spans, (span) => this.#choose({ span })),
      ),
      problem && notice("warn", "Usage cannot be read. ", problem.message),
      report ? chart(report, SPANS[span].barMs) : !problem && h("p.hint", "Adding up…"),
    );
  }

  #choose(change) {
    rememberQuery(Object.assign(this.#choice, change));
    this.#reading = { report: null, problem: null, at: -Infinity };
    this.refresh();
    this.#context.redraw();
  }

  async #read(reading) {
    const { api, route, signal, redraw } = this.#context;
    const [{ by }, { since, every }] = [this.#choice, SPANS[this.#choice.span]];
    const query = { since, every, by, under: route.query.under, top: SERIES, max_age_ms: MAX_AGE_MS };
    reading.at = performance.now();
    try {
      [reading.report, reading.problem] = [await api.read("usage", query, signal, MAX_AGE_MS), null];
    } catch (problem) {
      reading.problem = problem;
    }
    redraw();
  }
}

function chart({ since, until, by, rows }, barMs) {
  if (!rows.length) return h("p.hint", "Nothing was spent in this time.");
  const totals = [...Map.groupBy(rows, (row) => row.key)].map(([key, its]) => [key, sum(its)]);
  const keys = totals.sort((one, other) => !one[0] - !other[0] || other[1] - one[1]);
  const colour = (key) => (key ? `series-${keys.findIndex(([it]) => it === key)}` : "series-rest");
  const bars = Map.groupBy(rows, (row) => Date.parse(row.start));
  const first = Math.floor(Date.parse(since) / barMs) * barMs;
  const places = Math.ceil((Date.parse(until) - first) / barMs);
  const top = roundUp(Math.max(...[...bars.values()].map(sum)));
  const bar = ([start, its]) => {
    const [x, width] = [((start - first) / barMs + 0.1) / places, 0.8 / places].map(percent);
    let below = 0;
    return keys.flatMap(([key]) => {
      const { tokens } = its.find((row) => row.key === key) ?? {};
      if (!tokens) return [];
      below += tokens;
      const box = { x, width, y: percent(1 - below / top), height: percent(tokens / top) };
      const tip = `${key || "others"}: ${count(tokens)} tokens from ${dateTime(start)}`;
      return h(`rect.${colour(key)}`, box, h("title", tip));
    });
  };
  const rule = (share) => [
    h("line", { x1: 0, x2: "100%", y1: percent(1 - share), y2: percent(1 - share) }),
    h("text", { x: -8, y: percent(1 - share), dy: "0.35em" }, compact(top * share)),
  ];
  const name = (key) => (!key ? "others" : by === "team" && !key.startsWith("id:") ? grantLink(key) : key);
  const entry = ([key, tokens]) =>
    h("li", h(`span.key.${colour(key)}`), h("bdi.clipped", name(key)), h("span.hint", compact(tokens)));
  return [
    h(
      "svg",
      { role: "img", "aria-label": `Tokens by ${by}. The list below has each total.` },
      [0, 0.5, 1].map(rule),
      [...bars].map(bar),
    ),
    h("p.axis.hint", h("span", dateTime(first).slice(0, -3)), h("span", "now")),
    h("ul.legend", keys.map(entry)),
  ];
}

// To a figure whose half is round too.
function roundUp(tokens) {
  const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(tokens / 4)));
  return unit * Math.ceil(tokens / unit);
}
