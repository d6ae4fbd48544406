// Working through the queue by keyboard. A key only opens a dialog, and never decides.

const CARDS = "main article.approval";
const WAITING = '[aria-keyshortcuts="a"]';

let isUsingKeys = false;
addEventListener("keydown", () => (isUsingKeys = true), { capture: true });
addEventListener("pointerdown", () => (isUsingKeys = false), { capture: true });

/** @param {AbortSignal} signal Ends it. */
export function listenForQueueKeys(signal) {
  addEventListener("keydown", press, { signal });
}

/** Once a card's dialog has closed: back to that card or, if it is done with, to the next that waits. */
export function focusAfter(id, isDone) {
  const all = cards();
  const place = all.findIndex((card) => card.dataset.key === id);
  if (place < 0) return;
  const next = isDone && all.slice(place + 1).find((card) => card.querySelector(WAITING));
  focus(next || all[place]);
}

function press(event) {
  const { key, target, altKey, ctrlKey, metaKey } = event;
  if (altKey || ctrlKey || metaKey || target.closest("input, select")) return;
  if (document.querySelector("dialog")) return;
  const [all, current] = [cards(), target.closest(CARDS)];
  if (key === "j" || key === "k") {
    const firstSeen = () => all.find((card) => card.getBoundingClientRect().bottom > innerHeight / 4);
    focus(current ? all[all.indexOf(current) + (key === "j" ? 1 : -1)] : (firstSeen() ?? all.at(-1)));
  } else if (key === "a" || key === "r") {
    // Or the letter would be typed into the dialog.
    event.preventDefault();
    current?.querySelector(`[aria-keyshortcuts="${key}"]`)?.click();
  }
}

function cards() {
  return [...document.querySelectorAll(CARDS)];
}

// Under a pointer, nothing may move.
function focus(card) {
  card?.focus({ preventScroll: true });
  if (isUsingKeys) card?.scrollIntoView({ block: "nearest" });
}
