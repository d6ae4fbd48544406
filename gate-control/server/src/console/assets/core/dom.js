// Builds and updates the page. A string only ever becomes text, with its unseen characters shown.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "circle", "line", "rect", "text", "title"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];
// Controls, bidirectional overrides, characters of no width, and spaces that are not the space.
const UNSEEN = /((?! )[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
const SYMBOLS = { "\n": "↵", "\t": "⇥" };

/**
 * Makes an element.
 * @param {string} spec A tag and its classes, such as `span.badge`.
 * @param {...any} content Perhaps an object of attributes and handlers; then nodes, strings and
 *   arrays of them. Null and false are left out. The attribute `key` identifies it to `patch`.
 */
export function h(spec, ...content) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS(SVG, tag) : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (isPresent(value))
      node.setAttribute(name === "key" ? "data-key" : name, value === true ? "" : value);
  }
  for (const child of toNodes(content)) node.append(child);
  return node;
}

/** Makes `parent` hold `content`, reusing its nodes, so that focus, typing and selections last. */
export function patch(parent, content) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), identity);
  const wanted = toNodes([content]).map((fresh) => {
    const old = spare.get(identity(fresh))?.pop();
    return old ? update(old, fresh) : fresh;
  });
  // Removing first spares the rest a move, which would lose the focus.
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  let cursor = parent.firstChild;
  for (const node of wanted) {
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function identity(node) {
  return `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // The user opens and closes <details>, and anchor.js sets heights.
    if (name !== "open" && name !== "style" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  patch(old, [...fresh.childNodes]);
  return old;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

function toNodes(content) {
  const present = content.flat(Infinity).filter(isPresent);
  return present.flatMap((child) => (child instanceof Node ? child : reveal(String(child))));
}

function reveal(text) {
  return text.split(UNSEEN).flatMap((piece, index) => {
    if (index % 2 === 0) return piece ? new Text(piece) : [];
    const code = piece.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
    const mark = piece in SYMBOLS ? h("span.whitespace", SYMBOLS[piece]) : h("mark", `U+${code}`);
    return piece === "\n" ? [mark, h("br")] : mark;
  });
}
