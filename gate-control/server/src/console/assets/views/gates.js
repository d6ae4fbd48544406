// The gates and their leases, with any in trouble first.

import { h } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { badge, button, empty, grantLink, heading, loading, table, tiles } from "../parts/basics.js";
import { gateTable, worstFirst } from "../parts/gate-parts.js";

const PAGE_GATES = 100;

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function gatesView(context) {
  let gates = null;
  let listed = PAGE_GATES;

  async function refresh() {
    gates = worstFirst((await context.api.read("gates", {}, context.signal)).gates);
  }

  function showMore() {
    listed += PAGE_GATES;
    context.redraw();
  }

  function content({ fleet }) {
    if (!gates || !fleet) return loading("Loading gates…");
    if (!gates.length) {
      const names = [h("code", "HALTGATE_URL"), " and ", h("code", "HALTGATE_TOKEN")];
      return empty("No gates", "Start an engine with ", names, " set, and its gate appears here.");
    }
    const { live, in_trouble, observing } = fleet.gates;
    return [
      tiles([
        ["Live", count(live)],
        ["In trouble", count(in_trouble), in_trouble > 0 && "bad"],
        ["Only observing", count(observing), observing > 0 && "warn"],
        ["Lease", duration(fleet.lease_ms)],
      ]),
      gateTable(context, gates.slice(0, listed)),
      gates.length > listed && button("Show more", showMore, "more"),
      observations(gates),
    ];
  }

  return { refresh, render: () => [heading("Gates"), content(context.summary)] };
}

// Added up over the observers, the most requests first.
function observations(gates) {
  const keyOf = ({ reason, grant, model }) => JSON.stringify([reason, grant, model]);
  const groups = Map.groupBy(gates.flatMap((gate) => gate.would_refuse), keyOf);
  const total = (group) => group.reduce((sum, { requests }) => sum + requests, 0);
  const sums = [...groups.values()].map((group) => ({ ...group[0], requests: total(group) }));
  const row = ({ reason, grant, model, requests }) => ({
    key: keyOf({ reason, grant, model }),
    cells: [grant ? grantLink(grant) : "unknown", badge("warn", reason), model, count(requests)],
  });
  const most = sums.sort((one, other) => other.requests - one.requests).slice(0, PAGE_GATES);
  const columns = { Grant: "lead", Reason: "state", Model: "model", Requests: "number" };
  return (
    most.length > 0 && [
      h("h2", "What observers would have refused"),
      h("div.card", table("Observations", columns, most.map(row))),
    ]
  );
}
