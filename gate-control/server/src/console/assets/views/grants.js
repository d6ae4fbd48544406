// The tree of grants, or the grants that match a search.

import { h } from "../core/dom.js";
import { words } from "../core/format.js";
import { rememberQuery } from "../core/route.js";
import { empty, heading, loading, notice, select } from "../parts/basics.js";
import { STATES } from "../parts/grant-parts.js";
import { GrantTree } from "../parts/grant-tree.js";

const TYPING_PAUSE_MS = 120;
// An erased grant has no name to be listed under.
const LISTED_STATES = Object.keys(STATES).filter((state) => state !== "erased");
const STATE_CHOICES = {
  "": "Any state",
  ...Object.fromEntries(LISTED_STATES.map((state) => [state, words(state)])),
};

/** @type {(context: import("../shell.js").Context) => import("../shell.js").View} */
export function grantsView(context) {
  const { search = "", state: asked = "" } = context.route.query;
  const isKnown = Object.hasOwn(STATE_CHOICES, asked);
  const state = isKnown ? asked : "";
  const filter = { search, state };
  const isFiltered = () => Boolean(filter.search || filter.state);
  const plant = () => new GrantTree(context, isFiltered() ? { ...filter } : { roots: true });
  let tree = plant();
  let typing;

  function narrow(change) {
    if (context.signal.aborted) return;
    rememberQuery(Object.assign(filter, change));
    tree.discard();
    tree = plant();
    context.redraw();
    context.refresh();
  }

  function type({ currentTarget: { value } }) {
    clearTimeout(typing);
    typing = setTimeout(narrow, TYPING_PAUSE_MS, { search: value.trim() });
  }

  function enterRows(event) {
    if (event.key !== "ArrowDown") return;
    event.preventDefault();
    document.querySelector("tbody a.name")?.focus();
  }

  function results() {
    if (!tree.top.items) return loading(isFiltered() ? "Searching…" : "Loading grants…");
    if (tree.top.items.length) return tree.render();
    return isFiltered()
      ? empty("No grants match", "A search looks in names, owners, purposes and labels.")
      : empty("No grants yet", h("code", "haltgate grant create NAME --owner WHO"));
  }

  const searchBox = () =>
    h("input", {
      type: "search",
      "aria-label": "Search grants",
      "aria-keyshortcuts": "/",
      placeholder: "Name, owner, purpose or label",
      autocapitalize: "off",
      spellcheck: "false",
      value: search,
      oninput: type,
      onkeydown: enterRows,
    });
  return {
    refresh: () => tree.refresh(),
    render: () => [
      heading(
        "Grants",
        searchBox(),
        select("State", state, STATE_CHOICES, (state) => narrow({ state })),
      ),
      !isKnown && !filter.state && notice("warn", `No state is called “${asked}”, so all are listed.`),
      results(),
    ],
  };
}
