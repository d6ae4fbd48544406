// Places in the console, as `#/SECTION/ITEM?QUERY`, so that each can be reloaded or passed on.

import { queryString } from "./api.js";

/** @typedef {{section: string, item: string, query: Record<string, string>}} Route */

/** @returns {Route} */
export function currentRoute() {
  const [, section = "overview", item = "", query] =
    /^#\/(\w+)(?:\/([^?]*))?(?:\?(.*))?$/.exec(location.hash) ?? [];
  return { section, item, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(section, item = "", query = {}) {
  return `#/${section}${item && `/${item}`}${queryString(query)}`;
}

/** Records a view's filters or open rows, without opening it anew, so that Back returns to them. */
export function rememberQuery(change) {
  const { section, item, query } = currentRoute();
  history.replaceState(null, "", link(section, item, { ...query, ...change }));
}
