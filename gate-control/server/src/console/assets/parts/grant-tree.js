// A table of grants, whose rows open to show their children.

import { IS_TOUCH_SCREEN } from "../core/anchor.js";
import { h } from "../core/dom.js";
import { compact, count } from "../core/format.js";
import { Listing } from "../core/listing.js";
import { Rates } from "../core/rates.js";
import { currentRoute, rememberQuery } from "../core/route.js";
import { SteadyListing } from "../core/steady-listing.js";
import { fromNow, grantLink, more, table } from "./basics.js";
import { budget, grantActions, grantState, tokenRate } from "./grant-parts.js";

const PAGE_GRANTS = 50;
const UNLISTED = ["archived", "erased"];
const COLUMNS = {
  Grant: "lead",
  State: "state",
  Owner: "owner",
  "Tokens spent": "spent",
  "Tokens/s": "number",
  Review: "review",
  Actions: "actions",
};

export class GrantTree {
  #context;
  #isFlat;
  #state;
  #rates = new Rates();
  #discarding = new AbortController();
  /** @type {Map<string, SteadyListing>} The children of each open row, by its name. */
  #branches = new Map();

  /**
   * @param {import("../shell.js").Context} context
   * @param {object} query Chooses the top rows. Only roots, or one grant's children, can be opened.
   */
  constructor(context, query) {
    this.#context = context;
    this.#isFlat = !query.roots && !query.parent;
    this.#state = query.state;
    this.top = this.#listing(query, "last");
    const open = currentRoute().query.open?.split(",") ?? [];
    if (!this.#isFlat) open.forEach((name) => this.#open(name));
  }

  /** Ends any reads under way. */
  discard() {
    this.#discarding.abort();
  }

  async refresh() {
    // An open row can come into view with its parent's answer.
    const done = new Set();
    for (let due; (due = this.#shown(this.top).filter((it) => !done.has(it))).length; ) {
      due.forEach((listing) => done.add(listing));
      await Promise.all(due.map((listing) => listing.refresh(this.#context.redraw)));
    }
  }

  render() {
    const rows = table("Grants", COLUMNS, this.#rows(this.top, 0));
    return [h("div.card", { onkeydown: moveByArrows }, rows), this.#more(this.top)];
  }

  /** @param {"last" | "never"} onTouch There, a new row must not come between two others. */
  #listing(query, onTouch) {
    const { api } = this.#context;
    const signal = AbortSignal.any([this.#context.signal, this.#discarding.signal]);
    const readPage = async (after, limit) => {
      const page = await api.read("grants", { ...query, after, limit }, signal);
      this.#rates.note(page.grants);
      return { items: page.grants, next: page.next };
    };
    const readOne = async (id) => {
      const grant = await api.read(`grants/id:${id}`, {}, signal);
      this.#rates.note([grant]);
      return grant;
    };
    return new SteadyListing(new Listing(readPage, PAGE_GRANTS), {
      readOne,
      rank: (grant) => grant.name,
      newcomers: IS_TOUCH_SCREEN ? onTouch : "in-order",
    });
  }

  #open(name) {
    this.#branches.set(name, this.#listing({ parent: name }, "never"));
  }

  #shown(listing) {
    const open = (listing.items ?? []).flatMap((grant) => this.#branches.get(grant.name) ?? []);
    return [listing, ...open.flatMap((branch) => this.#shown(branch))];
  }

  #more(listing) {
    return more(this.#context, listing, "Show more");
  }

  #rows(listing, depth) {
    return (listing.items ?? []).flatMap((grant) => {
      const row = this.#row(grant, depth);
      const branch = this.#branches.get(grant.name);
      if (!branch) return row;
      const rest = branch.items?.length === 0 ? h("p.hint", "All archived") : this.#more(branch);
      const last = rest ? { key: `more ${grant.id}`, cells: [indented(depth + 2, rest)] } : [];
      return [row, this.#rows(branch, depth + 1), last].flat();
    });
  }

  #row(grant, depth) {
    const label = this.#isFlat ? grant.name : grant.name.split("/").at(-1);
    const title = h(
      "div.title",
      grantLink(grant.name, label),
      grant.children > 0 && h("span.hint", `${compact(grant.children)} below`),
      grant.purpose && h("div.hint.clipped", grant.purpose),
    );
    const isUnlisted = this.#state ? grant.state !== this.#state : UNLISTED.includes(grant.state);
    return {
      key: grant.id,
      "data-steady": true,
      "data-settled": isUnlisted,
      cells: [
        indented(depth, !this.#isFlat && this.#toggle(grant), title),
        grantState(grant),
        h("div.clipped", grant.owner),
        budget(grant, grant.budget === null ? count : compact),
        tokenRate(grant, this.#rates),
        fromNow(grant.review_at),
        grantActions(this.#context, grant),
      ],
    };
  }

  #toggle({ name, has_children }) {
    if (!has_children) return h("span.toggle");
    const onclick = () => {
      if (!this.#branches.delete(name)) this.#open(name);
      rememberQuery({ open: [...this.#branches.keys()].join() });
      this.#context.redraw();
      this.#context.refresh();
    };
    const isOpen = String(this.#branches.has(name));
    return h("button.toggle", {
      onclick,
      "aria-expanded": isOpen,
      "aria-label": `Grants below ${name}`,
    });
  }
}

function indented(depth, ...content) {
  const steps = Array.from({ length: depth }, () => h("span.indent"));
  return h("div.branch", steps, content);
}

function moveByArrows(event) {
  const row = event.target.closest("tr");
  if (!row || event.altKey || event.metaKey || event.ctrlKey) return;
  const focus = (other) => other?.querySelector("a.name, .more")?.focus();
  const press = (isOpen) => row.querySelector(`[aria-expanded=${isOpen}]`)?.click();
  const move = {
    ArrowUp: () => focus(row.previousElementSibling),
    ArrowDown: () => focus(row.nextElementSibling),
    ArrowRight: () => press(false),
    ArrowLeft: () => press(true),
  }[event.key];
  if (!move) return;
  event.preventDefault();
  move();
}
