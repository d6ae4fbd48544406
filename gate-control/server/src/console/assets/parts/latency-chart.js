// Each stop's time to its slowest gate. The scale is logarithmic, since a fenced stop takes a
// lease, which is a thousand times a confirmed one.

import { h } from "../core/dom.js";
import { clockTime, latency } from "../core/format.js";

// Places are percentages, so the plot fits any width while its text keeps its size.
const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;

/**
 * @param {{id: number, at: string, us: number, outcome: string}[]} stops Oldest first.
 * @param {number} leaseUs
 * @param {(id: number) => void} open
 */
export function latencyChart(stops, leaseUs, open) {
  const powers = [leaseUs, ...stops.map((stop) => stop.us)].map((us) => Math.log10(us || 1));
  const [low, high] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const height = (us) => percent((high - Math.log10(us || 1)) / (high - low));
  const rule = (spec, us) => h(spec, { x1: 0, x2: "100%", y1: height(us), y2: height(us) });
  const decades = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  const mark = ({ id, us, outcome }, index) => {
    const [cx, cy] = [percent((index + 0.5) / stops.length), height(us)];
    return [
      h("line.stem", { x1: cx, x2: cx, y1: cy, y2: "100%" }),
      h(`circle.${outcome}`, { cx, cy, r: 4, onclick: () => open(id) }),
    ];
  };
  const key = (kind, label) => h("span", h(`span.key.${kind}`), label);
  return h(
    "figure.card.chart",
    h(
      "figcaption",
      h("strong", "Time until the slowest gate had stopped"),
      key("confirmed", "confirmed"),
      key("fenced", "fenced"),
      key("lease", `lease, ${latency(leaseUs)}`),
    ),
    h(
      "svg",
      { role: "img", "aria-label": "Stop latency. The table below has each figure." },
      decades.map((us) => [
        rule("line.grid", us),
        h("text", { x: -8, y: height(us), dy: "0.35em" }, latency(us)),
      ]),
      rule("line.lease", leaseUs),
      stops.map(mark),
    ),
    h("p.axis.hint", h("span", clockTime(stops[0].at)), h("span", clockTime(stops.at(-1).at))),
  );
}
