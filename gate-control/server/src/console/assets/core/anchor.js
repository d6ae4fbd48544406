// Keeps a list's buttons where they are on the screen while the page is redrawn.
//
// An item that is marked `data-steady` keeps the height at which it was first drawn. Whatever else
// comes or goes above it, the page scrolls so that the item under the pointer stays there.

export const IS_TOUCH_SCREEN = matchMedia("(pointer: coarse)").matches;

const ITEMS = "main [data-steady]";

let pointerY = null;
let width = innerWidth;

addEventListener("pointermove", ({ pointerType, clientY }) => {
  pointerY = pointerType === "touch" ? null : clientY;
});
document.documentElement.addEventListener("pointerleave", () => (pointerY = null));
addEventListener("resize", () => {
  // A phone's height changes whenever its address bar or its keyboard does.
  if (width !== innerWidth) items().forEach((item) => (item.style.height = ""));
  width = innerWidth;
});

/** @param {() => void} redraw */
export function keepStill(redraw) {
  const places = items().map((item) => ({ item, box: item.getBoundingClientRect() }));
  for (const { item, box } of places) item.style.height ||= `${box.height}px`;
  const anchor = chooseAnchor(places);
  redraw();
  if (!anchor?.item.isConnected) return;
  const moved = anchor.item.getBoundingClientRect().top - anchor.box.top;
  if (Math.abs(moved) >= 1) scrollExactly(moved);
}

/** Whether any of the item with that key can be seen. */
export function isOnScreen(key) {
  const box = document.querySelector(`${ITEMS}[data-key="${key}"]`)?.getBoundingClientRect();
  return Boolean(box) && box.bottom > 0 && box.top < innerHeight;
}

function items() {
  return [...document.querySelectorAll(ITEMS)];
}

// Where a finger will land is unknown, so there it is the first item that can be seen.
function chooseAnchor(places) {
  const isOverList = pointerY !== null && places[0]?.box.top <= pointerY;
  if (!isOverList && !IS_TOUCH_SCREEN) return null;
  const above = isOverList ? pointerY : 0;
  return places.find(({ box }) => box.bottom > above && box.top < innerHeight);
}

// The page may be at either end already, so room is made there.
function scrollExactly(distance) {
  const main = document.querySelector("main");
  const top = scrollY + distance - (parseFloat(main.style.marginTop) || 0);
  main.style.marginTop = `${Math.max(0, -top)}px`;
  main.style.minHeight = `${Math.max(0, top + innerHeight - main.offsetTop + 1)}px`;
  scrollTo(scrollX, Math.max(0, top));
}
