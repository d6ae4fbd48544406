// Places in the console, as `#/SECTION/ITEM?QUERY`, so that each can be reloaded or passed on.

import { queryString } from "./api.js";

/** @typedef {{section: string, item: string, query: Record<string, string>}} Route */

/** @returns {Route} */
export function currentRoute() {
  // An item goes into an API path, so it is held to the characters of a name or an id.
  const [, section, item = "", query] =
    /^#\/(\w+)(?:\/(\w[\w.@+:-]*(?:\/\w[\w.@+-]*)*))?(?:\?(.*))?$/.exec(location.hash) ?? [];
  return { section, item, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(section, item = "", query = {}) {
  return `#/${section}${item && `/${item}`}${queryString(query)}`;
}

/** Records a view's filters, without opening it anew. */
export function rememberQuery(section, query) {
  history.replaceState(null, "", link(section, "", query));
}
