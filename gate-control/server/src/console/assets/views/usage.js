// Usage over time, of the fleet or of one tree.

import { h } from "../core/dom.js";
import { grantLink, heading } from "../parts/basics.js";
import { UsagePanel } from "../parts/usage-panel.js";

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function usageView(context) {
  const [panel, { under }] = [new UsagePanel(context), context.route.query];
  return {
    refresh: async () => panel.refresh(),
    render: () => [
      heading("Usage"),
      under && h("p", "Of ", grantLink(under), ". Each of its children counts as a team."),
      panel.render(),
    ],
  };
}
